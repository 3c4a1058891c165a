import argparse
from collections import Counter

from jtp_dist.cli import flags, output
from jtp_dist.maintenance.prune import KEEP, Garbage, prune
from jtp_dist.runtime import logs, terminal
from jtp_dist.runtime.world import World
from jtp_dist.workspace.paths import Workspace

_UNLISTED = ("thumbnail", "index file")  # There may be thousands.


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser)
    parser.add_argument(
        "--keep",
        type=flags.at_least(0),
        default=KEEP,
        metavar="N",
        help=f"how many of the newest releases to keep; rollback's target stays too (default: {KEEP})",
    )
    parser.add_argument("--yes", action="store_true", help="delete what is listed")


def main(args: argparse.Namespace, world: World) -> int:
    manifest = flags.manifest(args)
    with logs.collected() as warnings:
        pinned = {entry.pin for entry in (*manifest.tags, *manifest.rules) if entry.pin}
        garbage = prune(Workspace.of(manifest), args.keep, args.yes, pinned, manifest.cache)
    total = sum(item.bytes for item in garbage)
    if args.json:
        items = [item.model_dump(exclude={"live"}) | {"images_kept": len(item.live)} for item in garbage]
        output.document({"deleted": args.yes, "bytes": total, "items": items, "warnings": warnings})
        return 0
    rows = [(item.kind, output.size(item.bytes), _path(item)) for item in garbage if item.kind not in _UNLISTED]
    if rows:
        print(terminal.table(("kind", "frees", "path"), rows))
    kinds = Counter(item.kind for item in garbage)
    counts = ", ".join(output.counted(count, kind) for kind, count in kinds.items())
    if not garbage:
        print("Nothing can be pruned now: see the warnings." if warnings else "Nothing to prune.")
    elif args.yes:
        print(f"Freed {output.size(total)}: {counts}.")
    else:
        print(f"--yes would free {output.size(total)}: {counts}.")
    return 0


def _path(item: Garbage) -> str:
    if item.live:
        return f"{item.path} ({len(item.live)} images move to a new shard of {item.bits} bits)"
    return str(item.path)
