"""Extension files: one tag's head, as the tagging clients load it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from jtp_dist.manifest.settings import Category
from jtp_dist.model.architecture import Architecture
from jtp_dist.model.base import Base, unwrapped
from jtp_dist.storage import files, tensorfile

THRESHOLDS = 99
_IMPLEMENTATION = "redrocket.extension.label.v{}"
_QUERY_NAMES = {1: "q", 2: "attn_pool.q"}  # By the version of the format.


@dataclass(frozen=True, kw_only=True)
class Extension:
    tag: str
    category: str
    implies: Sequence[str]
    head: np.ndarray  # [rows, pooled]
    validation: np.ndarray  # [99, 4]: tp, fp, tn, fn

    def dumps(
        self,
        version: int,
        architecture: Architecture,
        title: str,
        attention_heads: int,
        extra: Mapping[str, str] | None = None,
    ) -> bytes:
        """The file for a base with this title. `extra` is further metadata, from `provenance`."""
        validation = self.validation.astype(np.int32 if version == 1 else np.float32)
        metadata = {
            **(extra or {}),
            "modelspec.sai_model_spec": "1.0.0",
            "modelspec.architecture": architecture.name,
            "modelspec.implementation": _IMPLEMENTATION.format(version),
            "classifier.label": self.tag,
            "classifier.label.category": self.category,
        }
        if self.implies:
            metadata["classifier.label.implies"] = " ".join(sorted(self.implies))
        if version == 2:
            metadata["classifier.model"] = title
        outputs = architecture.extension_outputs[version]
        weights = {
            _QUERY_NAMES[version]: self.head[0].reshape(attention_heads, 1, -1),
            outputs.name: outputs.to_stored(self.head[None, 1:]),
        }
        return tensorfile.dumps(weights | {"validation": validation}, metadata, bf16=weights)

    @classmethod
    def load(cls, path: Path, version: int, base: Base) -> "Extension":
        """Load by the clients' rules. Raises ValueError, with the reason, where a client would fail."""
        arrays, metadata = tensorfile.loads(files.read_bytes(path))
        wanted = {
            "modelspec.implementation": _IMPLEMENTATION.format(version),
            "modelspec.architecture": base.architecture.name,
        }
        for key, value in (wanted | ({"classifier.model": base.title} if version == 2 else {})).items():
            if metadata.get(key) != value:
                raise ValueError(f"its {key} is {metadata.get(key)!r}, and the client wants {value!r}")
        names = {_QUERY_NAMES[version], base.architecture.extension_outputs[version].name, "validation"}
        if set(arrays) != names:
            raise ValueError(f"it holds {sorted(arrays)}, and the client wants {sorted(names)}")
        if arrays["validation"].shape != (THRESHOLDS, 4):
            raise ValueError(f"its validation has the shape {arrays['validation'].shape}")
        tag, category = metadata.get("classifier.label", ""), metadata.get("classifier.label.category", "")
        if tag.split() != [tag] or "\\" in tag or category not in get_args(Category):
            raise ValueError(f"its label {tag!r} or category {category!r} is not allowed")
        implies = metadata.get("classifier.label.implies", "").split()
        head = head_from(arrays, base)
        return cls(tag=tag, category=category, implies=implies, head=head, validation=arrays["validation"])


def provenance(about: Mapping[str, str | None], max_seqlen: int, base_sha256: str | None = None) -> dict[str, str]:
    """The metadata that says whose a head is, and what it was trained on. `about` is the manifest's, as a mapping."""
    known = {f"modelspec.{key}": value for key, value in about.items()}
    known |= {"classifier.max_seqlen": str(max_seqlen), "classifier.base.sha256": base_sha256}
    return {key: value for key, value in known.items() if value}


def head_from(arrays: Mapping[str, np.ndarray], base: Base) -> np.ndarray:
    """The head among tensors that are named as in an extension of either version, or as in a pool's state."""
    named = {unwrapped(name).removeprefix("attn_pool."): array for name, array in arrays.items()}
    sizes = base.sizes

    def find(shapes: dict[str, tuple[int, ...]]) -> tuple[str, np.ndarray]:
        name = next((name for name in shapes if name in named), None)
        if name is None:
            raise ValueError(f"it lacks {' or '.join(shapes)} (it holds {', '.join(sorted(arrays)[:8]) or 'nothing'})")
        if named[name].shape != shapes[name]:
            raise ValueError(f"its {name} has the shape {named[name].shape}, and this base needs {shapes[name]}")
        return name, named[name]

    _, query = find({"q": (sizes.attention_heads, 1, sizes.head_size)})
    known = {outputs.name: outputs for outputs in base.architecture.extension_outputs.values()}
    rows = base.architecture.output_rows
    name, stored = find({name: known[name].shape(1, rows, sizes.pooled) for name in sorted(known)})
    return np.concatenate([query.reshape(1, -1), known[name].from_stored(stored)[0]]).astype(np.float32)
