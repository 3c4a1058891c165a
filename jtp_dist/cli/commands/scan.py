import argparse

from jtp_dist.cli import flags, output, summary
from jtp_dist.inference.scan.job import TOP, Scan, ScanOptions, scan
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "tags", "device")
    parser.add_argument(
        "--top",
        type=flags.at_least(1),
        default=TOP,
        metavar="N",
        help=f"list at most this many images for each tag, in each file (default: {TOP})",
    )
    parser.add_argument(
        "--no-refit",
        action="store_true",
        help="let a head judge its own training images: faster, but it has learnt their wrong labels",
    )
    parser.add_argument(
        "--wait",
        type=flags.at_least(0),
        default=0,
        metavar="SECONDS",
        help="wait this long for another run to leave the workspace (default: leave at once, with status 3)",
    )


def main(args: argparse.Namespace, world: World) -> int:
    options = ScanOptions(tags=args.tags, top=args.top, refit=not args.no_refit, device=args.device, wait=args.wait)
    found = scan(world.own(lambda: flags.manifest(args)), options, world)
    if world.rank == 0 and args.json:
        output.document(found.model_dump())
    elif world.rank == 0:
        _show(found)
    return 0


def _show(found: Scan) -> None:
    rows = [(tag, counted.missing, counted.suspect) for tag, counted in found.tags.items()]
    print(terminal.table(("tag", "likely missing", "suspect"), rows))
    summary.section("Unreadable images", [f"{image.path}: {image.reason}" for image in found.unreadable])
    print(f"\nRelease {found.release}: {found.scored} images scored, {found.extracted} of them newly extracted.")
    if any(max(counts) > found.top for _, *counts in rows):
        print(f"The files list each tag's {found.top} most confident. Raise --top for more.")
    print(f"Likely missing tags: {found.missing}\nSuspect labels: {found.suspect}")
