import os
import random
import re
import signal
import subprocess

import numpy as np
import pytest

from jtp_dist.release import weak
from jtp_dist.sources.demo import draw
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.support import ENVIRONMENT, FIXTURES, cli, command

EPOCH = re.compile(r"^EPOCH (\d+) VALIDATION: loss=\d+\.\d{4}, cti=\d\.\d{4}, thr=\d\.\d{4}$", re.MULTILINE)
BASE = FIXTURES / "reference" / "jtp3" / "base.safetensors"
SMALL = ("-M", BASE, "--force", "-v", 4, "-b", 4, "-a", 2)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, shown in (("dr__who", "stripes"), ("red", "red_circle")):
        for label in ("positive", "negative"):
            (tmp_path / "train" / folder / label).mkdir(parents=True)
            for number in range(14):
                image = draw((shown,) * (label == "positive"), random.Random(f"{folder} {label} {number}"))
                (tmp_path / "train" / folder / label / f"{number}.png").write_bytes(image)
    return tmp_path / "train"


def named(result, what):
    return re.search(f"^{what}: (.*)$", result.stdout, re.MULTILINE)[1]


def test_single_takes_the_old_flags_and_prints_the_old_line(train):
    before = sorted(train.rglob("*"))
    old = "-s 1 -c 1 -T 9 --lr 1e-3 --beta1 0.8 --beta2 0.99 --beta1-c 100 --weight-decay 0 --warmup-steps 2 -B 2 -W 0"
    result = cli("single", "dr. who", *SMALL, "-e", 2, *old.split(), "--cache-tag", "x", "--no-shm", "--no-mtime")
    assert result.status == 0, result.stderr
    assert EPOCH.findall(result.stdout) == ["1", "2"]
    assert "--no-shm is not needed" in result.stderr
    assert os.path.exists(named(result, "Extension"))
    assert sorted(train.rglob("*")) == before

    other = cli("single", "red", *SMALL, "-e", 1, "--json").json
    assert other["tags"]["red"]["validation"] == {"positive": 4, "negative": 4}
    assert len(os.listdir("train.workspace/current/extensions")) == 2


def test_a_resumed_run_equals_an_uninterrupted_one(train):
    settings = ("--lr", 0.01, "-s", 7)
    uninterrupted = cli("single", "red", *SMALL, *settings, "-e", 4)
    half = cli("single", "red", *SMALL, *settings, "-e", 2)
    rest = cli("single", "red", *SMALL, "-e", 4, "--resume", named(half, "Checkpoint for --resume"))
    assert EPOCH.findall(rest.stdout) == ["3", "4"]
    ends = [Checkpoint.read(train.parent / named(run, "Checkpoint for --resume")) for run in (uninterrupted, rest)]
    assert np.array_equal(*(end.arrays["state.weights"] for end in ends))
    assert "excludes --lr" in cli("single", "red", *SMALL, "--lr", 1, "--resume", "any").stderr


@pytest.mark.slow
def test_ctrl_c_finishes_the_epoch_and_publishes(train):
    words = command("single", "red", *SMALL)
    with subprocess.Popen(words, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True) as running:
        assert EPOCH.match(running.stdout.readline())
        running.send_signal(signal.SIGINT)
        assert "Extension: " in running.stdout.read()
    assert running.returncode == 0


def test_a_small_tag_is_refused_unless_forced(train):
    result = cli("single", "red", "-M", BASE, "-v", 4, "-e", 1)
    assert result.status == 1
    assert "--force" in result.stdout
    assert cli("single", "red", "-M", BASE, "--lr", -1).status == 2


def test_single_exports_a_head_that_would_be_weak_and_keeps_it_on_the_next_call(train, monkeypatch):
    monkeypatch.setattr(weak, "_LEAST_PRECISION", 2)
    for tag in ("dr. who", "red"):
        report = cli("single", tag, *SMALL, "-e", 1, "--json").json
    assert [bool(tag["extension"]) for tag in report["tags"].values()] == [True, True]
