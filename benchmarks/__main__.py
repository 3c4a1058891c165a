"""Run studies by name, in a clone: python -m benchmarks quality nights"""

import argparse
import json
import pkgutil
import tempfile
from pathlib import Path

from benchmarks.options import StudyOptions
from jtp_dist.bench import suite

# Each function takes StudyOptions and yields Results.
STUDIES = {
    "quality": "benchmarks.quality:quality",
    "missing": "benchmarks.missing:missing",
    "bits": "benchmarks.bits:bits",
    "export": "benchmarks.export:export_study",
    "nights": "benchmarks.nights:nights",
    "review": "benchmarks.review:review",
    "ranking": "benchmarks.review:ranking",
    "scale": "benchmarks.scale:scale",
    "rules": "benchmarks.scale:rules",
    "memory": "benchmarks.memory:memory",
    "store": "benchmarks.store:store",
}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    add = parser.add_argument
    add("names", nargs="+", choices=STUDIES)
    add("--base", action="append", choices=suite.BASES, help="use this base's shapes (default: both bases)")
    add("--device", default="auto")
    add("--job", type=Path, metavar="MANIFEST", help="a job of your own, for quality, bits and export")
    add("--libraries", type=Path, default=StudyOptions.libraries, help="where the clipart libraries are kept")
    add("--model", type=Path, metavar="FILE", help="the base for those libraries (default: a stand-in)")
    add("--quick", action="store_true", help="use tiny sizes, only to check that the studies run")
    add("--json", action="store_true")
    args = parser.parse_args(words)
    with tempfile.TemporaryDirectory(prefix="jtp-dist-study-") as folder:
        options = StudyOptions(
            device=args.device,
            bases=tuple(args.base or suite.BASES),
            quick=args.quick,
            folder=Path(folder),
            manifest=args.job,
            libraries=args.libraries.absolute(),
            model=args.model and args.model.absolute(),
        )
        results = [result for name in args.names for result in pkgutil.resolve_name(STUDIES[name])(options)]
    print(json.dumps({"benchmarks": [own.model_dump() for own in results]}) if args.json else suite.table(results))


if __name__ == "__main__":
    main()
