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
    "test_page_in_chromium.py",
    "test_the_python_example_runs",
    "test_flipped_labels_rank_on_top",
    "test_two_ranks_share_the_extraction",
    "test_a_sound_release_passes_on_a_device_that_rounds_otherwise",
    "test_rows_without_an_image_take_no_memory",
)


@pytest.hookimpl(tryfirst=True)  # Before -m selects by marker.
def pytest_collection_modifyitems(items):
    for item in items:
        if "nights" in item.fixturenames or any(name in item.nodeid for name in SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
