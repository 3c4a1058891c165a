"""The ranks of one job. torch.distributed carries only control messages, and a single process does not use it.

A control thread in every rank exchanges a heartbeat, or tick, with rank 0 while the rank works. Ticks carry progress,
log messages and results, spread a request to stop, and tell a slow rank from a dead one.
"""

import logging
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from jtp_dist.errors import RESUMABLE, InputError, JtpDistError, Stopped, explained
from jtp_dist.runtime import logs, progress, stop

if TYPE_CHECKING:
    from jtp_dist.runtime.rendezvous import Rendezvous

log = logging.getLogger(__name__)
T = TypeVar("T")

TICK_SECONDS = 0.3
# A slow rank still ticks. Only a rank that is frozen, or whose node has vanished, is silent for so long.
SILENCE_SECONDS = 6 * 3600
_OTHER_RANK = "an error on another rank"
_FINAL_STATUSES = (1, 2)  # Exit statuses that a restart of the ranks would only repeat.


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def refuse_srun_tasks() -> None:
    """Raise if srun started several copies of this process, which would each try to do the whole job."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    is_interactive = "SLURM_PTY_PORT" in os.environ  # Under `srun --pty`, only one task has the shell.
    if tasks != "1" and not is_interactive and not _under_torchrun():
        raise InputError(
            f"srun started {tasks} tasks, and jtp-dist shares work only among torchrun's ranks. Use "
            f"`srun -n 1 torchrun --standalone --nproc-per-node {tasks} -m jtp_dist ...`, launch/multinode.sbatch, or "
            "`jtp-dist submit`. If each task has its own workspace, unset SLURM_STEP_NUM_TASKS."
        )


@dataclass(frozen=True)
class LocalRank:
    """A process's rank among those on its node, and the device that --device names."""

    device: str = "auto"
    local_rank: int = 0
    local_ranks: int = 1


@dataclass(frozen=True)
class _Outcome:
    """A rank's result or error from one call of `World.each`, or its notice that it is leaving the world."""

    value: Any = None
    error: JtpDistError | None = None
    is_cause: bool = False  # False if the error only answers a request to stop.
    leaving: bool = False


@dataclass(frozen=True)
class _Tick:
    """What one rank sends to rank 0 in each heartbeat."""

    counts: progress.Counts
    messages: list[str]
    stop: str | None
    outcome: _Outcome | None


@dataclass
class World:
    """This process's place among the ranks, and the collective calls that keep the ranks in step."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    restartable: bool = False
    _parent: int = field(default_factory=os.getppid)
    _rendezvous: "Rendezvous | None" = None
    _connection_error: JtpDistError | None = None
    _final_status: int | None = None
    _outcomes: "queue.Queue[_Outcome]" = field(default_factory=queue.Queue)
    _gathered: "queue.Queue[list[_Outcome] | None]" = field(default_factory=queue.Queue)
    _messages: list[str] = field(default_factory=list)
    _printed: set[str] = field(default_factory=set)
    _ticking: bool = False
    _broken: bool = False

    @classmethod
    def from_environment(cls) -> "World":
        if not _under_torchrun():
            return cls()
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        rank, size, local_rank, local_ranks = (int(os.environ.get(name, default)) for name, default in names.items())
        return cls(rank, size, local_rank, local_ranks, os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0")

    def local(self, device: str) -> LocalRank:
        return LocalRank(device, self.local_rank, self.local_ranks)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Connect the ranks, and show their progress and messages. All ranks leave the block together."""
        stop.silent = self.rank > 0
        if self.size > 1 or self.restartable:
            self._connect()
        if self._connection_error:
            yield
            return
        thread = threading.Thread(target=self._tick_until_the_end, daemon=True)
        self._ticking = True
        progress.reset()
        with logs.shown(self._print_once if self.rank == 0 else self._messages.append):
            thread.start()
            try:
                yield
            finally:
                self._outcomes.put(_Outcome(leaving=True))
                thread.join()
                self._ticking = False
        if self.size > 1 and not self._broken:
            import torch.distributed as dist

            dist.destroy_process_group()

    def once(self, command: Callable[[], int]) -> int:
        """Run `command` and return its exit status, unless an earlier attempt has already reached a final status.

        torchrun restarts the ranks after any status but 0, and a restart must not publish or report an error twice.
        """
        if self._connection_error:
            if self.local_rank == 0:  # The nodes cannot reach each other, so each prints the error.
                logs.say(f"error: {self._connection_error}")
            return self._connection_error.exit_status
        if self._final_status:
            return self._final_status
        status = command()
        if self._rendezvous and self.rank == 0 and status in _FINAL_STATUSES:
            with suppress(RuntimeError):  # The store has ended with its torchrun, so no restart will follow.
                self._rendezvous.set_final_status(status)
        return status

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all ranks' results. If any rank fails, every rank raises that error."""
        if not self._ticking:
            return [work()]
        try:
            outcome = _Outcome(work())
        except Exception as error:
            failure = explained(error)
            outcome = _Outcome(error=failure, is_cause=not (isinstance(failure, Stopped) and stop.requested()))
            log.debug("%s", failure, exc_info=failure is not error)
            if self.rank and outcome.is_cause:
                failure.args = (f"{failure} (rank {self.rank} on {socket.gethostname()})",)
        self._outcomes.put(outcome)
        outcomes = None if self._broken else self._gathered.get()
        if outcomes is None:
            raise Stopped(f"a rank was lost. {RESUMABLE}")
        for outcome in sorted(outcomes, key=lambda outcome: not outcome.is_cause):
            if outcome.error:
                raise outcome.error
        return [outcome.value for outcome in outcomes]

    def own(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return only this rank's result. Errors are shared as in `each`."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its result on every rank."""
        results: list[Any] = self.each(lambda: work() if self.rank == 0 else None)
        result: T = results[0]
        return result

    def _connect(self) -> None:
        from jtp_dist.runtime.rendezvous import Rendezvous

        try:
            self._rendezvous = Rendezvous(self.rank, self.size)
            self._final_status = self._rendezvous.final_status
            if self.size > 1:
                self._rendezvous.form_group(SILENCE_SECONDS)
        except Stopped as error:
            self._connection_error = error
        except (RuntimeError, ValueError) as error:
            self._connection_error = Stopped(
                f"rank {self.rank} on {socket.gethostname()} cannot reach the others: {str(error).splitlines()[0]}. "
                "Check that torchrun runs on each node, and name their network's interface in GLOO_SOCKET_IFNAME."
            )

    def _print_once(self, message: str) -> None:
        if message not in self._printed:
            self._printed.add(message)
            logs.say(message)

    def _tick_until_the_end(self) -> None:
        display = progress.Display()
        outcome = None
        try:
            while True:
                try:
                    outcome = outcome or self._outcomes.get(timeout=TICK_SECONDS)
                except queue.Empty:
                    if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent:
                        stop.exit_soon("the end of torchrun")
                messages = [self._messages.pop(0) for _ in range(len(self._messages))]
                reason, outcomes = self._tick(_Tick(progress.counts(), messages, stop.requested(), outcome), display)
                if outcomes and any(other.leaving for other in outcomes):
                    return
                if outcomes:
                    outcome = None
                    self._gathered.put(outcomes)
                elif reason:
                    stop.request(reason)
        except RuntimeError as error:
            log.debug("lost a rank: %s", error)
            stop.exit_soon("the loss of a rank")
        except Exception:
            stop.exit_soon("a fault in the control thread")
            raise
        finally:
            self._broken = not (outcome and outcome.leaving)
            self._gathered.put(None)

    def _tick(self, own: _Tick, display: progress.Display) -> tuple[str | None, list[_Outcome] | None]:
        """Exchange one heartbeat. Return any reason to stop, and all ranks' outcomes once every rank has one."""
        ticks = [own] * self.size
        answer = list[Any]([None])
        if self.size > 1:
            import torch.distributed as dist

            dist.gather_object(own, ticks if self.rank == 0 else None)
        if self.rank == 0:
            for message in (message for tick in ticks for message in tick.messages):
                self._print_once(message)
            outcomes = [tick.outcome for tick in ticks if tick.outcome]
            display.show((tick.counts for tick in ticks), last=len(outcomes) == self.size)
            reasons = [tick.stop for tick in ticks if tick.stop]
            reasons += [_OTHER_RANK for outcome in outcomes if outcome.error]
            answer[0] = next(iter(reasons), None), outcomes if len(outcomes) == self.size else None
        if self.size > 1:
            dist.broadcast_object_list(answer, src=0)
        reason, all_outcomes = answer[0]
        return reason, all_outcomes
