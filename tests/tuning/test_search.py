import random

import pytest

from conrod.tuning import contests
from conrod.tuning.database import Database
from tests.tuning.support import MACHINE, FakeStopwatch, negations, toy, toy_solvers, tune


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "tuning.sqlite", create=True) as opened:
        yield opened


def times(milliseconds, **others):
    return FakeStopwatch(lambda name: milliseconds.get(name, 10.0), **others)


def test_the_fastest_schedule_wins_and_is_reported(database):
    report = tune(negations(8, 8), toy_solvers(16), database, times({toy(3): 8.0, toy(14): 5.0}))
    (layer,) = report.layers
    assert (layer.occurrences, layer.offered, layer.tried, layer.rejected, report.tried) == (2, 16, 16, 0, 16)
    assert (layer.default, layer.winner) == (toy(0), toy(14))
    assert (layer.default_seconds, layer.best_seconds) == pytest.approx((0.010, 0.005))
    assert report.race.kept
    assert database.winners(MACHINE) == {layer.problem: toy(14)}


@pytest.mark.parametrize(("flaw", "outcome"), [("inexact", "wrong"), ("idle", "wrong"), ("raises", "failed")])
def test_a_fast_but_wrong_schedule_is_never_timed(database, flaw, outcome):
    stopwatch = times({toy(1, flaw): 0.1, toy(2): 9.0})
    (layer,) = tune(negations(8), toy_solvers(3, {1: flaw}), database, stopwatch).layers
    assert (layer.winner, layer.rejected) == (toy(2), 1)
    assert {name for _, name in stopwatch.timed} == {toy(0), toy(2)}
    assert database.trials(MACHINE, "1", layer.problem)[toy(1, flaw)].outcome == outcome


def test_a_layer_is_left_alone_if_its_default_does_not_match(database):
    report = tune(negations(8), toy_solvers(3, {0: "inexact"}), database, times({toy(1): 1.0}))
    assert (report.layers[0].tried, report.race, database.winners(MACHINE)) == (1, None, {})


def test_a_stored_winner_that_is_wrong_is_withdrawn(database):
    (layer,) = tune(negations(8), toy_solvers(2), database, times({})).layers
    database.crown(MACHINE, layer.problem, toy(2, "inexact"), 0.5)
    tune(negations(8), toy_solvers(3, {2: "inexact"}), database, times({}))
    assert database.winners(MACHINE) == {}


def test_noise_alone_crowns_nothing(database):
    noise = random.Random(0)
    report = tune(negations(8), toy_solvers(12), database, FakeStopwatch(lambda name: noise.lognormvariate(0, 0.3)))
    assert (report.tried, report.race, database.winners(MACHINE)) == (12, None, {})


def test_duels_see_through_noise_and_drift():
    def wins(gain, seed):
        noise, drift = random.Random(seed), iter(range(200, 0, -1))
        timer = lambda scale: lambda: scale * next(drift) * noise.lognormvariate(0, 0.05)  # noqa: E731
        return contests.duel(timer(gain), timer(1), lambda: False) is not None

    assert sum(wins(1.0, seed) for seed in range(500)) <= 5
    assert sum(wins(0.9, seed) for seed in range(500)) >= 490


def test_winners_that_slow_the_whole_model_are_withdrawn(database):
    plans = []

    def model_ms(plan):
        plans.append(plan)
        return 1.0 if plan is plans[0] else 1.1

    report = tune(negations(8), toy_solvers(2), database, times({toy(1): 5.0}, model_ms=model_ms))
    assert (report.race.kept, report.race.ratio) == (False, pytest.approx(1.1))
    assert (report.layers[0].winner, database.winners(MACHINE)) == (toy(0), {})
    # A later search tries the loser again, as the race may have been misled.
    assert tune(negations(8), toy_solvers(2), database, times({toy(1): 5.0})).layers[0].winner == toy(1)


def test_the_costliest_layer_comes_first_and_the_limit_holds(database):
    stopwatch = FakeStopwatch(lambda name: 100.0, lambda plan: 10.0)
    report = tune(negations(8, 4096), toy_solvers(40), database, stopwatch, seconds=5)
    assert ["4096" in layer.problem for layer in report.layers] == [True, False]
    assert [layer.tried for layer in report.layers] == [13, 0]
    assert 4 < stopwatch.time < 7


def test_a_limit_with_no_room_for_the_race_starts_no_search(database):
    report = tune(negations(8), toy_solvers(2), database, FakeStopwatch(model_ms=lambda plan: 1000.0), seconds=5)
    assert (report.tried, report.race, report.seconds) == (0, None, 2)


def test_short_searches_add_up(database):
    def search(release="1"):
        return tune(negations(8), toy_solvers(20), database, times({toy(19): 5.0}), seconds=1.2, release=release)

    first, second, third = search(), search(), search()
    assert [each.tried for each in (first, second, third)] == [13, 7, 0]
    assert [each.layers[0].winner for each in (first, second, third)] == [toy(0), toy(19), toy(19)]
    assert search(release="2").tried >= 13


def test_an_interrupt_keeps_what_was_confirmed(database):
    def trial_ms(name):
        if name == toy(13):
            raise KeyboardInterrupt
        return 1.0 if name == toy(5) else 2.0

    with pytest.raises(KeyboardInterrupt):
        tune(negations(8), toy_solvers(14), database, FakeStopwatch(trial_ms))
    with Database(database.path) as reopened:
        ((problem, winner),) = reopened.winners(MACHINE).items()
        assert (winner, len(reopened.trials(MACHINE, "1", problem))) == (toy(5), 13)
