import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.faults.conftest import make_night, night, nights  # noqa: F401
from tests.faults.harness import LAUNCH


@pytest.fixture(scope="session")
def slurm_conf():
    """The slurm.conf of the cluster that launch/slurm-local.sh runs. A site's own cluster never gets these jobs."""
    named = Path(os.environ.get("SLURM_CONF", "")).parent
    folder = [named] if (named / "made-by-slurm-local").exists() else []
    found = subprocess.run([LAUNCH / "slurm-local.sh", "env", *folder], capture_output=True, text=True)
    if found.returncode:
        reason = "no local SLURM cluster answers. Start one with: launch/slurm-local.sh start"
        if os.environ.get("JTP_DIST_TEST_EVERYTHING") == "1":
            pytest.fail(f"JTP_DIST_TEST_EVERYTHING is set, and {reason}\n{found.stderr}", pytrace=False)
        pytest.skip(reason)
    return shlex.split(found.stdout)[1].removeprefix("SLURM_CONF=")
