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
