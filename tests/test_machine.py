import os

import pytest

from jtp_dist.runtime import machine


@pytest.mark.parametrize(
    ("setting", "given", "wanted"),
    [
        ("always [madvise] never\n", None, "1"),
        ("always [madvise] never\n", "0", "0"),
        ("[always] madvise never\n", None, None),
        ("always madvise [never]\n", None, None),
        (None, None, None),  # Without them in the kernel, torch would warn of the refusal.
    ],
)
def test_huge_pages_are_asked_for_only_where_asking_helps(tmp_path, monkeypatch, setting, given, wanted):
    monkeypatch.setattr(machine, "HUGE_PAGES", tmp_path / "enabled")
    monkeypatch.setattr(os, "environ", {"THP_MEM_ALLOC_ENABLE": given} if given else {})
    if setting:
        machine.HUGE_PAGES.write_text(setting)
    machine.ask_for_huge_pages()
    assert os.environ.get("THP_MEM_ALLOC_ENABLE") == wanted


@pytest.mark.parametrize(
    ("granted", "mebibytes"),
    [
        ({"MEM_PER_NODE": "300"}, 300),
        ({"MEM_PER_NODE": "1G"}, 1024),
        ({"MEM_PER_CPU": "100", "CPUS_ON_NODE": "4"}, 400),
        ({"MEM_PER_GPU": "250", "GPUS_ON_NODE": "2", "CPUS_ON_NODE": "4"}, 500),
        ({"MEM_PER_NODE": "0"}, None),  # --mem=0 asks for all of the node.
        ({"MEM_PER_GPU": "250"}, None),
    ],
)
def test_memory_is_what_slurm_granted_in_any_of_its_three_ways(monkeypatch, granted, mebibytes):
    monkeypatch.setattr(os, "environ", {})
    whole = machine.memory()
    os.environ.update({f"SLURM_{name}": value for name, value in granted.items()})
    assert machine.memory() == (mebibytes * 2**20 if mebibytes else whole)


def test_cores_are_no_more_than_slurm_granted(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert machine.cores() == 1
