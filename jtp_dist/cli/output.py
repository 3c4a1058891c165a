"""JSON documents and byte sizes, as the commands print them."""

import json
import os
from typing import Any


def document(value: Any) -> None:
    print(json.dumps(value, default=os.fspath), flush=True)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
