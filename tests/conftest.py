import gc
import os

import pytest
import torch
from hypothesis import settings

from tests.support import Job

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")
os.environ["OMP_NUM_THREADS"] = "1"  # As in the processes that tests start.
torch.set_num_threads(1)

# A test is also marked slow if it uses the fault harness, or if its ID holds one of these.
SLOW = (
    "tests/bench/",
    "tests/benchmarks/",
    "tests/sources/test_limits.py",
    "tests/inference/test_evaluate.py",
    "tests/inference/test_scan.py",
    "tests/maintenance/test_history.py",
    "tests/maintenance/test_prune",
    "tests/stages/test_library_sample.py",
    "tests/stages/test_nights.py",
    "tests/stages/test_screened_job.py",
    "test_page_in_chromium.py",
    "test_the_demo_learns_its_eight_tags",
    "test_the_stages_as_separate_commands",
    "test_the_python_example_runs",
    "test_a_sound_release_passes_on_a_device_that_rounds_otherwise",
)


@pytest.hookimpl(tryfirst=True)  # Before -m selects by marker.
def pytest_collection_modifyitems(items):
    for item in items:
        if "nights" in item.fixturenames or any(name in item.nodeid for name in SLOW):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Every job collects garbage, and would otherwise walk all that torch and the tests have imported.


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
