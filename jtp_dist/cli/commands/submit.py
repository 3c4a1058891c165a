import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from jtp_dist.cli import flags, output, summary
from jtp_dist.errors import InputError
from jtp_dist.features.costs import CORES_FOR_DECODING
from jtp_dist.launchers import slurm
from jtp_dist.manifest.values import absolute
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.plan import plan
from jtp_dist.stages.refresh import PlanOptions
from jtp_dist.workspace.local import LocalSettings


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MANIFEST [flags] [-- SBATCH_ARGS]"
    parser.epilog = (
        "The arguments after -- go to sbatch, such as: -- --partition=gpu --gpus=1 --cpus-per-task=32 --time=4:00:00"
    )
    parser.set_defaults(sbatch_args=[])
    flags.add_manifest(parser, *flags.PLANNING, "device", "no-train")
    parser.add_argument("--parts", type=flags.at_least(1), metavar="N", help="tasks of each stage (default: 1)")
    parser.add_argument("--plan", metavar="ID", help="queue this plan's unfinished parts again, without planning")
    parser.add_argument("--dry-run", action="store_true", help="plan and print the scripts, and queue nothing")
    parser.add_argument("--at-once", type=flags.at_least(1), metavar="N", help="run at most N tasks at a time")
    parser.add_argument(
        "--max-array",
        type=flags.at_least(1),
        metavar="N",
        help="the most tasks in one array; more parts take several (default: what scontrol says, or 1001 in a dry run)",
    )
    parser.add_argument(
        "--max-restarts",
        type=flags.at_least(0),
        default=10,
        metavar="N",
        help="how often a job may requeue itself at its time limit (default: 10)",
    )
    parser.add_argument(
        "--gather-sbatch",
        type=shlex.split,
        metavar="ARGS",
        help="sbatch options for gather, which needs no GPU, in place of SBATCH_ARGS: --gather-sbatch='-p cpu'",
    )


def main(args: argparse.Namespace, world: World) -> int:
    manifest = flags.manifest(args)
    options = flags.options(args)
    request = _request(args)
    if args.plan and (args.parts or options != PlanOptions(tags=[])):
        raise InputError(
            "--plan: a plan is frozen, so --parts, --tags, --force, and the other flags of plan cannot "
            "change it. Leave them out, or submit without --plan."
        )
    if not args.dry_run:
        slurm.require_sbatch()
    opened = (
        OpenedPlan.open(LocalSettings.of(manifest), args.plan)
        if args.plan
        else plan(manifest, args.parts or 1, options)
    )
    if not (args.max_array or args.dry_run):
        request = replace(request, max_array=slurm.largest_array(opened.plan.parts))
    jobs = slurm.jobs_for(opened, request)
    if not (args.json or args.plan):
        summary.show_plan(opened)
    if not args.json and args.device != "cpu" and any(job.stage == "extract" for job in jobs):
        print(f"\nExtraction decodes images on the task's cores, which --cpus-per-task sets. {CORES_FOR_DECODING}")
    queued = [] if args.dry_run else slurm.queue(opened, jobs, request.waits)
    ids = [job.id for job in queued] or [f"{job.path.stem.upper()}_JOB" for job in jobs]
    commands = [job.command(ids) for job in jobs]
    if args.json:
        described = [
            {"stage": job.stage, "parts": job.parts, "id": id if queued else None, "command": c, "script": job.script}
            for job, id, c in zip(jobs, ids, commands, strict=True)
        ]
        output.document(summary.plan_document(opened) | {"jobs": described, "output": slurm.output_folder(opened)})
    elif not jobs:
        print("Nothing to queue: every image is cached.")
    elif args.dry_run:
        for job, command in zip(jobs, commands, strict=True):
            print(f"\n# {terminal.printable(shlex.join(command))}\n{job.script}", end="")
    else:
        rows = [(job.stage, id, slurm.ranges(job.parts) or None) for job, id in zip(jobs, ids, strict=True)]
        print(f"\n{terminal.table(('stage', 'job', 'parts'), rows)}\n\nOutput: {slurm.output_folder(opened)}")
        if not request.waits:
            print(f"To cancel: {shlex.join(slurm.cancel_command(queued))}")
    return queued[-1].status if queued else 0


def _request(args: argparse.Namespace) -> slurm.Request:
    workspace = [] if args.workspace is None else [f"--workspace={args.workspace}"]
    return slurm.Request(
        manifest=absolute(args.manifest, Path.cwd()),
        flags=[*workspace, *(f"--set={assignment}" for assignment in args.set)],
        device=args.device,
        sbatch=slurm.without_quiet(args.sbatch_args),
        gather_sbatch=args.gather_sbatch and slurm.without_quiet(args.gather_sbatch),
        at_once=args.at_once,
        max_array=args.max_array or slurm.DEFAULT_MAX_ARRAY,
        max_restarts=args.max_restarts,
        no_train=args.no_train,
        only_unfinished=bool(args.plan),
    )
