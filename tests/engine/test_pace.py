import pytest

from jspec.engine.pace import passes_between_rounds, step_seconds


@pytest.mark.parametrize("pace", [step_seconds, passes_between_rounds])
def test_a_lone_stream_waits_least_and_a_crowd_no_longer_than_a_batch(pace):
    assert pace(1) == pace(2) < pace(8) < pace(256) == pace(0)
