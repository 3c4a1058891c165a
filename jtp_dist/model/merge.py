"""A base with further heads in it, for the apps that load one model file and no extension."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jtp_dist.model.base import Base, unwrapped
from jtp_dist.model.built_in import VALIDATION, TagFacts
from jtp_dist.runtime import stop
from jtp_dist.storage import tensorfile

_OUTDATED = ("modelspec.hash_sha256",)


def merged_arrays(base: Base, heads: Mapping[str, np.ndarray], tags: Mapping[str, TagFacts]) -> dict[str, np.ndarray]:
    """Exactly the base's tensors by their unwrapped names, with a row added or replaced for each head [rows, pooled].

    `tags` are all tags of the new file: the base's in their order, and then the added ones.
    """
    arrays = {unwrapped(name): array for name, array in _stored(base)[0].items()}
    numbers = {tag: number for number, tag in enumerate(tags)}

    def merge(name: str, rows: np.ndarray, axis: int) -> None:
        """Put in `rows`, which has one entry for each head along `axis`."""
        old = np.moveaxis(arrays[name], axis, 0)
        new = np.zeros((len(tags), *old.shape[1:]), old.dtype)
        new[: len(old)] = old
        rows = tensorfile.to_bf16(rows) if old.dtype == np.uint16 else rows
        new[[numbers[tag] for tag in heads]] = np.moveaxis(rows, axis, 0)
        arrays[name] = np.moveaxis(new, 0, axis)

    stacked = np.stack(list(heads.values()))
    outputs = base.architecture.built_in_outputs
    merge("attn_pool.q", stacked[:, 0].reshape(len(heads), base.sizes.attention_heads, -1).swapaxes(0, 1), 1)
    merge(outputs.name, outputs.to_stored(stacked[:, 1:]), 0)
    if VALIDATION in arrays:
        merge(VALIDATION, np.stack([np.asarray(tags[tag].table)[:, 1:] for tag in heads]), 0)
    return arrays


def write_merged(
    base: Base, heads: Mapping[str, np.ndarray], tags: Mapping[str, TagFacts], extra: Mapping[str, str], path: Path
) -> None:
    """The title stays, since the clients match extensions by it, and every extension of the base works on this file."""
    stored, metadata = _stored(base)
    merged = merged_arrays(base, heads, tags)
    arrays = {name: merged[unwrapped(name)] for name in stored}
    lines = list(tags)
    if VALIDATION in merged:
        lines = [" ".join([tag, facts.category, *facts.implies]) for tag, facts in tags.items()]
    kept = {key: value for key, value in metadata.items() if key not in _OUTDATED}
    with path.open("wb") as file:  # One tensor at a time, since a base takes a gigabyte.
        for piece in tensorfile.pieces(arrays, {**kept, **extra, "classifier.labels": "\n".join(lines)}):
            stop.check()
            file.write(piece)
    base.check_unchanged()


def _stored(base: Base) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    return tensorfile.views(np.memmap(base.path, mode="r").data)
