import argparse
from itertools import groupby

from jtp_dist.cli import flags, output, summary
from jtp_dist.library.labelling import Library
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World
from jtp_dist.stages.plan import plan


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, *flags.PLANNING)
    parser.add_argument(
        "--parts", type=flags.at_least(1), default=1, metavar="N", help="divide the work into N parts (default: 1)"
    )
    parser.add_argument("--skipped", action="store_true", help="name every file and row that the sources skip")


def main(args: argparse.Namespace, world: World) -> int:
    skipped: list[dict[str, str]] = []

    def note_skipped(library: Library) -> None:
        """Text is printed at once, since what was skipped may explain why the plan then fails."""
        for source, own in zip(library.sources, library.skipped_by_source, strict=True):
            if args.json:
                skipped.extend({"source": str(source.root), "reason": why, "name": name} for why, name in own.named())
                continue
            for reason, rows in groupby(own.named(), lambda row: row[0]):
                lines = [f"Skipped in {source.root}: {reason}", *(f"  {name}" for _, name in rows), ""]
                print(*map(terminal.printable, lines), sep="\n")

    on_library = note_skipped if args.skipped else None
    opened = plan(flags.manifest(args), args.parts, flags.options(args), on_library=on_library)
    if args.json:
        output.document(summary.plan_document(opened) | ({"skipped": skipped} if args.skipped else {}))
    else:
        summary.show_plan(opened)
    return 0
