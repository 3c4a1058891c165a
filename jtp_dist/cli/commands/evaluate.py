import argparse
from pathlib import Path
from statistics import fmean

from jtp_dist.cli import flags, output, summary
from jtp_dist.inference.evaluate import SEQLENS, Evaluation, SeqlenMetrics, evaluate
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World

_AVERAGED = {"precision": "precision", "recall": "recall", "AP": "average_precision", "CTI": "cti", "loss": "loss"}


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "tags", "device")
    parser.add_argument(
        "--on", type=Path, metavar="DIR", help="a labelled folder (default: the current release's held-out images)"
    )
    parser.add_argument(
        "--release",
        default=[],
        nargs="+",
        action="extend",
        type=flags.at_least(1),
        metavar="N",
        help="the releases to compare (default: the current one)",
    )
    parser.add_argument(
        "--seqlen",
        default=[],
        nargs="+",
        action="extend",
        type=flags.at_least(0),
        metavar="N",
        help=f"the most patches per image, from {SEQLENS[0]} to {SEQLENS[-1]} (default: each release's own)",
    )


def main(args: argparse.Namespace, world: World) -> int:
    manifest = flags.manifest(args)
    evaluation = world.own(lambda: evaluate(manifest, args.seqlen, args.tags, args.device, args.on, args.release))
    if args.json:
        output.document(evaluation.model_dump())
    else:
        _show_tables(evaluation, with_releases=bool(args.release), with_best=bool(args.seqlen) and not args.release)
        _show_notes(evaluation)
    return 0


def _show_tables(evaluation: Evaluation, with_releases: bool, with_best: bool) -> None:
    titles = ("release", "seqlen") if with_releases else ("seqlen",)
    tags: dict[str, dict[tuple[int, ...], SeqlenMetrics]] = {tag: {} for tag in evaluation.left_out}
    for release in evaluation.releases:
        for tag, by_seqlen in release.tags.items():
            tags[tag] |= {(release.release, n) if with_releases else (n,): own for n, own in by_seqlen.items()}
    rows = [(tag, *key, *_cells(metrics, with_best)) for tag, own in tags.items() for key, metrics in own.items()]
    header = ("tag", *titles, *_AVERAGED, "threshold", *(("best CTI", "at") if with_best else ("images +/-",)))
    print(terminal.table(header, rows, 18 if with_releases else 24))  # So that it fits 100 columns.
    if any(metrics.conclusive is False for own in tags.values() for metrics in own.values()):
        print("\nA ? marks too few images to tell.")

    # A mean is over the tags that every release has, or a missing tag would pass for a change.
    keys = sum(len(release.seqlens) for release in evaluation.releases)
    shared = [own for own in tags.values() if sum(metrics.loss is not None for metrics in own.values()) == keys]
    if len(shared) > 1:
        means = [
            (*key, *(fmean(getattr(own[key], name) for own in shared) for name in _AVERAGED.values()))
            for key in shared[0]
        ]
        print(f"\nMean of {len(shared)} tags:\n{terminal.table((*titles, *_AVERAGED), means)}")


def _cells(metrics: SeqlenMetrics, with_best: bool) -> tuple[object, ...]:
    assert metrics.measured
    precision, *rest = (getattr(metrics, name) for name in _AVERAGED.values())
    counts = f"{metrics.measured.positive}/{metrics.measured.negative}"
    last = (metrics.best_cti, metrics.best_threshold) if with_best else (counts,)
    return f"{precision:.3f}?" if metrics.conclusive is False else precision, *rest, metrics.threshold, *last


def _show_notes(evaluation: Evaluation) -> None:
    summary.section("Not measured", evaluation.not_measured)
    summary.section(
        f"Left out for every release, since a head was trained on them ({evaluation.trained_on} in all)",
        [f"{tag}: {count}" for tag, count in evaluation.left_out.items() if count],
    )
    summary.bad_images("Images that cannot be read", evaluation.gone)
    if evaluation.on:
        print(f"\nMeasured on {terminal.printable(str(evaluation.on))}, at each tag's prevalence there.")
    else:
        print(f"\nMeasured on the held-out images of release {evaluation.current}, as expected in the library.")
    if not evaluation.trained_on:
        print("No head was trained on any of these images.")
    for release in evaluation.releases:
        print(f"Release {release.release} was trained and calibrated at {release.max_seqlen} patches.")
