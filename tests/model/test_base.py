from jtp_dist.model.base import Base
from tests.support import FIXTURES, rewritten_base

HYDRA = FIXTURES / "reference" / "hydra35" / "base.safetensors"


def test_implications_come_from_the_lines_of_the_labels(tmp_path):
    others = Base.open(HYDRA).labels[3:]
    lines = ["arctic_fox species canid fox", "fox species canid", "canid species", *others]
    (tmp_path / "base").write_bytes(rewritten_base(HYDRA.read_bytes(), labels=lines))
    base = Base.open(tmp_path / "base")
    assert base.labels == ("arctic_fox", "fox", "canid", *others)
    assert base.implications == {"arctic_fox": ("canid", "fox"), "fox": ("canid",)}
