"""The emulator objects to kernels that have been spoilt on purpose."""

import dataclasses
import re

import pytest

from tests.gpu.devices import Emulated
from tests.gpu.harness import check
from tests.gpu.table import ALIGNED


class Spoiling(Emulated):
    def __init__(self, architecture, pattern, replacement):
        super().__init__(architecture)
        self._change, self.changes = (pattern, replacement), 0

    def build(self, code):
        text, count = re.subn(*self._change, code.text)
        self.changes += count
        return super().build(dataclasses.replace(code, text=text))


@pytest.mark.parametrize(
    ("architecture", "pattern", "replacement", "complaint"),
    [
        ("sm_75", r"bar\.sync\s+0;", "", "races with"),
        ("sm_80", r"cp\.async\.wait_group\s+\d;", "", "before its copy was waited for|races with a copy"),
        ("sm_80", r"(st\.global\S*\s+\[%rd\d+)\]", r"\1+2]", "misaligned"),
        ("sm_80", r"(st\.global\S*\s+\[%rd\d+)\]", r"\1+1073741824]", "out of bounds"),
        ("sm_80", r"(mma\.sync[^{]*\{[^}]*\},\s*)\{([^,]*),([^,]*),", r"\1{\3,\2,", "Not equal|differ"),
        (
            "sm_90a",
            r"(?s)griddepcontrol\.wait;(.*)ret;",
            r"\1griddepcontrol.wait; ret;",
            "races with an earlier kernel",
        ),
    ],
)
def test_it_objects(architecture, pattern, replacement, complaint):
    case = next(case for case in ALIGNED if case.name == "cores-even-float16")
    device = Spoiling(architecture, pattern, replacement)
    with pytest.raises(AssertionError, match=complaint):
        check(case, device)
    assert device.changes
