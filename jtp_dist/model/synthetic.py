"""Bases with seeded random weights: the demo's, the benchmarks', and the pool of a stand-in."""

import numpy as np

from jtp_dist.model.architecture import Architecture, Shapes, Sizes
from jtp_dist.model.base import pool_shapes, trunk_shapes
from jtp_dist.model.bases import jtp3
from jtp_dist.storage import tensorfile

DEMO = Sizes(width=128, blocks=1, mlp=256, attention_heads=8, head_size=16, hidden=192, tags=4)


def random_weights(shapes: Shapes, seed: int) -> dict[str, np.ndarray]:
    generator = np.random.RandomState(seed)  # The one generator whose stream NumPy promises to keep.
    weights = {}
    for name, shape in shapes.items():
        values = generator.standard_normal(shape).astype(np.float32)
        if len(shape) == 1:
            values = 0.02 * values + name.endswith(".weight")
        elif name == "embeds.pos_embed":
            values *= 0.1
        elif name != "attn_pool.q":
            values /= np.float32(shape[1] ** 0.5)
        weights[name] = values
    return weights


def random_base(architecture: Architecture, sizes: Sizes, title: str, seed: int = 0) -> bytes:
    weights = random_weights(trunk_shapes(sizes) | pool_shapes(architecture, sizes), seed)
    metadata = {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": architecture.name,
        "modelspec.title": title,
        "classifier.labels": "\n".join(f"random_{number}" for number in range(sizes.tags)),
    }
    return tensorfile.dumps(weights, metadata | architecture.preprocessing, bf16=weights)


def demo_base() -> bytes:
    return random_base(jtp3.ARCHITECTURE, DEMO, "jtp_dist demo")
