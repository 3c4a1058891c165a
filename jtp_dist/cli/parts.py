"""What the commands `extract` and `train` share: each runs one part of a plan."""

import argparse
import os
from collections.abc import Callable

from jtp_dist.cli import flags, summary
from jtp_dist.errors import InputError
from jtp_dist.runtime import logs
from jtp_dist.runtime.world import LocalRank, World
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.local import LocalSettings
from jtp_dist.workspace.plans import Stage


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "device")
    flags.add_plan(parser)
    parser.add_argument(
        "--part", type=flags.at_least(0), metavar="K", help="the part's number, from 0 (default: SLURM_ARRAY_TASK_ID)"
    )


def run(
    stage: Stage, work: Callable[[OpenedPlan, int, LocalRank], None], args: argparse.Namespace, world: World
) -> int:
    if args.part is None and not os.environ.get("SLURM_ARRAY_TASK_ID", "").isdecimal():
        raise InputError("--part is missing, and this process is not a task of a SLURM array. Give --part K.")
    part = int(os.environ["SLURM_ARRAY_TASK_ID"] if args.part is None else args.part)
    opened = OpenedPlan.open(LocalSettings.of(flags.manifest(args)), args.plan, part)
    with logs.to_file(opened.workspace.logs / f"{stage}-{part}.log"):
        work(opened, part, world.local(args.device))
    return summary.show_part(opened, stage, part, args.json)
