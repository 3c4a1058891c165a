import argparse

from jtp_dist.cli import flags, summary
from jtp_dist.runtime.world import World
from jtp_dist.stages.plan import plan


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, *flags.PLANNING)
    parser.add_argument(
        "--parts", type=flags.at_least(1), default=1, metavar="N", help="divide the work into N parts (default: 1)"
    )


def main(args: argparse.Namespace, world: World) -> int:
    summary.show_plan(plan(flags.manifest(args), args.parts, flags.options(args)), args.json)
    return 0
