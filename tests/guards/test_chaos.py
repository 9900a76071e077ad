import pytest

from tests.chaos import soak


@pytest.mark.guards
def test_a_short_soak(tmp_path):
    assert soak(tmp_path, faults=2, seed=1).total() == 4
