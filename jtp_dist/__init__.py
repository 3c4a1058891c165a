"""Train and refresh JTP-3 and Hydra 3.5 tag extensions. The names in `__all__` are the Python interface."""

import importlib
from typing import TYPE_CHECKING, Any

from jtp_dist.errors import InputError, JtpDistError, Stopped
from jtp_dist.version import VERSION as __version__

if TYPE_CHECKING:
    from jtp_dist.api import (
        Manifest,
        Prediction,
        Release,
        Report,
        load_manifest,
        predict,
        read_release,
        run,
        unwrite_captions,
        write_captions,
    )

__all__ = [
    "InputError",
    "JtpDistError",
    "Manifest",
    "Prediction",
    "Release",
    "Report",
    "Stopped",
    "__version__",
    "load_manifest",
    "predict",
    "read_release",
    "run",
    "unwrite_captions",
    "write_captions",
]


def __getattr__(name: str) -> Any:
    """Import the interface on first use, so that a command starts without the modules that it does not need."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("jtp_dist.api"), name)
