"""Extension files: one tag's head, as the tagging clients load it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from jtp_dist.manifest.settings import Category
from jtp_dist.model.base import HYDRA35, JTP3, Base, bare
from jtp_dist.storage import files, tensorfile

THRESHOLDS = 99
_IMPLEMENTATION = "redrocket.extension.label.v{}"
# The names of the query and of the output weights, by version and architecture.
_NAMES = {
    (1, JTP3): ("q", "out_proj.weight"),
    (2, JTP3): ("attn_pool.q", "head.proj.weight"),
    (2, HYDRA35): ("attn_pool.q", "head.weight"),
}


def versions(architecture: str) -> list[int]:
    return [version for version, known in _NAMES if known == architecture]


@dataclass(frozen=True, kw_only=True)
class Extension:
    tag: str
    category: str
    implies: Sequence[str]
    head: np.ndarray  # [rows, pooled]
    validation: np.ndarray  # [99, 4]: tp, fp, tn, fn

    def dumps(self, version: int, architecture: str, title: str, heads: int) -> bytes:
        query, output = names = _NAMES[version, architecture]
        outputs = self.head[1:]
        if architecture == JTP3:
            outputs = (outputs.T if version == 1 else outputs)[None]
        validation = self.validation.astype(np.int32 if version == 1 else np.float32)
        metadata = {
            "modelspec.sai_model_spec": "1.0.0",
            "modelspec.architecture": architecture,
            "modelspec.implementation": _IMPLEMENTATION.format(version),
            "classifier.label": self.tag,
            "classifier.label.category": self.category,
        }
        if self.implies:
            metadata["classifier.label.implies"] = " ".join(sorted(self.implies))
        if version == 2:
            metadata["classifier.model"] = title
        arrays = {query: self.head[0].reshape(heads, 1, -1), output: outputs, "validation": validation}
        return tensorfile.dumps(arrays, metadata, bf16=names)

    @classmethod
    def load(cls, path: Path, version: int, base: Base) -> "Extension":
        """Load by the clients' rules. Raises ValueError, with the reason, where a client would fail."""
        arrays, metadata = tensorfile.loads(files.read_bytes(path))
        wanted = {
            "modelspec.implementation": _IMPLEMENTATION.format(version),
            "modelspec.architecture": base.architecture,
        }
        for key, value in (wanted | ({"classifier.model": base.title} if version == 2 else {})).items():
            if metadata.get(key) != value:
                raise ValueError(f"its {key} is {metadata.get(key)!r}, and the client wants {value!r}")
        if set(arrays) != (names := {*_NAMES[version, base.architecture], "validation"}):
            raise ValueError(f"it holds {sorted(arrays)}, and the client wants {sorted(names)}")
        if arrays["validation"].shape != (THRESHOLDS, 4):
            raise ValueError(f"its validation has the shape {arrays['validation'].shape}")
        tag, category = metadata.get("classifier.label", ""), metadata.get("classifier.label.category", "")
        if tag.split() != [tag] or "\\" in tag or category not in get_args(Category):
            raise ValueError(f"its label {tag!r} or category {category!r} is not allowed")
        implies = metadata.get("classifier.label.implies", "").split()
        head = head_from(arrays, base)
        return cls(tag=tag, category=category, implies=implies, head=head, validation=arrays["validation"])


def head_from(arrays: Mapping[str, np.ndarray], base: Base) -> np.ndarray:
    """The head among tensors that are named as in an extension of either version, or as in a pool's state."""
    named = {bare(name).removeprefix("attn_pool."): array for name, array in arrays.items()}
    sizes = base.sizes

    def find(shapes: dict[str, tuple[int, ...]]) -> tuple[str, np.ndarray]:
        name = next((name for name in shapes if name in named), None)
        if name is None:
            raise ValueError(f"it lacks {' or '.join(shapes)} (it holds {', '.join(sorted(arrays)[:8]) or 'nothing'})")
        if named[name].shape != shapes[name]:
            raise ValueError(f"its {name} has the shape {named[name].shape}, and this base needs {shapes[name]}")
        return name, named[name]

    _, query = find({"q": (sizes.attention_heads, 1, sizes.head_size)})
    gated: dict[str, tuple[int, ...]] = {
        "head.proj.weight": (1, 2, sizes.pooled),
        "out_proj.weight": (1, sizes.pooled, 2),
    }
    name, outputs = find(gated if base.architecture == JTP3 else {"head.weight": (1, sizes.pooled)})
    outputs = outputs[0].T if name == "out_proj.weight" else outputs.reshape(-1, sizes.pooled)
    return np.concatenate([query.reshape(1, -1), outputs]).astype(np.float32)
