"""A stand-in base in the JTP-3 format: a public SigLIP's or ViT's trunk under a seeded random pool.

The format has no class token, and fixes the tanh GELU, the LayerNorm's eps and pixels scaled to ±1. SigLIP was trained
that way, apart from the eps. A ViT's features come out near its own, and not equal to them.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download

from jtp_dist.errors import InputError
from jtp_dist.images.grid import PATCH
from jtp_dist.model.architecture import Sizes
from jtp_dist.model.base import pool_shapes, trunk_shapes
from jtp_dist.model.bases import jtp3
from jtp_dist.model.synthetic import random_weights
from jtp_dist.storage import files, tensorfile

USUAL_SOURCE = "google/siglip-base-patch16-224"
_POOL = {"attention_heads": 16, "head_size": 64, "hidden": 3072, "tags": 8}
_POSITIONS = 16  # A side of the format's position embedding.


@dataclass(frozen=True, kw_only=True)
class _Names:
    """What one family of models calls the trunk's modules, after any `prefix`."""

    prefix: str
    projection: str
    positions: str
    class_tokens: int
    norm: str
    blocks: str
    block: dict[str, list[str]]
    defaults: dict[str, int]  # For what its config.json may leave out.


_FAMILIES = {
    "vit": _Names(
        prefix="vit.",
        projection="embeddings.patch_embeddings.projection",
        positions="embeddings.position_embeddings",
        class_tokens=1,
        norm="layernorm",
        blocks="encoder.layer",
        block={
            "norm1": ["layernorm_before"],
            "attn.qkv": ["attention.attention.query", "attention.attention.key", "attention.attention.value"],
            "attn.proj": ["attention.output.dense"],
            "norm2": ["layernorm_after"],
            "mlp.fc1": ["intermediate.dense"],
            "mlp.fc2": ["output.dense"],
        },
        defaults={},
    ),
    "siglip_vision_model": _Names(
        prefix="vision_model.",
        projection="embeddings.patch_embedding",
        positions="embeddings.position_embedding.weight",
        class_tokens=0,
        norm="post_layernorm",
        blocks="encoder.layers",
        block={
            "norm1": ["layer_norm1"],
            "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "attn.proj": ["self_attn.out_proj"],
            "norm2": ["layer_norm2"],
            "mlp.fc1": ["mlp.fc1"],
            "mlp.fc2": ["mlp.fc2"],
        },
        defaults={
            "patch_size": 16,
            "hidden_size": 768,
            "num_attention_heads": 12,
            "num_hidden_layers": 12,
            "intermediate_size": 3072,
        },
    ),
}


def make_base(source: str, out: Path, seed: int = 0) -> None:
    """Write a base from `source`: a Hugging Face repo, or a folder with config.json and model.safetensors."""
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name the file to write, such as {out / 'standin.safetensors'}.")
    if not 0 <= seed < 2**32:
        raise InputError(f"the seed is {seed}. Give one from 0 to {2**32 - 1}.")
    try:
        # The configuration first, so that a wrong model is refused before its weights are downloaded.
        names, sizes, trunk_heads = _read_config(_fetch(source, "config.json"))
        weights = _read_trunk(_fetch(source, "model.safetensors"), names, sizes)
    except ValueError as error:
        raise InputError(
            f"cannot make a base from {source}: {error}. "
            f"Give the repo or folder of a SigLIP or a ViT with {PATCH}-pixel patches, such as {USUAL_SOURCE}."
        ) from None
    weights |= random_weights(pool_shapes(jtp3.ARCHITECTURE, sizes), seed)
    metadata = {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": jtp3.ARCHITECTURE.name,
        "modelspec.title": f"jtp_dist stand-in ({Path(source).resolve().name}, seed {seed})",
        "classifier.labels": "\n".join(f"standin_{number}" for number in range(sizes.tags)),
        # On JTP-3's black, a fifth of the clipart would be blank: black lines on a clear ground.
        "classifier.background": "white",
        "jtp_dist.trunk_heads": str(trunk_heads),
    }
    try:
        files.write_bytes(out, tensorfile.dumps(weights, metadata, bf16=weights))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another place.") from None


def _fetch(source: str, name: str) -> bytes:
    if Path(source).is_dir():
        path = Path(source, name)
    elif repo := re.fullmatch(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)/?", source):
        try:
            path = Path(hf_hub_download(repo[1], name))
        except Exception as error:  # The hub's, its HTTP library's and its storage client's errors share no base.
            reason = " ".join(str(error).split()).rstrip(".")
            raise ValueError(f"there is no such folder, and downloading its {name} failed ({reason})") from None
    else:
        raise ValueError("it is neither a folder nor a Hugging Face repo, org/name")
    try:
        return files.read_bytes(path)
    except OSError as error:
        raise ValueError(f"its {name} cannot be read ({error.strerror})") from None


def _read_config(content: bytes) -> tuple[_Names, Sizes, int]:
    """The model's family, the base's sizes, and the trunk's number of attention heads."""
    try:
        config = dict(json.loads(content))
        if config.get("model_type") == "siglip":
            config = {"model_type": "siglip_vision_model"} | dict(config.get("vision_config", {}))
    except (ValueError, TypeError):
        raise ValueError("its config.json is not a JSON object") from None
    names = _FAMILIES.get(str(config.get("model_type")))
    if names is None:
        raise ValueError(f"its model_type is {config.get('model_type')}, not siglip or vit")
    config = names.defaults | config
    if config.get("patch_size") != PATCH:
        raise ValueError(f"its patch_size is {config.get('patch_size')}, not {PATCH}")
    if not str(config.get("hidden_act", "gelu")).startswith("gelu"):
        raise ValueError(f"its hidden_act is {config['hidden_act']}, not gelu")

    def size(key: str) -> int:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise ValueError(f"its config.json gives no positive {key}")
        return config[key]

    width, heads = size("hidden_size"), size("num_attention_heads")
    if width % heads:
        raise ValueError(f"its {heads} attention heads do not divide its width, {width}")
    return names, Sizes(width=width, blocks=size("num_hidden_layers"), mlp=size("intermediate_size"), **_POOL), heads


def _read_trunk(content: bytes, names: _Names, sizes: Sizes) -> dict[str, np.ndarray]:
    """The ViT's weights in float32, under their names in a base."""
    try:
        vit = {name.removeprefix(names.prefix): array for name, array in tensorfile.loads(content)[0].items()}
    except ValueError as error:
        raise ValueError(f"its model.safetensors cannot be read ({error})") from None

    def take(name: str) -> np.ndarray:
        if name not in vit:
            raise ValueError(f"its weights lack {name}")
        return vit[name].astype(np.float32, copy=False)

    projection = take(f"{names.projection}.weight")
    if projection.shape != (sizes.width, 3, PATCH, PATCH):
        raise ValueError(f"its patch projection is {projection.shape}, not {(sizes.width, 3, PATCH, PATCH)}")
    trunk = {
        "embeds.proj.weight": projection.transpose(0, 2, 3, 1).reshape(sizes.width, -1),
        "embeds.proj.bias": take(f"{names.projection}.bias"),
        "embeds.pos_embed": _resize_positions(take(names.positions), names.class_tokens),
    }
    for kind in ("weight", "bias"):
        trunk[f"norm.{kind}"] = take(f"{names.norm}.{kind}")
        for block in range(sizes.blocks):
            for ours, theirs in names.block.items():
                pieces = [take(f"{names.blocks}.{block}.{name}.{kind}") for name in theirs]
                trunk[f"blocks.{block}.{ours}.{kind}"] = np.concatenate(pieces)
    for name, shape in trunk_shapes(sizes).items():
        if trunk[name].shape != shape:
            raise ValueError(f"its weights give {name} the shape {trunk[name].shape}, and its config.json {shape}")
    return trunk


def _resize_positions(positions: np.ndarray, class_tokens: int) -> np.ndarray:
    """[..., class tokens + side², width] to [1, 16, 16, width]."""
    side = math.isqrt(max(1, positions.shape[-2] - class_tokens)) if positions.ndim > 1 else 0
    if positions.shape[:-1] not in ((class_tokens + side * side,), (1, class_tokens + side * side)):
        wanted = "a class token and a square of patches" if class_tokens else "a square of patches"
        raise ValueError(f"its position embedding, {positions.shape}, is not {wanted}")
    square = torch.from_numpy(positions[..., class_tokens:, :]).reshape(1, side, side, -1).permute(0, 3, 1, 2)
    # A ViT's are always antialiased, as in the stand-ins that users have cached features of.
    antialias = bool(class_tokens) or side > _POSITIONS
    return F.interpolate(square, _POSITIONS, mode="bicubic", antialias=antialias).permute(0, 2, 3, 1).numpy()
