"""The pool's threads: how they are recruited, how they wait, and how they are woken.

A run never depends on a worker that holds no tile. One that is asleep, or could not be started, only costs speed.
"""

from conrod.codegen import lang
from conrod.codegen.lang import Expr, Index, Pointer
from conrod.codegen.syntax import Function
from conrod.hardware import Cpu
from conrod.plan.records import MOST_THREADS, Pool, Team, Worker
from conrod.runner import tiles
from conrod.runner.machine import C_INT, WORD, address_in, c_int, flush_denormals, now_ns

_WORKER, _STAFF = "conrod_worker", "conrod_staff"
_SPIN_NS = 700_000  # Long enough that a loop of runs finds the workers awake.
_PAUSES_PER_LOOK = 128  # Between looks at the clock, and at other seats.


def write_worker(cpu: Cpu) -> Function:
    with lang.function(_WORKER, cpu, lang.INDEX) as function:
        worker = lang.pointer_parameter(WORD)
        flush_denormals()
        idle_since = lang.Variable(0)
        with lang.forever():
            team, number = _post(worker)
            with lang.when(team.address.ne(0)):
                done = tiles.sweep(team, number, worker + Worker.SCRATCH, tiles.NO_DEADLINE)
                with lang.when(done > 0):
                    (team + Team.DONE).atomic_add(done)
                    idle_since.set(0)
            with lang.when(~_spin_for_tiles(worker)):
                now = now_ns()
                idle_since.set(lang.select(idle_since.value.eq(0), now, idle_since.value))
                with lang.when(now - idle_since.value > _SPIN_NS):
                    _sleep(worker)
                    idle_since.set(0)
    return function


def wake(team: Pointer, seats: Expr) -> None:
    """Call this after dealing. Posting a semaphore takes no lock that a stalled worker could hold."""
    for number in lang.loop(1, seats):
        worker = address_in(team + Team.WORKERS + number)
        is_asleep = worker + Worker.IS_ASLEEP
        with lang.when(is_asleep.atomic_load().ne(0)), lang.when(is_asleep.compare_and_swap(1, 0).ne(0)):
            lang.call("sem_post", C_INT, worker + Worker.SEMAPHORE)


def await_tiles(team: Pointer, done: Expr) -> None:
    """Waits until the team's count of finished tiles is `done`."""
    pauses, since = lang.Variable(0), lang.Variable(0)
    with lang.forever():
        with lang.when((team + Team.DONE).atomic_load().eq(done)):
            lang.leave()
        lang.pause()
        pauses.value += 1
        with lang.when((pauses.value % _PAUSES_PER_LOOK).eq(0)):
            now = now_ns()
            since.set(lang.select(since.value.eq(0), now, since.value))
            with lang.when(now - since.value > _SPIN_NS):  # The worker may be waiting for this very core.
                lang.call("sched_yield", C_INT)


def staff(pool: Pointer, team: Pointer, seats: Expr, least: Index, most: Index) -> Expr:
    """Recruits up to `least` seats while cores are free, and dismisses down to `most`, or further if none is.

    Returns the number of seats that are then taken.
    """
    return lang.call(_STAFF, lang.INDEX, pool, team, seats, least, most)


def write_staff(cpu: Cpu) -> Function:
    with lang.function(_STAFF, cpu, lang.INDEX) as function:
        pool, team = lang.pointer_parameter(WORD), lang.pointer_parameter(WORD)
        taken, least, most = (lang.parameter(WORD) for _ in range(3))
        seats, busy, capacity = lang.Variable(taken), pool + Pool.BUSY, (pool + Pool.CAPACITY).atomic_load()

        with lang.forever():
            with lang.when(seats.value.eq(1) | ((seats.value <= most) & (busy.atomic_load() <= capacity))):
                lang.leave()
            seats.value -= 1
            (address_in(team + Team.WORKERS + seats.value) + Worker.POST).atomic_store(0)
            busy.atomic_add(-1)

        # Always in the same order, so that a worker finds its seat's data still in its cache.
        for candidate in lang.loop(capacity - 1):
            worker, others = pool + Pool.WORKERS + candidate * Worker.WORDS, busy.atomic_load()
            with lang.when((seats.value >= least) | (others >= capacity)):
                lang.finish(seats.value)
            post, seat = worker + Worker.POST, team.address + seats.value
            with lang.when(post.atomic_load().eq(0)), lang.when(post.compare_and_swap(0, seat).eq(0)):
                busy.atomic_add(1)
                (team + Team.WORKERS + seats.value).store(worker.address)
                seats.value += 1
                _start_once(worker)
        lang.finish(seats.value)
    return function


def _start_once(worker: Pointer) -> None:
    with lang.when((worker + Worker.IS_STARTED).load().eq(0)):
        (worker + Worker.IS_STARTED).store(1)
        lang.call("sem_init", C_INT, worker + Worker.SEMAPHORE, c_int(0), c_int(0))
        no_attributes = lang.as_expr(0).as_pointer(WORD)
        lang.call(
            "pthread_create", C_INT, worker + Worker.THREAD, no_attributes, lang.function_address(_WORKER), worker
        )


def _post(worker: Pointer) -> tuple[Pointer, Expr]:
    """The worker's team, which is null if it has none, and its seat there."""
    post = (worker + Worker.POST).atomic_load()
    return (post & -MOST_THREADS).as_pointer(WORD), post % MOST_THREADS


def _has_tiles(worker: Pointer) -> Expr:
    team, number = _post(worker)
    found = lang.Variable(team.address.ne(0))
    with lang.when(found.value):
        found.set(tiles.has_tiles(team, number))
    return found.value


def _spin_for_tiles(worker: Pointer) -> Expr:
    """Watches the worker's own seat for a few microseconds, and returns whether it was dealt tiles."""
    pauses = lang.Variable(0)
    with lang.forever():
        with lang.when(_has_tiles(worker) | pauses.value.eq(_PAUSES_PER_LOOK)):
            lang.leave()
        lang.pause()
        pauses.value += 1
    return pauses.value < _PAUSES_PER_LOOK


def _sleep(worker: Pointer) -> None:
    # A dealer either sees the flag, or has dealt before this last look.
    (worker + Worker.IS_ASLEEP).atomic_store(1)
    with lang.when(~_has_tiles(worker)):
        lang.call("sem_wait", C_INT, worker + Worker.SEMAPHORE)
    (worker + Worker.IS_ASLEEP).atomic_store(0)
