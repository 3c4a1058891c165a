import argparse
from pathlib import Path

from jtp_dist.cli import captions, flags, output
from jtp_dist.inference.captions.unwrite import unwrite
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "tags")
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="images, or folders that were written")
    parser.add_argument("--release", type=flags.at_least(1), metavar="N", help="only the tags that this release wrote")
    parser.add_argument("--dry-run", action="store_true", help="show what would be taken out, and change nothing")


def main(args: argparse.Namespace, world: World) -> int:
    with output.LongList("changes") as changes:
        show = captions.change_printer(args, changes)
        done = unwrite(flags.manifest(args), args.paths, args.tags, args.release, args.dry_run, show)
        if args.json:
            changes.print_in(done.model_dump())
            return int(bool(done.refused))
    verb = "would be" if done.dry_run else "were"
    print(
        f"{done.tags_withdrawn:,} tags {verb} taken out. Captions: {done.changed:,} changed, {done.deleted:,} deleted."
    )
    if done.refused:
        print(f"Captions that were left alone: {len(done.refused):,}")
    captions.print_counts("By tag", done.withdrawn)
    return int(bool(done.refused))
