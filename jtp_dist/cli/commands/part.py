"""The commands `extract` and `train`, which each run one part of a plan."""

import argparse
import os

from jtp_dist.cli import flags, output, summary
from jtp_dist.errors import InputError
from jtp_dist.runtime import logs
from jtp_dist.runtime.world import World
from jtp_dist.stages.extract import extract
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.train import train
from jtp_dist.workspace.local import LocalSettings


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "device")
    flags.add_plan(parser)
    parser.add_argument(
        "--part", type=flags.at_least(0), metavar="K", help="the part's number, from 0 (default: SLURM_ARRAY_TASK_ID)"
    )


def main(args: argparse.Namespace, world: World) -> int:
    if args.part is None and not os.environ.get("SLURM_ARRAY_TASK_ID", "").isdecimal():
        raise InputError("--part is missing, and this process is not a task of a SLURM array. Give --part K.")
    part = int(os.environ["SLURM_ARRAY_TASK_ID"] if args.part is None else args.part)
    stage = args.command
    opened = OpenedPlan.open(LocalSettings.of(flags.manifest(args)), args.plan, part)
    with logs.to_file(opened.workspace.logs / f"{stage}-{part}.log"):
        work = extract if stage == "extract" else train
        work(opened, part, world.local(args.device))
    record = opened.folder.record(stage, part)
    if args.json:
        facts = {"plan": opened.folder.id, "stage": stage, "part": part, "extracted": len(record.extracted)}
        output.document(facts | record.model_dump(include={"seconds", "trained", "failures", "warnings"}))
    else:
        summary.section("Failed", [f"{name}: {reason}" for name, reason in record.failures.items()])
        print(f"{stage} part {part}: {len(record.extracted)} images extracted, {len(record.trained)} tags trained.")
    return int(bool(record.failures))
