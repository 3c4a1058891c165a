import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jtp_dist.errors import InputError
from jtp_dist.model.base import Base
from jtp_dist.training.head_files import load_head
from tests.support import FIXTURES

REFERENCE = FIXTURES / "reference"
BASE = Base.open(REFERENCE / "jtp3" / "base.safetensors")
V1, V2 = (REFERENCE / "jtp3" / f"extension-v{version}.safetensors" for version in (1, 2))


def test_both_versions_of_an_extension_give_one_head():
    assert np.array_equal(load_head(V1, BASE).head, load_head(V2, BASE).head)


@pytest.mark.parametrize("prefix", ["", "module.", "backbone."])
def test_the_old_trainers_checkpoint_gives_x_and_not_y(tmp_path, prefix):
    x = {name: tensor.float() for name, tensor in load_file(V1).items() if name != "validation"}
    z = {name: tensor + 0.5 for name, tensor in x.items()}
    group = {"train_mode": True, "beta1": 0.9, "params": [0, 1], "param_names": [f"attn_pool.{name}" for name in x]}
    saved = {
        "attn_pool": {prefix + name: 0.1 * z[name] + 0.9 * x[name] for name in x},
        "optimizer": {"param_groups": [group], "state": {at: {"z": z[name]} for at, name in enumerate(x)}},
        "epoch": 3,
        "seed": 11,
    }
    torch.save(saved, tmp_path / "old.pt")
    loaded = load_head(tmp_path / "old.pt", BASE)
    np.testing.assert_allclose(loaded.head, load_head(V1, BASE).head, atol=1e-5)
    assert (loaded.epoch, loaded.settings["seed"]) == (3, 11)


class Code:
    def __reduce__(self):
        return print, ("ran",)


def test_what_cannot_be_loaded_is_named_and_no_code_runs(tmp_path, capsys):
    save_file({"module.q": load_file(V1)["q"]}, tmp_path / "half.safetensors")
    torch.save({"attn_pool": Code()}, tmp_path / "code.pt")
    for path, words in (
        (tmp_path / "half.safetensors", "lacks head.proj.weight"),
        (tmp_path / "code.pt", "plain weights"),
        (REFERENCE / "hydra35" / "extension-v2.safetensors", "rr_hydra2"),
        (tmp_path / "absent.pt", "No such file"),
    ):
        with pytest.raises(InputError, match=words):
            load_head(path, BASE)
    assert "ran" not in capsys.readouterr().out
