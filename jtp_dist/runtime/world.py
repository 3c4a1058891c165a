"""The ranks of one job. torch.distributed carries control only, and one process needs none of it.

A thread in every rank ticks in step with the others, whatever the rank is working on. The ticks bring progress and
messages to rank 0, spread a request to stop, and tell a slow rank from a dead one.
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

from jtp_dist.errors import JtpDistError, Stopped, explained
from jtp_dist.runtime import logs, progress, stop

if TYPE_CHECKING:
    from jtp_dist.runtime.rendezvous import Rendezvous

log = logging.getLogger(__name__)
T = TypeVar("T")

TICK_SECONDS = 0.3
# A slow rank still ticks. Only a rank that is frozen, or whose node has vanished, is silent for so long.
SILENCE_SECONDS = 6 * 3600
_OTHER_RANK = "an error on another rank"
_FINAL = (1, 2)  # Exit statuses that starting the ranks again cannot mend.


@dataclass(frozen=True)
class LocalRank:
    """A process's place on its node, and the device that was asked for."""

    device: str = "auto"
    local_rank: int = 0
    local_ranks: int = 1


@dataclass(frozen=True)
class _Post:
    value: Any = None
    error: JtpDistError | None = None
    caused: bool = False  # Whether the error is this rank's own, and not its answer to a request to stop.
    leaving: bool = False


@dataclass(frozen=True)
class _Tick:
    counts: progress.Counts
    messages: list[str]
    stop: str | None
    post: _Post | None


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    restartable: bool = False
    _parent: int = field(default_factory=os.getppid)
    _rendezvous: "Rendezvous | None" = None
    _unmet: JtpDistError | None = None
    _final_status: int | None = None
    _posts: "queue.Queue[_Post]" = field(default_factory=queue.Queue)
    _answers: "queue.Queue[list[_Post] | None]" = field(default_factory=queue.Queue)
    _messages: list[str] = field(default_factory=list)
    _said: set[str] = field(default_factory=set)
    _ticking: bool = False
    _broken: bool = False

    @classmethod
    def from_environment(cls) -> "World":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        rank, size, local_rank, local_ranks = (int(os.environ.get(name, usual)) for name, usual in names.items())
        return cls(rank, size, local_rank, local_ranks, os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0")

    def local(self, device: str) -> LocalRank:
        return LocalRank(device, self.local_rank, self.local_ranks)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Show progress and messages. No rank leaves this block before all have come to its end."""
        stop.silent = self.rank > 0
        if self.size > 1 or self.restartable:
            self._connect()
        if self._unmet:
            yield
            return
        thread = threading.Thread(target=self._tick_until_the_end, daemon=True)
        self._ticking = True
        progress.reset()
        with logs.shown(self._say if self.rank == 0 else self._messages.append):
            thread.start()
            try:
                yield
            finally:
                self._posts.put(_Post(leaving=True))
                thread.join()
                self._ticking = False
        if self.size > 1 and not self._broken:
            import torch.distributed as dist

            dist.destroy_process_group()

    def once(self, command: Callable[[], int]) -> int:
        """The command's exit status. torchrun restarts after any but 0, which must not publish or complain twice."""
        if self._unmet:
            if self.local_rank == 0:  # The nodes are not in touch, so each speaks for itself.
                logs.say(f"error: {self._unmet}")
            return self._unmet.exit_status
        if self._final_status:
            return self._final_status
        status = command()
        if self._rendezvous and self.rank == 0 and status in _FINAL:
            with suppress(RuntimeError):  # The store went with its torchrun, and nobody will restart.
                self._rendezvous.settle(status)
        return status

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and give all ranks all results, or else the same error."""
        if self._unmet:
            raise self._unmet
        if not self._ticking:
            return [work()]
        try:
            post = _Post(work())
        except Exception as error:
            known = explained(error)
            post = _Post(error=known, caused=not (isinstance(known, Stopped) and stop.requested()))
            log.debug("%s", known, exc_info=known is not error)
            if self.rank and post.caused:
                known.args = (f"{known} (rank {self.rank} on {socket.gethostname()})",)
        self._posts.put(post)
        posts = None if self._broken else self._answers.get()
        if posts is None:
            raise Stopped("a rank was lost. Finished work is saved, and the same command goes on from there.")
        for post in sorted(posts, key=lambda post: not post.caused):
            if post.error:
                raise post.error
        return [post.value for post in posts]

    def own(self, work: Callable[[], T]) -> T:
        """As `each`, but a rank keeps its result to itself."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give all ranks its result."""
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
            self._unmet = error
        except (RuntimeError, ValueError) as error:
            self._unmet = Stopped(
                f"rank {self.rank} on {socket.gethostname()} cannot reach the others: {str(error).splitlines()[0]}. "
                "Check that torchrun runs on each node, and name their network's interface in GLOO_SOCKET_IFNAME."
            )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logs.say(message)

    def _tick_until_the_end(self) -> None:
        display, post = progress.Display(), None
        try:
            while True:
                try:
                    post = post or self._posts.get(timeout=TICK_SECONDS)
                except queue.Empty:
                    if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent:
                        stop.leave_soon("the end of torchrun")
                messages = [self._messages.pop(0) for _ in range(len(self._messages))]
                reason, posts = self._tick(_Tick(progress.counts(), messages, stop.requested(), post), display)
                if posts and any(other.leaving for other in posts):
                    return
                if posts:
                    post = None
                    self._answers.put(posts)
                elif reason:
                    stop.request(reason)
        except RuntimeError as error:
            log.debug("lost a rank: %s", error)
            stop.leave_soon("the loss of a rank")
        except Exception:
            stop.leave_soon("a fault in the control thread")
            raise
        finally:
            self._broken = not (post and post.leaving)
            self._answers.put(None)

    def _tick(self, own: _Tick, display: progress.Display) -> tuple[str | None, list[_Post] | None]:
        """Any reason to stop, and all ranks' posts once each has one."""
        ticks, answer = [own] * self.size, list[Any]([None])
        if self.size > 1:
            import torch.distributed as dist

            dist.gather_object(own, ticks if self.rank == 0 else None)
        if self.rank == 0:
            for message in (message for tick in ticks for message in tick.messages):
                self._say(message)
            posts = [tick.post for tick in ticks if tick.post]
            display.show((tick.counts for tick in ticks), last=len(posts) == self.size)
            reasons = [tick.stop for tick in ticks if tick.stop] + [_OTHER_RANK for post in posts if post.error]
            answer[0] = next(iter(reasons), None), posts if len(posts) == self.size else None
        if self.size > 1:
            dist.broadcast_object_list(answer, src=0)
        reason, all_posts = answer[0]
        return reason, all_posts
