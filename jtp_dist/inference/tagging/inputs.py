"""The images that `predict` was given, with the hashes that the workspace remembers of them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jtp_dist.inference.published import ServedHeads
from jtp_dist.library.hashes import Hashes
from jtp_dist.sources.reading import list_images


class InputImage(NamedTuple):
    path: str
    hash: str = ""  # If it is known without reading the file.


class Scored(NamedTuple):
    path: str
    hash: str
    logits: np.ndarray  # float32 [tags]


def find_images(published: ServedHeads, paths: Sequence[Path]) -> list[InputImage]:
    """List the images in order, each once. Folders are searched as sources are."""
    workspace = published.release.workspace
    names = [*published.release.state.listed, *(tag.name for tag in published.manifest.tags)]
    found = {str(image): "" for path in paths for image in list_images(path, names, workspace.hashes)}
    hashes = Hashes(workspace.hashes)
    here = os.getcwd()
    for source in published.manifest.sources:
        root = source.root(workspace.demo)
        prefix = os.path.join(root, "")
        absolute = ((path, os.path.normpath(os.path.join(here, path))) for path, known in found.items() if not known)
        if inside := {path: whole.removeprefix(prefix) for path, whole in absolute if whole.startswith(prefix)}:
            known = hashes.remembered(source.kind, root, inside.values())
            for path, row, is_known in zip(inside, known.hashes, known.found, strict=True):
                found[path] = row.tobytes().hex() if is_known else ""
    return [InputImage(path, known) for path, known in found.items()]
