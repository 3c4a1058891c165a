import argparse

from jtp_dist.cli import flags, summary
from jtp_dist.runtime import logs
from jtp_dist.runtime.world import World
from jtp_dist.stages.extract import extract
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.local import LocalSettings


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "device")
    flags.add_plan(parser, part=True)


def main(args: argparse.Namespace, world: World) -> int:
    part = flags.part(args)
    opened = OpenedPlan.open(LocalSettings.of(flags.manifest(args)), args.plan, part)
    with logs.to_file(opened.workspace.logs / f"extract-{part}.log"):
        extract(opened, part, world.local(args.device))
    return summary.show_part(opened, "extract", part, args.json)
