"""Queue a plan as SLURM jobs: an extract array, a train array and a gather job, each waiting for the one before."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import jinja2

from jtp_dist.errors import InputError, JtpDistError, Stopped
from jtp_dist.runtime import stop
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.storage import files
from jtp_dist.workspace.plans import STAGES, Stage, has_work
from jtp_dist.workspace.records import QueueRecord

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60  # Notice of the time limit. A stage needs at most stop.GRACE_SECONDS to save.
_POLL_SECONDS = 0.5
DEFAULT_MAX_ARRAY = 1001
_WAIT = ("--wait", "-W")
_REFUSED = {
    r"--array(=.*)?|-a.*": "submit makes the arrays. Give --parts N, or --at-once N to limit the running tasks",
    r"--wrap(=.*)?": "submit writes the scripts",
    r"--test-only": "it queues no job for the next to wait for. Give --dry-run",
}
# To sbatch its variables outrank a script's lines. These would undo the arrays, the chain, the requeue or the logs.
_OVERRIDES = re.compile("SBATCH_(ARRAY_INX|JOB_NAME|NO_REQUEUE|SIGNAL|OPEN_MODE|WAIT|OUTPUT|ERROR)")
# A job that is submitted from another inherits all of its SLURM_ variables, and SLURM need not set these anew.
_INHERITED = re.compile("SLURM_(RESTART_COUNT|MEM_PER_(NODE|CPU|GPU)|STEP_NUM_TASKS)")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `submit` that shape the jobs."""

    manifest: Path
    flags: Sequence[str]  # jtp-dist's flags, for every stage.
    device: str
    sbatch: Sequence[str]
    gather_sbatch: Sequence[str] | None  # If given, these replace `sbatch` for the gather job.
    at_once: int | None
    max_array: int  # The most tasks in one array.
    max_restarts: int
    no_train: bool
    only_unfinished: bool

    def __post_init__(self) -> None:
        for word in (*self.sbatch, *(self.gather_sbatch or ())):
            for pattern, reason in _REFUSED.items():
                if re.fullmatch(pattern, word):
                    raise InputError(f"{word} cannot be passed to sbatch: {reason}.")

    @property
    def waits(self) -> bool:
        return any(word in _WAIT for word in (*self.sbatch, *(self.gather_sbatch or ())))


@dataclass(frozen=True)
class Job:
    stage: str
    parts: list[int]  # Empty for gather. A stage has several jobs if its parts do not fit one array.
    path: Path
    script: str
    options: list[str]
    after: list[int]  # The jobs that it waits for, by their places in the list.

    def command(self, ids: Sequence[str]) -> list[str]:
        """`ids` are those of the jobs before it."""
        # sbatch obeys the last --dependency, so a user's own delays only the first stage, and with it the others.
        dependency = [f"--dependency=afterany:{':'.join(ids[at] for at in self.after)}"] if self.after else []
        return ["sbatch", "--parsable", *self.options, *dependency, str(self.path)]


@dataclass(frozen=True)
class Queued:
    id: str
    cluster: str | None
    status: int  # The job's exit status if sbatch waited, negative if the wait was interrupted, and otherwise 0.


def without_quiet(options: Sequence[str]) -> list[str]:
    """Remove sbatch's --quiet, in all its spellings. It hides the job's ID, which the next job must wait for."""
    words = (
        re.sub(r"^(-[HOWsv]*)Q+", r"\1", word) for word in options if not re.fullmatch(r"--qu(i|ie|iet)?|-Q+", word)
    )
    return list(words)


def require_sbatch() -> None:
    """Fail unless sbatch is on the PATH. Call this before planning, which may hash a library for hours."""
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on the PATH. Submit from a SLURM node, or give --dry-run.")


def largest_array(parts: int) -> int:
    """The site's limit on an array's tasks, or SLURM's default if the site cannot be asked."""
    if parts == 1 or not shutil.which("scontrol"):
        return DEFAULT_MAX_ARRAY
    config = _run(["scontrol", "show", "config"]).stdout
    limits = [int(limit) for limit in re.findall(r"\b(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)]
    if 0 in limits:
        raise InputError("this cluster has turned job arrays off. Use launch/multinode.sbatch in place of submit.")
    return min(limits, default=DEFAULT_MAX_ARRAY)


def jobs_for(opened: OpenedPlan, request: Request) -> list[Job]:
    """Return the plan's jobs, in the order in which they run."""
    stages: list[Stage] = ["extract"] if request.no_train else list(STAGES)
    wanted: list[tuple[str, list[int]]] = [
        (stage, list(parts))
        for stage in stages
        for _, parts in groupby(_parts(opened, stage, request.only_unfinished), lambda part: part // request.max_array)
    ]
    wanted += [] if request.no_train else [("gather", [])]
    # Arrays run one by one if the limit on running tasks must hold over all, or if only the last can be waited for.
    in_turn = request.at_once or (request.waits and request.no_train)
    jobs: list[Job] = []
    for stage, parts in wanted:
        earlier = [(at, job.stage) for at, job in enumerate(jobs) if in_turn or job.stage != stage]
        after = [at for at, name in (earlier[-1:] if in_turn else earlier) if name == earlier[-1][1]]
        jobs.append(_job(opened, request, stage, parts, after, last=len(jobs) == len(wanted) - 1))
    return jobs


def queue(opened: OpenedPlan, jobs: Sequence[Job], waits: bool) -> list[Queued]:
    """Queue all of the jobs or none, since nothing would publish the arrays' work without the gather job."""
    if overrides := sorted(filter(_OVERRIDES.fullmatch, os.environ)):
        log.warning("submit sets these options itself, and ignores %s. Give sbatch's after --", ", ".join(overrides))
    queued: list[Queued] = []
    record = opened.workspace.queue_record(opened.folder.id)
    earlier = QueueRecord.read_if_intact(record)
    if jobs:  # Beforehand, since the last sbatch may wait for its job.
        QueueRecord(sequence=opened.planning.sequence).write(record)
    try:
        for job in jobs:
            stop.check()
            files.write_bytes(job.path, os.fsencode(job.script))
            queued.append(_sbatch(job, [earlier.id for earlier in queued], waits and job is jobs[-1]))
    except (JtpDistError, OSError):
        if queued:
            _cancel(queued)
        if earlier:
            earlier.write(record)
        else:
            files.remove(record)
        raise
    if queued and queued[-1].status < 0:
        raise Stopped(f"stopped waiting, and the jobs go on. To cancel them: {shlex.join(cancel_command(queued))}")
    return queued


def cancel_command(queued: Sequence[Queued]) -> list[str]:
    """Return the scancel command. The last job comes first, since a job starts once its predecessor is cancelled."""
    cluster = [f"--clusters={queued[0].cluster}"] if queued[0].cluster else []
    return ["scancel", *cluster, *(job.id for job in reversed(queued))]


def ranges(parts: Sequence[int]) -> str:
    """Format part numbers as --array takes them, such as 0-2,5."""
    runs = ([part for _, part in run] for _, run in groupby(enumerate(parts), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def output_folder(opened: OpenedPlan) -> Path:
    """Return the folder for scripts and their output. It lies in the plan's folder, and is pruned with the plan."""
    return opened.folder.path / "slurm"


def _parts(opened: OpenedPlan, stage: Stage, only_unfinished: bool) -> list[int]:
    parts = [part for part in range(opened.plan.parts) if has_work(opened.plan, stage, part)]
    return [part for part in parts if not only_unfinished or opened.folder.state(opened.plan, stage, part) != "done"]


def _job(opened: OpenedPlan, request: Request, stage: str, parts: list[int], after: list[int], last: bool) -> Job:
    folder = output_folder(opened)
    first = parts[0] - parts[0] % request.max_array if parts else 0  # SLURM also limits a task's number.
    name = f"{stage}-{first}" if first else stage
    options = request.sbatch
    device = request.device
    if stage == "gather" and request.gather_sbatch is not None:
        options = request.gather_sbatch
        device = "cpu" if device == "cpu" else "auto"  # Its node may have no GPU.
    command = [sys.executable, "-m", "jtp_dist", stage, str(request.manifest), f"--plan={opened.folder.id}"]
    script = _template().render(
        stage=stage,
        plan=opened.folder.id,
        array=parts and ranges([part - first for part in parts]) + (f"%{request.at_once}" if request.at_once else ""),
        first_part=first,
        warning_seconds=_WARNING_SECONDS,
        max_restarts=request.max_restarts,
        folder=os.getcwd(),
        command=[*command, f"--device={device}", *request.flags],
    )
    output = f"--output={_output_pattern(folder / name, array=bool(parts))}"
    wait = ["--wait"] if last and request.waits else []  # An earlier job's failure must not hold up the gather.
    options = [output, *(word for word in options if word not in _WAIT), *wait]
    return Job(stage, parts, folder / f"{name}.sbatch", script, options, after)


def _output_pattern(path: Path, array: bool) -> str:
    """Escape a path for --output. A backslash turns off SLURM's % fields, so then an array's tasks share one file."""
    if "\\" in str(path):
        return str(path).replace("\\", "\\\\") + ".out"
    return str(path).replace("%", "%%") + ("-%a.out" if array else ".out")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jtp_dist.launchers"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = shlex.quote
    return environment.get_template("stage.sbatch")


def _sbatch(job: Job, ids: Sequence[str], waits: bool) -> Queued:
    done = _run(job.command(ids), interruptible=waits)
    found = re.search(r"^(\d+)(?:;(\S+))?$", done.stdout, re.MULTILINE)
    stderr = "; ".join(done.stderr.strip().splitlines())
    if not found and not done.returncode:
        raise InputError(
            f"sbatch succeeded but printed no job ID, so the {job.stage} job may be queued without those after it. "
            "Look in squeue and cancel it, and check the options for sbatch."
        )
    if not found or (done.returncode and not waits):
        raise InputError(
            f"the {job.stage} job was not queued: {stderr or 'sbatch printed no job ID'}. "
            "Check the options for sbatch, and that SLURM answers."
        )
    if stderr:
        log.warning("%s", stderr)
    return Queued(found[1], found[2], done.returncode)


def _cancel(queued: Sequence[Queued]) -> None:
    command = cancel_command(queued)
    ids = ", ".join(job.id for job in queued)
    if _run(command).returncode:
        log.warning("could not cancel the jobs that were queued already. Run: %s", shlex.join(command))
    else:
        log.warning("cancelled the jobs that were queued already: %s", ids)


def _run(command: list[str], interruptible: bool = False) -> subprocess.CompletedProcess[str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not (_OVERRIDES.fullmatch(name) or _INHERITED.fullmatch(name))
    }
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,  # Ctrl-C must not end sbatch between queuing a job and printing its ID.
    ) as process:
        while True:
            try:
                stdout, stderr = process.communicate(timeout=_POLL_SECONDS)
                return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
            except subprocess.TimeoutExpired as timeout:
                if interruptible and timeout.stdout and stop.requested():
                    process.terminate()
