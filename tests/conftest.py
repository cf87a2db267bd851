import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from occamgp import checks
from occamgp.runtime import threads

pytest.register_assert_rewrite("oracles")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A test that passes by luck fails under some other value of this; see docs/development.md.
if SEED_OFFSET := int(os.environ.get("OCCAMGP_TEST_SEED", 0)):
    seed_from, manual_seed = checks.seed_from, torch.manual_seed
    checks.seed_from = lambda given: seed_from(given) + SEED_OFFSET
    torch.manual_seed = lambda seed: manual_seed(seed + SEED_OFFSET)
    manual_seed(SEED_OFFSET)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the cases in slow.txt")


def pytest_collection_modifyitems(config, items):
    slow = set(Path(__file__).with_name("slow.txt").read_text().splitlines())
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[each for each in items if each.nodeid in slow])
        items[:] = [each for each in items if each.nodeid not in slow]


@pytest.fixture(scope="module")
def two_threads():
    """Whatever the environment allows, so that a team really has workers."""
    before = torch.get_num_threads()
    with threadpool_limits(2):
        torch.set_num_threads(2)
        with threads.team() as workers:
            assert workers.size == 2
        yield
    torch.set_num_threads(before)
