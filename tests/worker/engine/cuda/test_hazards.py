"""The kernels' tests would notice a race, a stray address, or a use of what a masked load gives."""

import pytest
import torch
import triton
import triton.language as tl

from tests.worker.engine.cuda.hazards import as_strict_as_a_gpu  # noqa: F401
from worker.engine.cuda.kernels.launch import IS_INTERPRETED

pytestmark = pytest.mark.skipif(not IS_INTERPRETED, reason="they check the interpreter")


@triton.jit
def copy(values, source, target, step, count):
    program = tl.program_id(0)
    tl.store(values + target + program * step, tl.load(values + source + program, program < count))


@pytest.mark.parametrize(
    ("source", "target", "step", "said"),
    [(1, 0, 1, "reads what another writes"), (0, 3, 0, "writes what another writes"), (0, 3, 1, "lies outside")],
)
def test_a_race_or_a_stray_address_is_refused(source, target, step, said):
    with pytest.raises(Exception, match=said):
        copy[(2,)](torch.ones(8)[:4], source, target, step, 2)


def test_a_masked_load_gives_nan():
    copy[(2,)](values := torch.ones(4), 0, 2, 1, 1)
    assert values.isnan().tolist() == [False, False, False, True]
