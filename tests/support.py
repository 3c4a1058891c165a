"""A small job on real files, and ways to run it as a user would."""

import contextlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from unittest import mock

import yaml

from jtp_dist.cli.main import main
from jtp_dist.runtime import stop
from jtp_dist.sources.demo import draw

FIXTURES = Path(__file__).parent / "fixtures"
TAGS = ("red_circle", "blue_square", "stripes")
# The default training, with only the job's size cut down. So small a job can give weak heads, which are served anyway.
DEFAULT_TRAINING = {
    "force": True,
    "validation_samples": 10,
    "validation_fraction": 0,
    "max_epochs": 2,
    "min_precision": 0.1,
}
# One recipe without solves, which is quicker.
DEFAULTS = DEFAULT_TRAINING | {"batch": 8, "lr": 0.003, "candidates": []}
# One thread, so that heads are equal bit for bit from one process to the next, and tests can run side by side.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def cli(*words) -> Result:
    """Run the command line in this process, which saves importing torch again."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr), mock.patch.object(stop, "on_signals"):
        status = main([str(word) for word in words])
    return Result(status, stdout.getvalue(), stderr.getvalue())


def command(*words, ranks=0) -> list[str]:
    """Return the command that starts jtp_dist as a process, or under torchrun if `ranks` is given."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *(torchrun if ranks else []), "-m", "jtp_dist", *map(str, words)]


def process(words, env=None, timeout=300, **options) -> Result:
    environment = os.environ | ENVIRONMENT | (env or {})
    done = subprocess.run(words, env=environment, capture_output=True, timeout=timeout, **options)
    return Result(done.returncode, *(text.decode(errors="surrogateescape") for text in (done.stdout, done.stderr)))


class Job:
    """Captioned images and a manifest in `root`."""

    def __init__(self, root: Path, pictures: int = 72, **settings) -> None:
        self.root, self.pictures, self.manifest = root, root / "pictures", root / "tags.yaml"
        self.workspace = root / "tags.workspace"
        self.current = self.workspace / "current"
        self.pictures.mkdir(parents=True, exist_ok=True)
        for number in range(pictures):
            self.add(number)
        self.settings = {
            "model": "builtin:demo",
            "sources": [{"kind": "captions", "path": "pictures", "style": "commas", "complete": True}],
            "cache": {"max_seqlen": 64},
            "defaults": DEFAULTS,
            "tags": list(TAGS),
        }
        self.change(**settings)

    def copy(self, root: Path) -> Self:
        """The same job in another folder, with its workspace, for a test that changes a shared job."""
        shutil.copytree(self.root, root, symlinks=True, dirs_exist_ok=True)
        return type(self)(root, 0, **self.settings)

    def add(self, number: int, tags=None) -> Path:
        chance = random.Random(number)
        shown = tuple(tag for tag in TAGS if chance.random() < 0.4) if tags is None else tuple(tags)
        path = self.pictures / f"{number:04d}.png"
        path.write_bytes(draw(shown, chance))
        path.with_suffix(".txt").write_text(", ".join(["drawing", *shown]))
        return path

    def change(self, **settings) -> None:
        self.settings |= settings
        self.manifest.write_text(yaml.safe_dump(self.settings), encoding="utf-8")

    def cli(self, name: str, *words) -> Result:
        return cli(name, self.manifest, *words)

    def run(self, *words, status: int = 0) -> dict:
        """Run all stages, check the exit status, and return the report."""
        result = self.cli("run", "--json", *words)
        assert result.status == status, result.stderr
        return result.json

    def plan(self, *words) -> dict:
        result = self.cli("plan", "--json", *words)
        assert result.status == 0, result.stderr
        return result.json

    def report(self) -> dict:
        return json.loads((self.current / "report.json").read_text())

    def extensions(self) -> dict[str, bytes]:
        return {path.stem: path.read_bytes() for path in (self.current / "extensions").iterdir()}


def statuses(report: dict) -> dict[str, str]:
    return {name: tag["status"] for name, tag in report["tags"].items()}


def rewritten_base(content: bytes, labels: list[str]) -> bytes:
    """A base file with other lines in `classifier.labels`."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["__metadata__"]["classifier.labels"] = "\n".join(labels)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]
