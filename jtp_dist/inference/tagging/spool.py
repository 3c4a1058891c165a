"""Chunks of pictures and of their logits, passed between rank 0 and the others through files in the workspace.

Ranks take the chunks in turn. None runs far ahead of rank 0's reading, so the files stay few in a library of any size.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jtp_dist.errors import Stopped
from jtp_dist.inference.tagging.pictures import Picture, Scored
from jtp_dist.runtime import stop
from jtp_dist.storage import files, tensorfile
from jtp_dist.workspace.report import BadImage

Score = Callable[[Sequence[Picture]], Iterator[Scored | BadImage]]

_CHUNKS_AHEAD = 3
_POLL_SECONDS = 0.02
_VISIBILITY_SECONDS = 90  # A network disk may hide another node's new folder for a minute.


@dataclass(frozen=True)
class Spool:
    folder: Path
    ranks: int

    def lead(self, chunks: Sequence[Sequence[Picture]], score: Score) -> Iterator[Scored | BadImage]:
        """On rank 0: hand out the chunks, score its own, and yield all results in order."""
        self.folder.mkdir()
        window = _CHUNKS_AHEAD * self.ranks
        for number in range(min(window, len(chunks))):
            self._offer(number, chunks)
        for number, chunk in enumerate(chunks):
            yield from _loads(self._take(f"{number}.scored")) if number % self.ranks else score(chunk)
            self._offer(number + window, chunks)

    def follow(self, rank: int, chunks: int, score: Score) -> None:
        for number in range(rank, chunks, self.ranks):
            pictures = [Picture(*fields) for fields in json.loads(self._take(f"{number}.pictures"))]
            self._put(f"{number}.scored", _dumps(score(pictures)))

    def _offer(self, number: int, chunks: Sequence[Sequence[Picture]]) -> None:
        if number < len(chunks) and number % self.ranks:
            self._put(f"{number}.pictures", json.dumps(chunks[number]).encode())

    def _put(self, name: str, content: bytes) -> None:
        # No flush to the disk, since nothing here outlives the command.
        (self.folder / f".{name}").write_bytes(content)
        os.replace(self.folder / f".{name}", self.folder / name)

    def _take(self, name: str) -> bytes:
        """Wait for a file. A rank that fails or dies makes every other one stop, so this cannot wait for ever."""
        began = time.monotonic()
        while name not in files.names_in(self.folder):  # Listing the folder makes NFS ask its server.
            stop.check()
            if time.monotonic() - began > _VISIBILITY_SECONDS and not self.folder.exists():
                raise Stopped(f"a rank cannot see {self.folder}. Put the workspace on a disk that every node mounts.")
            time.sleep(_POLL_SECONDS)
        content = files.read_bytes(self.folder / name)
        (self.folder / name).unlink()
        return content


def _dumps(results: Iterable[Scored | BadImage]) -> bytes:
    notes = []
    logits = []
    for result in results:
        if isinstance(result, Scored):
            logits.append(result.logits)
        notes.append(
            (result.path, result.image, None) if isinstance(result, Scored) else (result.path, "", result.reason)
        )
    return tensorfile.dumps({"logits": np.array(logits, np.float32)}, {"pictures": json.dumps(notes)})


def _loads(content: bytes) -> Iterator[Scored | BadImage]:
    arrays, metadata = tensorfile.views(content)
    logits = iter(arrays["logits"])
    for path, image, reason in json.loads(metadata["pictures"]):
        yield Scored(path, image, next(logits)) if reason is None else BadImage(path=path, reason=reason)
