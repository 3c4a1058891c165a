"""Heads from files: our checkpoints, v1 and v2 extensions, and the single-tag trainer's .pt files."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jtp_dist.errors import Damaged, InputError
from jtp_dist.model.base import Base, unwrapped
from jtp_dist.model.extension import head_from
from jtp_dist.storage import files, tensorfile
from jtp_dist.training.steps.optim import EXP_AVG_SQ, SERVED, SLOTS, X, Y, Z
from jtp_dist.workspace.checkpoints import METADATA_KEY, Checkpoint

OPTIMIZER_KEYS = ("lr", "beta1", "beta2", "beta1_c", "weight_decay", "warmup_steps")


@dataclass(frozen=True, kw_only=True)
class LoadedHead:
    head: np.ndarray  # [rows, pooled]
    # What a resume takes beside the head, as far as the file holds it.
    weights: np.ndarray | None = None  # The optimizer's: [slots, rows, pooled].
    epoch: int = 0
    steps: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


def load_head(path: Path, base: Base) -> LoadedHead:
    try:
        start = bytes(files.read_range(path, 0, 9))
        loaded = _from_safetensors(path, base) if start[8:] == b"{" else _from_torch(path, base)
        if loaded.head.shape != base.head_shape:
            raise ValueError(f"its head has the shape {loaded.head.shape}, and this base needs {base.head_shape}")
        return loaded
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot start from {path}: {error.strerror}") from None
    except (ValueError, Damaged) as error:
        raise InputError(f"cannot start from {path}: {error}") from None


def _from_safetensors(path: Path, base: Base) -> LoadedHead:
    arrays, metadata = tensorfile.loads(files.read_bytes(path))
    if METADATA_KEY not in metadata:
        architecture = base.architecture.name
        if metadata.get("modelspec.architecture", architecture) != architecture:
            raise ValueError(f"it is for {metadata['modelspec.architecture']}, and the base is {architecture}")
        return LoadedHead(head=head_from(arrays, base))
    checkpoint = Checkpoint.read(path)
    record = checkpoint.record
    candidate = checkpoint.candidate
    if candidate.solved_loss is not None:  # The solve has replaced the weights that any optimizer's state describes.
        return LoadedHead(head=checkpoint.head, settings={"seed": record.seed})
    weights = checkpoint.arrays["state.weights"]
    settings = {key: candidate.recipe[key] for key in (*OPTIMIZER_KEYS, "optimizer", "grad_clip", "ema_decay")}
    return LoadedHead(
        head=checkpoint.head,
        weights=weights[record.chosen if len(weights) > 1 else 0],
        epoch=record.epoch,
        steps=record.steps,
        settings=settings | {"seed": record.seed},
    )


def _from_torch(path: Path, base: Base) -> LoadedHead:
    content = io.BytesIO(files.read_bytes(path))  # Given a path, torch would go by its suffix.
    try:
        saved = torch.load(content, map_location="cpu", weights_only=True)
    except Exception:  # Unpickling other bytes fails in every way there is.
        raise ValueError("it is neither a safetensors file nor a torch file of plain weights") from None
    if not isinstance(saved, dict):
        raise ValueError("it holds no named weights")
    saved = {unwrapped(str(name)): value for name, value in saved.items()}

    def head(tensors: dict[str, Any]) -> np.ndarray:
        return head_from({name: t.detach().float().numpy() for name, t in tensors.items() if torch.is_tensor(t)}, base)

    y = head(saved.get("attn_pool", saved))
    if "optimizer" not in saved:
        return LoadedHead(head=y)
    try:
        (group,), states = saved["optimizer"]["param_groups"], saved["optimizer"]["state"]
        by_name = dict(zip(group["param_names"], (states[key] for key in group.get("params", states)), strict=True))
        z = head({name: state["z"] for name, state in by_name.items()})
        beta1, holds_y = group["beta1"], group["train_mode"]
    except (KeyError, TypeError) as error:
        raise ValueError(f"its optimizer state lacks {error}") from None
    x = y + (1 - 1 / beta1) * (z - y) if holds_y else y
    weights = np.zeros((len(SLOTS), *x.shape), np.float32)
    weights[Y], weights[Z], weights[X], weights[SERVED] = (1 - beta1) * z + beta1 * x, z, x, x
    # Without the squared gradients, the step count begins again, so that warm-up and bias correction do.
    steps = int(group.get("step", 0)) if all("exp_avg_sq" in state for state in by_name.values()) else 0
    if steps:
        weights[EXP_AVG_SQ] = head({name: state["exp_avg_sq"] for name, state in by_name.items()})
    settings = {key: group[key] for key in OPTIMIZER_KEYS if key in group} | {"seed": saved.get("seed")}
    settings = {key: value for key, value in settings.items() if isinstance(value, int | float)}
    return LoadedHead(head=x, weights=weights, epoch=int(saved.get("epoch", 0)), steps=steps, settings=settings)
