"""The harness notices a rank that fails."""

import pytest
from ranks import die, run


@pytest.mark.parametrize("failure", [pytest.fail, die])
def test_a_failing_rank_fails_the_test(failure):
    with pytest.raises(AssertionError, match="exit codes"):
        run(1, lambda rank, size: failure())
