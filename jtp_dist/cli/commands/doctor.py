import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from jtp_dist.cli import flags, output
from jtp_dist.errors import InputError
from jtp_dist.features.costs import CORES_FOR_DECODING
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World

_CURES = {
    "decoding": "More cores would help.",
    "trunk": "More or faster GPUs would help, or a lower cache.max_seqlen.",
    "disk": "A faster disk for cache.path would help, or fewer cache.bits.",
}


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "device", optional=True)


def main(args: argparse.Namespace, world: World) -> int:
    from jtp_dist.maintenance.doctor import PUBLISHED_BLOCKS, Examination, trial_manifest

    if not args.manifest and (args.set or args.workspace):
        raise InputError("--set and --workspace change a manifest, and none is given. Name one, or leave them out.")
    findings = []
    with ExitStack() as resources:
        if args.manifest:
            examination = Examination(flags.manifest(args), args.device)
        else:
            folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="jtp-dist-")))
            examination = Examination(trial_manifest(folder), args.device, PUBLISHED_BLOCKS)
        for finding in examination.findings():
            findings.append(finding)
            if not args.json:
                text = "\n".join(map(terminal.printable, finding.text.splitlines()))
                print(f"{finding.check:<10} {finding.state:<8} {text}", flush=True)
    failed = [finding.check for finding in findings if finding.state == "failed"]
    rates = examination.rates
    bound = None if failed else min(rates, key=rates.__getitem__)
    cores = None if failed else examination.cores_for_each_gpu
    if args.json:
        checks = [asdict(finding) for finding in findings]
        speed = {"images_per_second": rates, "bound_by": bound, "cores_for_each_gpu": cores}
        output.document({"ok": not failed, "checks": checks} | speed)
    elif bound:
        _show_speed(rates, bound, cores, examination.source_images if args.manifest else None)
    else:
        print(f"\nThis machine cannot run the job. Failed: {', '.join(failed)}.")
    return InputError.exit_status if failed else 0


def _show_speed(rates: dict[str, float], bound: str, cores: int | None, images: int | None) -> None:
    each = ", ".join(f"{name} {rate:,.{2 if rate < 10 else 0}f}" for name, rate in rates.items())
    print(f"\nThis machine can run the job. Images a second, with all of its cores and devices: {each}.")
    print(f"Extraction is bound by {bound if bound == 'decoding' else f'the {bound}'}. {_CURES[bound]}")
    if cores:
        print(f"To keep up on these images, decoding needs {cores:,} cores for each GPU. {CORES_FOR_DECODING}")
    if images:
        print(f"All {images:,} images of the sources would take at least {timedelta(0, round(images / rates[bound]))}.")
    else:
        print("These figures are for 4-megapixel images and the temporary folder. Name a manifest to get your own.")
