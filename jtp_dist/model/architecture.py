"""What differs from one kind of base to the next. Each module in `bases/` fills this in for one kind.

Planning reads a base's shapes and must not import torch, so those modules import torch inside their methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

EPS = 1e-5  # Of every LayerNorm and RMS norm.
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    width: int  # Of the trunk, and so of the features.
    blocks: int
    mlp: int
    attention_heads: int  # Of the pool.
    head_size: int
    hidden: int  # Of the pool's feed-forward layers.
    tags: int  # Built in.

    @property
    def pooled(self) -> int:
        return self.attention_heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    """A gated residual layer, x + down(activation(a) · b) with (a, b) = up(LayerNorm x), by its modules' names."""

    up: str
    down: str
    activation: Literal["silu", "softplus"]
    norm: str | None = None  # None if the LayerNorm has no weights.

    def shapes(self, sizes: Sizes) -> Shapes:
        shapes: Shapes = {
            f"{self.up}.weight": (2 * sizes.hidden, sizes.pooled),
            f"{self.down}.weight": (sizes.pooled, sizes.hidden),
        }
        return shapes | {f"{self.norm}.{kind}": (sizes.pooled,) for kind in ("weight", "bias") if self.norm}


@dataclass(frozen=True)
class OutputTensor:
    """How a file stores output weights, which we hold as [tags, rows, pooled]."""

    name: str
    axes: Literal["tags pooled", "tags rows pooled", "tags pooled rows"]

    def shape(self, tags: int, rows: int, pooled: int) -> tuple[int, ...]:
        return tuple({"tags": tags, "rows": rows, "pooled": pooled}[axis] for axis in self.axes.split())

    def to_stored(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs.swapaxes(1, 2) if self.axes.endswith("rows") else outputs).reshape(self.shape(*outputs.shape))

    def from_stored(self, stored: np.ndarray) -> np.ndarray:
        return (
            stored.swapaxes(1, 2) if self.axes.endswith("rows") else stored.reshape(len(stored), -1, stored.shape[-1])
        )


class Layers(Protocol):
    """A pool's frozen layers, which an architecture puts together. model/pool.py has their arithmetic."""

    def linear(self, name: str, x: "Tensor") -> "Tensor": ...

    def feed_forward(self, layer: FeedForward, x: "Tensor") -> "Tensor": ...

    def rms(self, x: "Tensor") -> "Tensor": ...


class Architecture(ABC):
    """A head is [1 + output_rows, pooled]: the query in row 0, and then the output weights."""

    name: ClassVar[str]  # The file's modelspec.architecture.
    output_rows: ClassVar[int]
    output_gate: ClassVar[Literal["silu"] | None] = None  # With two rows, the activation of the first.
    built_in_outputs: ClassVar[OutputTensor]
    extension_outputs: ClassVar[dict[int, OutputTensor]]  # By the version of the extension format.
    last_feed_forward: ClassVar[FeedForward]
    # How much `served` magnifies a small change to a query that is near zero.
    zero_query_gain: ClassVar[float] = 1.0
    preprocessing: ClassVar[dict[str, str]]  # The published file's metadata on preprocessing, for synthetic bases.

    @abstractmethod
    def layer_shapes(self, sizes: Sizes) -> Shapes:
        """The pool's frozen layers under `attn_pool.`, apart from the keys and values."""

    @abstractmethod
    def before_last_layer(self, layers: Layers, x: "Tensor", attend: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        """From the first attention's output x to `last_feed_forward`. `attend` takes queries to such an output."""

    @abstractmethod
    def logit(self, projections: "Tensor") -> "Tensor":
        """The logit, from the products of the pooled vector with each row of the output weights: [..., rows]."""

    @abstractmethod
    def linear_outputs(self, weights: "Tensor", constant: "Tensor", for_steps: bool) -> "Tensor":
        """Output weights [rows, pooled] whose logit is about `weights` · x, given that `constant` · x is about 1."""

    @abstractmethod
    def random_head(self, layers: Layers, shape: tuple[int, int], generator: np.random.Generator) -> "Tensor":
        """A new tag's trainable weights on the CPU, drawn as the single-tag trainer draws them."""

    def served(self, layers: Layers, trained: "Tensor") -> "Tensor":
        """The head that a client computes with, from the trainable weights [..., 1 + rows, pooled]."""
        return trained
