import argparse
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from jtp_dist.cli import flags, output
from jtp_dist.maintenance.history import History, ReleaseSummary, history
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World

# With the columns beside them, these fill 100.
_NAME_WIDTH = 24
_NAME_AND_WHY_WIDTH = 55
_HAPPENED_WIDTH = 62

_QUIET = "no changes"
_PRUNED = "pruned"


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "tags")


def main(args: argparse.Namespace, world: World) -> int:
    found = history(flags.manifest(args), args.tags)
    if args.json:
        output.document(found.model_dump())
        return 0
    print(terminal.table(("release", "time (UTC)", "what happened"), list(_release_rows(found.releases))))
    print(
        f"\nRelease {found.current} is current.\n" if found.current else "\nThe link `current` leads to no release.\n"
    )
    header = ("tag", "release", "precision", "recall", "AP", "CTI", "why")
    print(terminal.table(header, list(_head_rows(found)), _NAME_WIDTH))
    print("\nEach row has the figures to expect in the library, as measured when its head came.")
    if not all(head.in_library for heads in found.tags.values() for head in heads):
        print("A * marks an older version's figures, on held-out images alone. They flatter a rare tag.")
    return 0


def _release_rows(releases: Sequence[ReleaseSummary]) -> Iterator[tuple[object, ...]]:
    kept = {release.release: release for release in releases}
    happened = {n: _happened(kept[n]) if n in kept else _PRUNED for n in range(1, max(kept) + 1)}
    for _, run in groupby(happened, key=lambda n: happened[n] if happened[n] in (_QUIET, _PRUNED) else n):
        numbers = list(run)
        first, last = numbers[0], numbers[-1]
        time = kept[last].time if last in kept else None
        cells = (str(first) if first == last else f"{first}-{last}", time and time[:16].replace("T", " "))
        count = f" ({len(numbers)} releases)" if first != last else ""
        yield from _wrapped(cells, happened[first] + count, _HAPPENED_WIDTH)


def _happened(release: ReleaseSummary) -> str:
    counts = [f"{len(tags)} {event}" for event, tags in release.events.items() if tags]
    if release.new_metadata:
        counts.append("new metadata or thresholds")
    return ", ".join(counts + release.damaged) or _QUIET


def _head_rows(found: History) -> Iterator[tuple[object, ...]]:
    width = _NAME_AND_WHY_WIDTH - min(_NAME_WIDTH, max(len("tag"), *map(len, found.tags)))
    for name, heads in found.tags.items():
        if not heads:
            yield name, None, None, None, None, None, "it has had no head"
        for head in heads:
            cells = (name if head is heads[0] else "", head.release, head.precision, head.recall)
            why = head.why or "unknown: its release is pruned or damaged"
            if not head.in_library:
                why = f"* {why}"
            yield from _wrapped((*cells, head.average_precision, head.cti), why, width)


def _wrapped(cells: Sequence[object], text: str, width: int) -> Iterator[tuple[object, ...]]:
    """A row that ends in `text`, which goes on in further rows if it is long."""
    for line in textwrap.wrap(terminal.printable(text), width):
        yield *cells, line
        cells = [""] * len(cells)
