"""The parts of the check on real GPUs that need no stream also pass on the CPU."""

from functools import partial

import gpu_check
import pytest
from ranks import run


@pytest.mark.parametrize("case", [gpu_check.calls, gpu_check.training])
def test_on_the_cpu(case):
    run(2, partial(case, kind="cpu"))
