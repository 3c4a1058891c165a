"""The trunk and the pool as ONNX operators, for one image at a time. `model/` has the same arithmetic in torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jtp_dist.images.grid import PATCH
from jtp_dist.inference.export.onnx.graph import Graph, Value
from jtp_dist.inference.export.onnx.pixels import bilinear, resized
from jtp_dist.model.architecture import EPS, FeedForward
from jtp_dist.model.base import KEYS_AND_VALUES, PATCH_NUMBERS, Base

_TAGS_AT_ONCE = 1024  # The attention of all tags at once would take 2 GB at the published sizes.


class Network:
    """Also the `Layers` that the base's architecture puts together. `arrays` are the merged base's tensors."""

    def __init__(self, graph: Graph, base: Base, arrays: Mapping[str, np.ndarray]) -> None:
        self._graph = graph
        self._base = base
        self._arrays = arrays
        self._weights: dict[str, Value] = {}

    def features(self, pixels: Value) -> Value:
        """RGB [height, width, 3] on the grid, from 0 to 255, to [patches, width]."""
        g = self._graph
        heads = self._base.trunk_heads
        width = self._base.sizes.width
        rows, columns = (pixels.size(axis) / PATCH for axis in (0, 1))
        patches = pixels.reshape(rows, PATCH, columns, PATCH * 3).permute(0, 2, 1, 3).reshape(-1, PATCH_NUMBERS)
        positions = resized(g.weight(self._arrays["embeds.pos_embed"][0].transpose(2, 0, 1)), rows, columns, bilinear)
        x = self._linear("embeds.proj", patches / 127.5 - 1.0) + positions.reshape(width, -1).permute(1, 0)
        for at in (f"blocks.{number}" for number in range(self._base.sizes.blocks)):
            qkv = self._linear(f"{at}.attn.qkv", self._norm(f"{at}.norm1", x))
            q, k, v = (qkv.part(1, part * width, (part + 1) * width) for part in range(3))
            attended = self._attention(q, _by_head(k, heads).permute(0, 2, 1), _by_head(v, heads), heads, width)
            x = x + self._linear(f"{at}.attn.proj", attended)
            hidden = g.Gelu(self._linear(f"{at}.mlp.fc1", self._norm(f"{at}.norm2", x)), approximate="tanh")
            x = x + self._linear(f"{at}.mlp.fc2", hidden)
        return self._norm("norm", x)

    def logits(self, features: Value) -> Value:
        """Every tag's logit: [tags]."""
        g = self._graph
        architecture: Any = self._base.architecture  # Values stand in for its tensors.
        heads = self._base.sizes.attention_heads
        pooled = self._base.sizes.pooled
        both = self._linear(KEYS_AND_VALUES.removesuffix(".weight"), features)
        keys = _by_head(self.rms(both.part(1, 0, pooled)), heads).permute(0, 2, 1)
        values = _by_head(both.part(1, pooled, 2 * pooled), heads)

        def attend(queries: Value) -> Value:
            return self._attention(queries, keys, values, heads, pooled)

        queries = self._arrays["attn_pool.q"].swapaxes(0, 1).reshape(-1, pooled)
        outputs = architecture.built_in_outputs.from_stored(self._arrays[architecture.built_in_outputs.name])
        logits = []
        for some in (slice(at, at + _TAGS_AT_ONCE) for at in range(0, len(queries), _TAGS_AT_ONCE)):
            x = architecture.before_last_layer(self, attend(g.weight(queries[some])), attend)
            x = self.feed_forward(architecture.last_feed_forward, x)
            *gate, logit = (g.ReduceSum(x * g.weight(row), [1], keepdims=0) for row in outputs[some].swapaxes(0, 1))
            logits.append(self._activation(architecture.output_gate, *gate) * logit if gate else logit)
        return g.Concat(*logits, axis=0)

    def linear(self, name: str, x: Value) -> Value:
        return self._linear(f"attn_pool.{name}", x)

    def feed_forward(self, layer: FeedForward, x: Value) -> Value:
        sizes = self._base.sizes
        if layer.norm:
            normed = self._norm(f"attn_pool.{layer.norm}", x)
        else:
            normed = self._graph.LayerNormalization(x, np.ones(sizes.pooled), epsilon=EPS)
        both = self.linear(layer.up, normed)
        a, b = (both.part(1, half * sizes.hidden, (half + 1) * sizes.hidden) for half in range(2))
        return x + self.linear(layer.down, self._activation(layer.activation, a) * b)

    def rms(self, x: Value) -> Value:
        g = self._graph
        x = x.reshape(0, -1, self._base.sizes.head_size)
        return (x / g.Sqrt(g.ReduceMean(x * x, [2]) + EPS)).reshape(0, -1)

    def _activation(self, name: str, x: Value) -> Value:
        return {"silu": lambda: x * self._graph.Sigmoid(x), "softplus": lambda: self._graph.Softplus(x)}[name]()

    def _attention(self, queries: Value, keys: Value, values: Value, heads: int, width: int) -> Value:
        """Queries [count, width] over keys [heads, size, patches] and values [heads, patches, size]."""
        scores = _by_head(queries * (width // heads) ** -0.5, heads) @ keys
        return (self._graph.Softmax(scores, axis=-1) @ values).permute(1, 0, 2).reshape(0, width)

    def _linear(self, name: str, x: Value) -> Value:
        x = x @ self._weight(f"{name}.weight")
        return x + self._weight(f"{name}.bias") if f"{name}.bias" in self._arrays else x

    def _norm(self, name: str, x: Value) -> Value:
        weight, bias = (self._weight(f"{name}.{kind}") for kind in ("weight", "bias"))
        return self._graph.LayerNormalization(x, weight, bias, epsilon=EPS)

    def _weight(self, name: str) -> Value:
        """A matrix comes as [inputs, outputs]."""
        if name not in self._weights:
            self._weights[name] = self._graph.weight(self._arrays[name].T)
        return self._weights[name]


def _by_head(x: Value, heads: int) -> Value:
    """[count, width] to [heads, count, size]."""
    return x.reshape(0, heads, -1).permute(1, 0, 2)
