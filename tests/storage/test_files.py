import os
import subprocess
import sys

from jtp_dist.storage import files
from tests.support import ENVIRONMENT

HOLD_A_DRAFT = """
import pathlib, sys
from jtp_dist.storage import files
with files.draft(pathlib.Path(sys.argv[1])) as draft:
    (draft / "extensions").mkdir(parents=True)
    print(draft.name, flush=True)
    sys.stdin.read()
"""


def test_the_next_writer_removes_a_killed_process_s_draft_and_no_other(tmp_path):
    command = [sys.executable, "-c", HOLD_A_DRAFT, tmp_path]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        draft = tmp_path / other.stdout.readline().strip()
        assert not files.is_abandoned(draft, idle_seconds=0)
        other.kill()
    elsewhere = [f"{files.DRAFT_PREFIX}{'0' * 12}-{other.pid}-{digit * 32}" for digit in "ab"]
    for name in (*elsewhere, ".draft-of-my-novel"):
        (tmp_path / name).touch()
    for name in (elsewhere[0], ".draft-of-my-novel"):
        os.utime(tmp_path / name, (0, 0))
    files.write_bytes(tmp_path / "new", b"")
    assert set(os.listdir(tmp_path)) == {elsewhere[1], ".draft-of-my-novel", "new"}
