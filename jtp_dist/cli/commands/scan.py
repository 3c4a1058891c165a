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
        help="judge training images by the head, which has learnt their wrong labels, and not by left-out scores",
    )
    flags.add_wait(parser)


def main(args: argparse.Namespace, world: World) -> int:
    options = ScanOptions(tags=args.tags, top=args.top, refit=not args.no_refit, device=args.device, wait=args.wait)
    result = scan(world.own(lambda: flags.manifest(args)), options, world)
    if world.rank == 0 and args.json:
        output.document(result.model_dump())
    elif world.rank == 0:
        _show(result)
    return 0


def _show(result: Scan) -> None:
    rows = [(tag, counts.missing, counts.suspect) for tag, counts in result.tags.items()]
    print(terminal.table(("tag", "likely missing", "suspect"), rows))
    summary.bad_images("Unreadable images", result.unreadable)
    print(f"\nRelease {result.release}: {result.scored} images scored, {result.extracted} of them newly extracted.")
    if any(max(counts) > result.top for _, *counts in rows):
        print(f"The files list each tag's {result.top} most confident findings. Raise --top for more.")
    print(f"Likely missing tags: {result.missing}\nSuspect labels: {result.suspect}")
    print("`jtp-dist review` shows these images, and saves your answers.")
