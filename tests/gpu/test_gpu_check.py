"""launch/gpu-check.sh."""

import re
import sys

import pytest

from tests.faults.harness import LAUNCH
from tests.support import process

pytestmark = pytest.mark.slow

PARTS = ["doctor", "kernels", "torchrun", "verify", "profile", "job", "extract"]
# An interpreter on a node with four GPUs, where doctor hangs and the kernels' tests fail.
TROUBLED_PYTHON = """#!/bin/sh
case $* in
*device_count*) echo 4 ;;
"-m jtp_dist doctor"*) echo "started in $TMPDIR."; exec sleep 1000 ;;
"-m pytest "*) echo "a kernel is wrong" >&2; exit 7 ;;
esac
"""


def check(tmp_path, python, seconds, **environment):
    """The exit status, the report, and each part's outcome."""
    environment |= {"PYTHON": python, "JTP_DIST_SECONDS": str(seconds)}
    result = process([LAUNCH / "gpu-check.sh", "the report"], environment, timeout=None, cwd=tmp_path)
    report = (tmp_path / "the report" / "report.md").read_text()
    return result.status, report, dict(re.findall(r"^\| (\w+) \| (.*) \| \d+ \|$", report, re.MULTILINE))


def test_a_rehearsal_passes_on_a_cpu_and_says_that_it_is_one(tmp_path):
    status, report, outcomes = check(tmp_path, sys.executable, 3000, CUDA_VISIBLE_DEVICES="")
    assert (status, outcomes) == (0, dict.fromkeys(PARTS, "passed")), report
    assert report.startswith("# A rehearsal") and "red_circle" in report and "aten::" in report


def test_it_goes_on_after_a_part_that_hangs_or_fails(tmp_path):
    (tmp_path / "python").write_text(TROUBLED_PYTHON)
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "scratch").mkdir()
    status, report, outcomes = check(tmp_path, "./python", 30, TMPDIR=str(tmp_path / "scratch"))
    failures = {"doctor": "FAILED: out of time", "kernels": "FAILED: status 7"}
    assert (status, outcomes) == (1, dict.fromkeys(PARTS, "passed") | failures)
    assert "a kernel is wrong" in report and "--nproc-per-node=4" in report and "--quick" not in report
    assert f"started in {tmp_path}/scratch/" in report and not list((tmp_path / "scratch").iterdir())
