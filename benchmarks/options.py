"""What a study is given, beyond a benchmark's options."""

from dataclasses import dataclass
from pathlib import Path

from jtp_dist.bench.result import BenchOptions


@dataclass(frozen=True, kw_only=True)
class StudyOptions(BenchOptions):
    manifest: Path | None = None  # The job that `quality` and `bits` run in place of their own.
    libraries: Path = Path("workspace/quality")  # Where the clipart libraries and their cache are kept between runs.
    model: Path | None = None  # The base for those libraries, in place of the stand-in.
