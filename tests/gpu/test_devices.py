import pytest
import torch

from jtp_dist.runtime import compute, gpu
from jtp_dist.runtime.world import LocalRank

GIB = 2**30


@pytest.mark.parametrize(
    ("requested", "ranks", "free", "shares"),
    [
        ("auto", 2, 79, [80, 80]),
        ("auto", 3, 79, [40, 80, 40]),
        ("cuda:0", 4, 79, [20, 20, 20, 20]),
        ("auto", 1, 30, [30]),
    ],
)
def test_a_gpus_memory_is_shared_among_the_ranks_and_programs_on_it(node, requested, ranks, free, shares):
    node.free = free * GIB
    found = []
    for rank in range(ranks):
        device = compute.choose_device(requested, rank)
        found.append(compute.memory_share(LocalRank(requested, rank, ranks), device) / GIB)
    assert found == shares


def test_a_gpu_that_a_cpu_build_of_torch_leaves_idle_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(gpu, "DEVICE_FILES", tmp_path)
    compute.choose_device("auto")
    (tmp_path / "nvidia0").touch()
    compute.choose_device("cpu")
    assert not caplog.records
    assert compute.choose_device("auto").type == "cpu" and "built without CUDA" in caplog.text
