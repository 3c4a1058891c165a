import argparse

from jtp_dist.cli import flags, summary
from jtp_dist.runtime import logs
from jtp_dist.runtime.world import World
from jtp_dist.stages.gather import gather
from jtp_dist.stages.opened_plan import Work


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "device")
    flags.add_plan(parser, part=False)


def main(args: argparse.Namespace, world: World) -> int:
    work = Work.open(flags.manifest(args), args.plan)
    with logs.to_file(work.workspace.logs / "gather.log"):
        report = gather(work, world.seat(args.device))
    return summary.show_release(report, work.workspace, args.json)
