import pytest
import torch
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from occamgp import rows

pytest.register_assert_rewrite("oracles")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def two_threads():
    """Whatever the environment allows, so that a team really has workers."""
    before = torch.get_num_threads()
    with threadpool_limits(2):
        torch.set_num_threads(2)
        with rows.team() as workers:
            assert workers.size == 2
        yield
    torch.set_num_threads(before)
