"""The loop over a plan's steps, on the caller's thread."""

from conrod.codegen import abi, lang
from conrod.codegen.lang import Expr, Pointer
from conrod.codegen.syntax import Function
from conrod.hardware import Cpu
from conrod.plan.records import Frame, Pool, Status, StepRecord, Team
from conrod.runner import tiles, workers
from conrod.runner.evaluator import EVALUATE
from conrod.runner.machine import WORD, address_in, flush_denormals, now_ns, set_float_mode


def write_run(cpu: Cpu) -> Function:
    """It runs steps until the last has ended, one has failed or the time slice is over, and returns which."""
    with lang.function("conrod_run", cpu, lang.INDEX) as function:
        frame = lang.pointer_parameter(WORD)
        lang.call(EVALUATE, lang.INDEX, frame, address_in(frame + Frame.ATTACH), (frame + Frame.ATTACH_LENGTH).load())
        callers_mode = flush_denormals()
        run = _Run(frame)
        (run.pool + Pool.BUSY).atomic_add(1)
        status = run.steps()
        workers.staff(run.pool, run.team, run.seats.value, least=1, most=1)
        (run.pool + Pool.BUSY).atomic_add(-1)
        set_float_mode(callers_mode)
        lang.finish(status)
    return function


class _Run:
    def __init__(self, frame: Pointer) -> None:
        self.frame = frame
        self.pool, self.team = address_in(frame + Frame.POOL), address_in(frame + Frame.TEAM)
        self.seats = lang.Variable(1)
        self._done = lang.Variable((self.team + Team.DONE).atomic_load())
        self._is_timed = (frame + Frame.IS_TIMED).load().ne(0)
        # Stopping within a step leaves threads idle, so a step is given a little longer to end by itself.
        time_slice = (frame + Frame.SLICE_NS).load()
        self._deadline = now_ns(coarse=True) + time_slice
        self._last_deadline = self._deadline + time_slice // 4

    def steps(self) -> Expr:
        frame, status = self.frame, lang.Variable(Status.DONE)

        def stop(outcome: int) -> None:
            status.set(outcome)
            lang.leave()

        with lang.forever():
            number, end = (frame + Frame.STEP).load(), (frame + Frame.END).load()
            with lang.when(number >= end):
                stop(Status.DONE)
            self._step(frame + Frame.STEPS + number * StepRecord.WORDS)
            with lang.when((frame + Frame.CONTEXT + abi.ERROR).load().ne(0)):
                self._take_complaint()
                stop(Status.FAILED)
            with lang.when((frame + Frame.PARKED).load().ne(0)):
                stop(Status.PAUSED)
            (frame + Frame.STEP).store(number + 1)
            with lang.when((now_ns(coarse=True) > self._deadline) & (number + 1 < end)):
                stop(Status.PAUSED)
        return status.value

    def _step(self, step: Pointer) -> None:
        count, parked = (step + StepRecord.TILES).load(), (self.frame + Frame.PARKED).load()
        with lang.when(self._is_timed & parked.eq(0)):
            (step + StepRecord.STARTED_NS).store(now_ns())
        with lang.when(count.eq(1)):
            tiles.run_tile(step, 0, address_in(self.frame + Frame.SCRATCH))
        with lang.when(count > 1):
            self._share(step, count, parked)
        with lang.when(self._is_timed):
            (step + StepRecord.ENDED_NS).store(now_ns())

    def _share(self, step: Pointer, count: Expr, parked: Expr) -> None:
        team, threads = self.team, (self.frame + Frame.THREADS).load()
        self.seats.set(workers.staff(self.pool, team, self.seats.value, lang.minimum(threads, count), threads))
        working = lang.minimum(self.seats.value, count)
        dealt_seats = lang.select(parked.eq(0), working, parked)
        dealt = tiles.deal(team, step, dealt_seats, is_resumed=parked.ne(0))
        workers.wake(team, working)
        ran = tiles.sweep(team, 0, self.frame + Frame.SCRATCH, self._last_deadline)
        left = lang.Variable(0)
        with lang.when(now_ns(coarse=True) > self._last_deadline):
            left.set(tiles.park(team, dealt_seats))
        (self.frame + Frame.PARKED).store(lang.select(left.value > 0, dealt_seats, 0))
        self._done.value += dealt - ran - left.value
        workers.await_tiles(team, self._done.value)

    def _take_complaint(self) -> None:
        context = self.frame + Frame.CONTEXT
        assert Frame.DETAILS + abi.MOST_DETAILS <= Frame.STEPS
        (self.frame + Frame.COMPLAINT).store((context + abi.ERROR).load() - 1)
        for detail in range(abi.MOST_DETAILS):
            (self.frame + Frame.DETAILS + detail).store((context + abi.DETAILS + detail).load())
        (context + abi.ERROR).store(0)
