"""Keep benchmark results beside the docs, and make the docs' tables from them.

    jtp-dist bench job --json | python -m benchmarks.record docs

A page asks for a table with `<!-- rates: job score -->` or `<!-- details: job -->`, on the line above the table.
"""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from jtp_dist.bench.result import Result
from jtp_dist.bench.suite import COLUMNS, cells, number

RESULTS = "benchmarks.json"
_TABLE = re.compile(r"^(<!-- (rates|details): ([\w -]+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def parse(text: str) -> list[Result]:
    return [Result.model_validate(result) for result in json.loads(text)["benchmarks"]]


def with_tables(page: str, results: Sequence[Result]) -> str:
    def table(match: re.Match[str]) -> str:
        chosen = [result for name in match[3].split() for result in results if result.name == name]
        header, *rows = [COLUMNS, *map(cells, chosen)] if match[2] == "rates" else _details(chosen)
        return match[1] + "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    return _TABLE.sub(table, page)


def _details(results: Sequence[Result]) -> list[Sequence[str]]:
    keys = dict.fromkeys(key for result in results for key in result.extra)
    header = ["", *(", ".join(filter(None, (result.name, result.base))) for result in results)]
    return [header, *([key.replace("_", " "), *(number(r.extra.get(key, "")) for r in results)] for key in keys)]


def record(docs: Path, new: Sequence[Result]) -> None:
    """Each new result replaces the stored one of its name and base."""
    stored = parse((docs / RESULTS).read_text(encoding="utf-8"))
    results = list({(result.name, result.base): result for result in (*stored, *new)}.values())
    lines = ",\n".join(result.model_dump_json() for result in results)
    (docs / RESULTS).write_text(f'{{"benchmarks": [\n{lines}\n]}}\n', encoding="utf-8")
    for page in docs.glob("*.md"):
        page.write_text(with_tables(page.read_text(encoding="utf-8"), results), encoding="utf-8")


if __name__ == "__main__":
    record(Path(sys.argv[1]), parse(sys.stdin.read()))
