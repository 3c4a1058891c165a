import argparse
from pathlib import Path

from jtp_dist.cli import flags, output, summary
from jtp_dist.inference.export.check import ExportCheck, verify_export
from jtp_dist.inference.verify import TOLERANCES, Difference, Verification, verify
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--export", type=Path, metavar="DIR", help="check the export in this folder against its release"
    )
    flags.add_manifest(parser, "tags", "device")


def main(args: argparse.Namespace, world: World) -> int:
    manifest = flags.manifest(args)
    if args.export:
        check = world.own(lambda: verify_export(manifest, args.export, args.tags, args.device))
        if args.json:
            output.document(check.model_dump())
        else:
            _show_export(check)
        return int(not check.ok)
    verification = world.own(lambda: verify(manifest, args.tags, args.device))
    if args.json:
        output.document(verification.model_dump())
    else:
        _show(verification)
    return int(not verification.ok)


def _show_export(check: ExportCheck) -> None:
    files = check.files.items()
    rows = [(name, file.measured or "", "FAILED" if file.faults else "ok") for name, file in files]
    print(terminal.table(("file", "measured", "result"), rows))
    summary.section("Faults", [f"{name}: {fault}" for name, file in files for fault in file.faults])
    summary.bad_images("Validation images that are gone", check.gone)
    failed = sum(bool(file.faults) for _, file in files)
    verdict = f"{failed} of {len(files)} files FAILED" if failed else f"all {len(files)} files are sound"
    print(f"\nExport of release {check.release}: {verdict}.")


def _show(verification: Verification) -> None:
    files = verification.files.items()
    rows = [(name, file.images, file.largest_difference, "FAILED" if file.faults else "ok") for name, file in files]
    print(terminal.table(("file", "images", "largest difference", "result"), rows))
    summary.section("Faults", [f"{name}: {fault}" for name, file in files for fault in file.faults])
    summary.section("Logits beyond the tolerance", [_line(difference) for difference in verification.beyond])
    summary.section(
        "Decisions that flip within the tolerance", [_line(difference) for difference in verification.flipped]
    )
    summary.bad_images("Validation images that are gone", verification.gone)
    summary.section("Images that agree only in another device's precision", verification.other_type)
    failed = sum(bool(file.faults) for _, file in files)
    verdict = f"{failed} of {len(files)} files FAILED" if failed else f"all {len(files)} files agree with scores.csv"
    print(f"\nRelease {verification.release}: {verdict}, on {verification.images} images.")
    for bits, tolerance in TOLERANCES.items():
        if any(file.bits == bits for _, file in files):
            mean = f", and by {tolerance.mean} on average" if tolerance.mean < tolerance.each else ""
            print(f"Scores from {bits}-bit features may differ by {tolerance.each} · (1 + |logit|){mean}.")
    if verification.largest_difference is not None:
        print(f"The largest difference in a logit is {verification.largest_difference:.6f}.")


def _line(difference: Difference) -> str:
    computed = "no finite logit" if difference.computed is None else f"{difference.computed:.4f}"
    return f"{difference.file} gives {computed}, and scores.csv {difference.recorded:.4f}, for {difference.path}"
