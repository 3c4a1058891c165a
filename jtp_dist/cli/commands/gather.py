import argparse

from jtp_dist.cli import flags, summary
from jtp_dist.runtime import logs
from jtp_dist.runtime.world import World
from jtp_dist.stages.gather import gather
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.local import LocalSettings


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "device")
    flags.add_plan(parser)


def main(args: argparse.Namespace, world: World) -> int:
    opened = OpenedPlan.open(LocalSettings.of(flags.manifest(args)), args.plan)
    with logs.to_file(opened.workspace.logs / "gather.log"):
        report = gather(opened, world.local(args.device))
    return summary.show_release(report, opened.workspace, args.json)
