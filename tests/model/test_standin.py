import json
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from jtp_dist.errors import InputError
from jtp_dist.model import standin
from jtp_dist.model.base import Base
from jtp_dist.model.bases import jtp3
from jtp_dist.model.standin import make_base
from jtp_dist.model.trunk import Trunk

WIDTH, HEADS, BLOCKS, MLP = 24, 3, 2, 40
CONFIG = {
    "model_type": "vit",
    "patch_size": 16,
    "hidden_act": "gelu",
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": BLOCKS,
    "intermediate_size": MLP,
}
LAYER = {
    "layernorm_before": (WIDTH,),
    "attention.attention.query": (WIDTH, WIDTH),
    "attention.attention.key": (WIDTH, WIDTH),
    "attention.attention.value": (WIDTH, WIDTH),
    "attention.output.dense": (WIDTH, WIDTH),
    "layernorm_after": (WIDTH,),
    "intermediate.dense": (MLP, WIDTH),
    "output.dense": (WIDTH, MLP),
}
POSITIONS = "embeddings.position_embeddings"


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(standin, "_POOL", {"attention_heads": 2, "head_size": 8, "hidden": 16, "tags": 8})


def tiny_vit(side: int = 16) -> dict[str, torch.Tensor]:
    """Weights that bf16 holds exactly."""
    generator = torch.Generator().manual_seed(0)
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 16, 16), "layernorm": (WIDTH,)}
    layers |= {f"encoder.layer.{block}.{name}": shape for block in range(BLOCKS) for name, shape in LAYER.items()}
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), POSITIONS: (1, 1 + side * side, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: torch.randn(shape, generator=generator).mul(0.3).bfloat16().float() for name, shape in shapes.items()}


def write(folder: Path, vit: dict[str, torch.Tensor], prefix: str = "vit.", **config) -> str:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file({prefix + name: tensor for name, tensor in vit.items()}, folder / "model.safetensors")
    return str(folder)


def forward_without_class_token(vit: dict[str, torch.Tensor], pixels: torch.Tensor) -> torch.Tensor:
    def pair(name):
        return vit[f"{name}.weight"], vit[f"{name}.bias"]

    x = F.conv2d(pixels.permute(2, 0, 1) / 127.5 - 1, *pair("embeddings.patch_embeddings.projection"), stride=16)
    x = x.flatten(1).T + vit[POSITIONS][0, 1:]
    for at in (f"encoder.layer.{block}" for block in range(BLOCKS)):
        normed = F.layer_norm(x, (WIDTH,), *pair(f"{at}.layernorm_before"), 1e-12)
        q, k, v = (
            F.linear(normed, *pair(f"{at}.attention.attention.{name}")).unflatten(1, (HEADS, -1)).transpose(0, 1)
            for name in ("query", "key", "value")
        )
        attended = torch.softmax(q @ k.mT / (WIDTH // HEADS) ** 0.5, -1) @ v
        x = x + F.linear(attended.transpose(0, 1).flatten(1), *pair(f"{at}.attention.output.dense"))
        normed = F.layer_norm(x, (WIDTH,), *pair(f"{at}.layernorm_after"), 1e-12)
        x = x + F.linear(F.gelu(F.linear(normed, *pair(f"{at}.intermediate.dense"))), *pair(f"{at}.output.dense"))
    return F.layer_norm(x, (WIDTH,), *pair("layernorm"), 1e-12)


@pytest.mark.parametrize("prefix", ["vit.", ""])
def test_the_trunk_computes_what_the_vit_does_without_its_class_token(tmp_path, prefix):
    vit, out = tiny_vit(), tmp_path / "models/base.safetensors"
    make_base(write(tmp_path / "vit", vit, prefix), out)
    pixels = torch.randint(256, (256, 256, 3), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)
    features = Trunk.load(Base.open(out), torch.device("cpu"), torch.float32)([pixels.numpy()])
    torch.testing.assert_close(features, forward_without_class_token(vit, pixels), atol=1e-3, rtol=0)


def test_resized_positions_keep_their_rows_and_columns(tmp_path):
    vit = tiny_vit(side=14)
    centres = (torch.arange(14) + 0.5) / 14
    vit[POSITIONS][0, 1:, :2] = torch.cartesian_prod(centres, centres)
    make_base(write(tmp_path / "vit", vit), tmp_path / "base")
    positions = load_file(tmp_path / "base")["embeds.pos_embed"][0, :, :, :2].flatten(0, 1).float()
    centres = (torch.arange(16) + 0.5) / 16
    torch.testing.assert_close(positions, torch.cartesian_prod(centres, centres), atol=0.01, rtol=0)


def test_the_base_is_bf16_says_what_it_is_and_follows_its_seed(tmp_path):
    source = write(tmp_path / "vit", tiny_vit())
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        make_base(source, tmp_path / name, seed)
    first, other = Base.open(tmp_path / "first"), Base.open(tmp_path / "other")
    assert (first.architecture, first.trunk_heads, first.background) == (jtp3.ARCHITECTURE, HEADS, "white")
    assert first.labels == tuple(f"standin_{number}" for number in range(8))
    assert {extent.dtype for extent in first.extents.values()} == {"BF16"}
    assert "stand-in" in first.title and first.title != other.title
    assert (tmp_path / "first").read_bytes() == (tmp_path / "again").read_bytes()
    assert first.hash_weights()[1] != other.hash_weights()[1]


def test_a_repo_is_taken_from_the_hubs_cache_and_a_missing_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repo, commit = tmp_path / "models--org--tiny", "0" * 40
    write(repo / "snapshots" / commit, tiny_vit())
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    make_base("org/tiny", tmp_path / "plain")
    make_base("hf://org/tiny", tmp_path / "prefixed")
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "prefixed").read_bytes()
    with pytest.raises(InputError, match=r"org/absent.*downloading its config\.json failed"):
        make_base("org/absent", tmp_path / "absent")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "bert"}, "model_type is bert, not siglip or vit"),
        ({"patch_size": 32}, "patch_size is 32, not 16"),
        ({"hidden_act": "relu"}, "hidden_act is relu"),
        ({"hidden_size": None}, "no positive hidden_size"),
        ({"num_attention_heads": 5}, "5 attention heads do not divide"),
        ({"num_hidden_layers": 3}, "lack encoder.layer.2"),
        ({"hidden_size": 48}, "patch projection"),
        ({"intermediate_size": 41}, "blocks.0.mlp.fc1.weight the shape"),
    ],
)
def test_an_unfit_model_is_refused_with_its_reason(tmp_path, config, reason):
    with pytest.raises(InputError, match=reason):
        make_base(write(tmp_path / "vit", tiny_vit(), **config), tmp_path / "base")
    assert not (tmp_path / "base").exists()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(tmp_path, name):
    source = write(tmp_path / "vit", tiny_vit())
    path = Path(source, name)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"its {name}"):
        make_base(source, tmp_path / "base")
    path.unlink()
    with pytest.raises(InputError, match=f"its {name} cannot be read .No such file"):
        make_base(source, tmp_path / "base")


def test_wrong_paths_are_refused(tmp_path):
    source = write(tmp_path / "vit", tiny_vit())
    with pytest.raises(InputError, match="neither a folder nor"):
        make_base(str(tmp_path / "absent"), tmp_path / "base")
    with pytest.raises(InputError, match="is a folder"):
        make_base(source, tmp_path)
    with pytest.raises(InputError, match="cannot write"):
        make_base(source, tmp_path / "vit/config.json/base")
