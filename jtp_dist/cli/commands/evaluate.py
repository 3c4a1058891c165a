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
        help=f"the maximum number of patches per image, from {SEQLENS[0]} to {SEQLENS[-1]}",
    )


def main(args: argparse.Namespace, world: World) -> int:
    manifest = flags.manifest(args)
    evaluation = world.own(lambda: evaluate(manifest, args.seqlen, args.tags, args.device))
    if args.json:
        output.document(evaluation.model_dump())
    else:
        _show(evaluation)
    return 0


def _show(evaluation: Evaluation) -> None:
    rows = [
        (tag, seqlen, *(getattr(metrics, name) for name in _COLUMNS.values()))
        for tag, by_seqlen in evaluation.tags.items()
        for seqlen, metrics in by_seqlen.items()
    ]
    print(terminal.table(("tag", "seqlen", *_COLUMNS), rows))
    measured = [tag for tag in evaluation.tags.values() if all(metrics.loss is not None for metrics in tag.values())]
    if len(measured) > 1:
        means = [
            (seqlen, *(fmean(getattr(tag[seqlen], _COLUMNS[title]) for tag in measured) for title in _AVERAGED))
            for seqlen in evaluation.seqlens
        ]
        print(f"\nMean of {len(measured)} tags:\n{terminal.table(('seqlen', *_AVERAGED), means)}")
    summary.section("Validation images that are gone", [f"{image.path}: {image.reason}" for image in evaluation.gone])
    print(f"\nRelease {evaluation.release} was trained and calibrated at {evaluation.max_seqlen} patches.")
