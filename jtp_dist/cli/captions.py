"""What `predict --write captions` and `unwrite` both print."""

import argparse
import json
import sys
from pathlib import Path

from tqdm import tqdm

from jtp_dist.cli import output
from jtp_dist.inference.captions.ledger import Changed, TagCounts
from jtp_dist.runtime import terminal

_MOST_TAGS = 30
_MOST_RELEASES = 5


def change_printer(args: argparse.Namespace, changes: output.LongList) -> Changed:
    def show(caption: Path, added: list[str], withdrawn: list[str]) -> None:
        if args.json:
            changes.extend([json.dumps({"caption": str(caption), "tags": added, "withdrawn": withdrawn})])
        elif args.dry_run:
            parts = [f"{sign} {', '.join(tags)}" for sign, tags in (("+", added), ("-", withdrawn)) if tags]
            tqdm.write(terminal.printable(f"{caption}: {'  '.join(parts)}"), sys.stdout)

    return show


def print_counts(heading: str, counts: TagCounts) -> None:
    if counts:
        print(f"{heading}:")
    commonest = sorted(counts, key=lambda tag: -sum(counts[tag].values()))
    for tag in commonest[:_MOST_TAGS]:
        latest = sorted(counts[tag].items(), reverse=True)
        releases = ", ".join(f"{count:,} by release {release}" for release, count in latest[:_MOST_RELEASES])
        if earlier := sum(count for _, count in latest[_MOST_RELEASES:]):
            releases += f", {earlier:,} earlier"
        print(terminal.printable(f"  {tag}: {sum(counts[tag].values()):,} ({releases})"))
    if len(counts) > _MOST_TAGS:
        print(f"  and {len(counts) - _MOST_TAGS:,} more tags, which --json lists")
