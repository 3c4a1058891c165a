import argparse

from jtp_dist.cli import flags, summary
from jtp_dist.runtime import logs
from jtp_dist.runtime.world import World
from jtp_dist.stages.extract import extract
from jtp_dist.stages.opened_plan import Work


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "device")
    flags.add_plan(parser, part=True)


def main(args: argparse.Namespace, world: World) -> int:
    part, work = flags.part(args), Work.open(flags.manifest(args), args.plan)
    with logs.to_file(work.workspace.logs / f"extract-{part}.log"):
        extract(work, part, world.seat(args.device))
    return summary.show_part(work, "extract", part, args.json)
