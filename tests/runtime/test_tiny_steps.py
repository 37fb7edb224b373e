"""Steps that run back to back."""

import numpy as np
import pytest

from conrod import Cancelled, InputError
from conrod.plan.records import StepRecord
from conrod.plan.table import step_record, tabulate
from tests.runtime import plans


@pytest.mark.parametrize("widths", [[1] * 40, [1, 1, 3, 1, 3, 3, *[1] * 20, 3]])
def test_each_runs_once_and_the_first_complaint_ends_the_run(widths):
    def counting(failing):
        places = [("output", 0), ("output", 0)]
        steps = [plans.step(plans.increment, width, places) for width in widths]
        steps.insert(failing, plans.step(plans.increment, 1, [("input", 0), ("output", 1)], complaint="at {}"))
        return plans.plan([plans.port("x", 1)], [plans.port("counts", 3), plans.port("y", 1)], steps)

    for failing in (0, 3, 16, len(widths)):
        plan, counts = counting(failing), np.zeros(3, np.int64)
        assert tabulate(plan).words[step_record(failing) + StepRecord.IS_TINY]
        program = plans.program(plan, threads=2)
        with pytest.raises(InputError, match="at -5"):
            program.run([np.array([-5])], into=[counts, None])
        assert counts[0] == failing
        counts[:] = 0
        assert program.run([np.array([5])], into=[counts, None])[1] == 6
        assert counts.tolist() == [len(widths), widths.count(3), widths.count(3)]


def test_a_run_can_be_stopped_even_if_its_steps_only_claim_to_be_tiny():
    with pytest.raises(Cancelled):
        plans.lingering(1, 2000, threads=1, steps=1000, flops=1).run([], timeout=0.01)
