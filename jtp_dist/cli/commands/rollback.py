import argparse

from jtp_dist.cli import flags, summary
from jtp_dist.maintenance.rollback import rollback
from jtp_dist.runtime.world import World
from jtp_dist.workspace.paths import Workspace


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "tags")
    parser.add_argument(
        "--to",
        type=flags.at_least(1),
        metavar="RELEASE",
        help="the release's number (default: the last release that served anything else)",
    )


def main(args: argparse.Namespace, world: World) -> int:
    manifest = flags.manifest(args)
    return summary.show_release(rollback(manifest, args.to, args.tags), Workspace.of(manifest), args.json)
