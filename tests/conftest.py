import os

import pytest
import torch
from hypothesis import settings

from tests.support import Job

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")
os.environ["OMP_NUM_THREADS"] = "1"  # As in the processes that tests start.
torch.set_num_threads(1)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
