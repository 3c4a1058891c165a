import argparse

from jtp_dist.cli import flags, summary
from jtp_dist.launchers.torchrun import run_job
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, *flags.PLANNING, "device", "no-train")
    flags.add_wait(parser)


def main(args: argparse.Namespace, world: World) -> int:
    manifest = world.own(lambda: flags.manifest(args))
    opened, report = run_job(
        manifest, flags.options(args), world, device=args.device, no_train=args.no_train, wait=args.wait
    )
    if world.rank:
        return int(bool(report and report.failed))
    return summary.show_run(opened, report, args.json)
