import argparse
from statistics import fmean

from jtp_dist.cli import flags, output, summary
from jtp_dist.inference.evaluate import SEQLENS, Evaluation, evaluate
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World

_COLUMNS = {
    "loss": "loss",
    "AP": "average_precision",
    "CTI": "cti",
    "precision": "precision",
    "recall": "recall",
    "threshold": "threshold",
    "best CTI": "best_cti",
    "at": "best_threshold",
}
_AVERAGED = ("loss", "AP", "CTI", "precision", "recall")


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "tags", "device")
    parser.add_argument(
        "--seqlen",
        required=True,
        nargs="+",
        action="extend",
        type=flags.at_least(0),
        metavar="N",
        help=f"the most patches per image, from {SEQLENS[0]} to {SEQLENS[-1]}",
    )


def main(args: argparse.Namespace, world: World) -> int:
    manifest = flags.manifest(args)
    found = world.own(lambda: evaluate(manifest, args.seqlen, args.tags, args.device))
    if args.json:
        output.document(found.model_dump())
    else:
        _show(found)
    return 0


def _show(found: Evaluation) -> None:
    rows = [
        (tag, seqlen, *(getattr(figures, name) for name in _COLUMNS.values()))
        for tag, by_seqlen in found.tags.items()
        for seqlen, figures in by_seqlen.items()
    ]
    print(terminal.table(("tag", "seqlen", *_COLUMNS), rows))
    measured = [tag for tag in found.tags.values() if all(figures.loss is not None for figures in tag.values())]
    if len(measured) > 1:
        means = [
            (seqlen, *(fmean(getattr(tag[seqlen], _COLUMNS[title]) for tag in measured) for title in _AVERAGED))
            for seqlen in found.seqlens
        ]
        print(f"\nMean of {len(measured)} tags:\n{terminal.table(('seqlen', *_AVERAGED), means)}")
    summary.section("Validation images that are gone", [f"{image.path}: {image.reason}" for image in found.gone])
    print(f"\nRelease {found.release} was trained and calibrated at {found.max_seqlen} patches.")
