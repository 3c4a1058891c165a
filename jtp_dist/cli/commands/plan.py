import argparse

from jtp_dist.cli import flags, output, summary
from jtp_dist.library.labelling import Library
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

    def on_library(library: Library) -> None:
        if args.skipped and args.json:
            skipped.extend(
                {"source": root, "reason": why, "name": name} for root, why, name in summary.skipped_files(library)
            )
        elif args.skipped:
            summary.show_skipped(library)

    opened = plan(flags.manifest(args), args.parts, flags.options(args), on_library=on_library)
    if args.json and args.skipped:
        output.document(summary.plan_document(opened) | {"skipped": skipped})
    else:
        summary.show_plan(opened, args.json)
    return 0
