"""JSON documents and byte sizes, as the commands print them, and a stream that outlasts its reader."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, Self, TextIO

from jtp_dist.errors import Stopped


class ReaderGone(Stopped):
    """The reader of stdout has exited. Unlike BrokenPipeError, this reaches the other ranks as it is."""


class LongList:
    """A JSON document's list that may not fit in memory. It waits in a file, so an error prints no half document."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._separator = ""

    def __enter__(self) -> Self:
        self._file = tempfile.SpooledTemporaryFile(2**20, "w+", encoding="ascii")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def extend(self, entries: Sequence[str]) -> None:
        """Each entry is JSON already."""
        if entries:
            self._file.write(self._separator + ", ".join(entries))
            self._separator = ", "

    def print_in(self, fields: dict[str, Any]) -> None:
        """Print the document of `fields` and this list."""
        sys.stdout.write(f'{json.dumps(fields, default=os.fspath)[:-1]}, "{self._key}": [')
        self._file.seek(0)
        shutil.copyfileobj(self._file, sys.stdout)
        print("]}", flush=True)


class LastingStream:
    """Stands in for stdout or stderr, and drops the output once its reader, such as `head`, has exited."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except BrokenPipeError:
            discard(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            discard(self._stream)


def discard(stream: TextIO) -> None:
    """Point the stream at the null device, so that Python's own flush at exit succeeds."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


def document(value: Any) -> None:
    print(json.dumps(value, default=os.fspath), flush=True)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
