"""Each cached image's pooled vector under the even query, kept on disk so that a start reads no features."""

import itertools
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from jtp_dist.library.image_table import ImageTable, raw_hashes
from jtp_dist.runtime import stop
from jtp_dist.storage import arrays, files

FORMAT = 1
# The ranking works on this many principal components. Its time grows with their square, and its quality hardly at all.
COMPONENTS = 512
_BASIS_SAMPLE = 4096


def write_vectors(folder: Path, images: Sequence[str], pooled: Tensor) -> None:
    """Store `pooled` [images, pooled] as one new file."""
    stored = {"images": raw_hashes(images), "pooled": pooled.float().cpu().numpy()}
    arrays.write(folder / f"{uuid.uuid4().hex[:16]}.safetensors", FORMAT, stored)


@dataclass(frozen=True)
class Vectors:
    """The stored vectors, in their principal components. An image may have several rows."""

    names: frozenset[str]  # Of the files that were read.
    images: np.ndarray  # uint8 [rows, 16]
    x: Tensor  # [rows, components]
    basis: Tensor | None  # [pooled, components]. None until there are enough vectors for it to stay.

    @classmethod
    def empty(cls) -> "Vectors":
        return cls(frozenset(), raw_hashes([]), torch.zeros(0, 0), None)

    def updated(self, folder: Path) -> "Vectors":
        """These vectors with all that have been stored in `folder` since."""
        names = frozenset(name for name in files.names_in(folder) if name.endswith(".safetensors"))
        if names <= self.names:
            return self
        kept = Vectors.empty() if self.basis is None else self
        read = set(kept.names)

        def new_files() -> Iterator[tuple[np.ndarray, Tensor]]:
            for name in sorted(names - kept.names):
                if intact := _read(folder / name):
                    read.add(name)
                    yield intact

        parts = new_files()
        basis = kept.basis
        sample = []
        if basis is None:
            for part in parts:
                sample.append(part)
                if sum(len(images) for images, _ in sample) >= _BASIS_SAMPLE:
                    break
            if not sample:
                return kept
            basis = _principal_components(torch.cat([pooled for _, pooled in sample])[:_BASIS_SAMPLE])
        reduced = [(kept.images, kept.x.reshape(-1, basis.shape[1]))]
        reduced += [(images, pooled @ basis) for images, pooled in itertools.chain(sample, parts)]
        images = np.concatenate([images for images, _ in reduced])
        x = torch.cat([x for _, x in reduced])
        return Vectors(frozenset(read), images, x, basis if len(x) >= _BASIS_SAMPLE else None)

    def rows_of(self, library: ImageTable) -> np.ndarray:
        """The row of each of the library's images, or -1."""
        numbers = library.search.numbers(self.images)
        rows = np.full(len(library), -1)
        rows[numbers[numbers >= 0]] = np.flatnonzero(numbers >= 0)
        return rows


def _read(path: Path) -> tuple[np.ndarray, Tensor] | None:
    stop.check()
    if (stored := arrays.read_if_intact(path, FORMAT)) is None:
        path.unlink(missing_ok=True)  # Its vectors are made again.
        return None
    return stored["images"], torch.tensor(stored["pooled"])


def _principal_components(pooled: Tensor) -> Tensor:
    centred = pooled - pooled.mean(0)
    return torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -COMPONENTS:].contiguous()
