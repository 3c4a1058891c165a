"""Run benchmarks by name, and format their results as a table. Importing this module does not import torch."""

import pkgutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jtp_dist.bench.result import BenchOptions, Rate, Result
from jtp_dist.errors import InputError
from jtp_dist.runtime import terminal

# Each function takes BenchOptions and yields Results.
BENCHMARKS = {
    "job": "jtp_dist.bench.job:job",
    "job-scale": "jtp_dist.bench.job:job_scale",
    "score": "jtp_dist.bench.score:score",
    "step": "jtp_dist.bench.steps:step",
    "pack": "jtp_dist.bench.steps:pack",
    "candidates": "jtp_dist.bench.steps:candidates",
    "extract": "jtp_dist.bench.extract:extract",
    "decode": "jtp_dist.bench.extract:decode",
}
NAMES = tuple(BENCHMARKS)
USUAL = ("job", "score", "step", "pack", "candidates", "extract")
BASES = ("jtp3", "hydra35")
COLUMNS = ("benchmark", "base", "ratio", "rate (slowest-fastest)", "baseline", "unit", "of limit")


def run(names: Sequence[str], device: str = "auto", bases: Sequence[str] = BASES, quick: bool = False) -> list[Result]:
    """Run the named benchmarks on the named bases. The defaults are the USUAL benchmarks and both bases."""
    for kind, asked, known in (("benchmark", names, NAMES), ("base", bases, BASES)):
        if unknown := [name for name in asked if name not in known]:
            raise InputError(f'bench: unknown {kind} "{unknown[0]}". Give any of {", ".join(known)}.')
    with tempfile.TemporaryDirectory(prefix="jtp-dist-bench-") as folder:
        options = BenchOptions(device=device, bases=tuple(bases or BASES), quick=quick, folder=Path(folder))
        return [result for name in names or USUAL for result in pkgutil.resolve_name(BENCHMARKS[name])(options)]


def cells(result: Result) -> tuple[str, ...]:
    """The result's row, under COLUMNS."""
    ratio = "" if result.ratio is None else f"{result.ratio:.2f}x"
    share = "" if result.share_of_limit is None else f"{result.share_of_limit:.0%}"
    return result.name, result.base or "", ratio, _rate(result.rate), _rate(result.baseline_rate), result.unit, share


def table(results: Sequence[Result]) -> str:
    notes = [
        f"{' '.join(filter(None, (result.name, result.base)))}: "
        + ", ".join(f"{key.replace('_', ' ')} {number(value)}" for key, value in result.extra.items())
        for result in results
        if result.extra
    ]
    machines = dict.fromkeys(f"{result.device}, {result.type}, {result.threads} threads" for result in results)
    return "\n\n".join(
        filter(None, (terminal.table(COLUMNS, list(map(cells, results))), "\n".join(notes), "\n".join(machines)))
    )


def _rate(rate: Rate | None) -> str:
    return f"{number(rate.median)} ({number(rate.low)}-{number(rate.high)})" if rate else ""


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return " ".join(map(number, value)) if isinstance(value, list) else str(value)
