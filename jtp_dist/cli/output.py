"""JSON documents and byte sizes, as the commands print them, and a stream that outlasts its reader."""

import json
import os
from typing import Any, TextIO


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


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
