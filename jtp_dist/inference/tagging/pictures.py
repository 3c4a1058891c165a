"""The pictures that `predict` was given, with the hashes that the workspace remembers of them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jtp_dist.inference.published import ServedHeads
from jtp_dist.library.hashes import Hashes
from jtp_dist.sources.reading import list_images


class Picture(NamedTuple):
    path: str
    image: str = ""  # Its hash, if that is known without reading the file.


class Scored(NamedTuple):
    path: str
    image: str
    logits: np.ndarray  # float32 [tags]


def find_pictures(published: ServedHeads, paths: Sequence[Path]) -> list[Picture]:
    """List the pictures in order, each once. Folders are searched as sources are."""
    workspace = published.release.workspace
    found = {str(picture): "" for path in paths for picture in list_images(path, published.tags, workspace.hashes)}
    hashes = Hashes(workspace.hashes)
    here = os.getcwd()
    for source in published.manifest.sources:
        root = source.root(workspace.demo)
        prefix = os.path.join(root, "")
        absolute = ((path, os.path.normpath(os.path.join(here, path))) for path, image in found.items() if not image)
        if inside := {path: whole.removeprefix(prefix) for path, whole in absolute if whole.startswith(prefix)}:
            known = hashes.remembered(source.kind, root, inside.values())
            for path, image, is_known in zip(inside, known.hashes, known.found, strict=True):
                found[path] = image.tobytes().hex() if is_known else ""
    return [Picture(path, image) for path, image in found.items()]
