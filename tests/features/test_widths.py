"""cache.bits, as a user changes it."""

import shutil
import sys

import pytest

from jtp_dist.features.shards import INDEX, SlotTable
from jtp_dist.storage import files
from tests.support import DEFAULTS, Job, process, statuses


def job_at(root, bits, **cache):
    settings = {"max_seqlen": 64, "bits": bits, **cache}
    return Job(
        root,
        pictures=40,
        tags=["stripes"],
        defaults=DEFAULTS | {"gate": False, "validation_samples": 5},
        cache=settings,
    )


def set_bits(job, bits):
    job.change(cache=job.settings["cache"] | {"bits": bits})


def widths(root):
    return sorted(SlotTable.read(path.parent).bits for path in root.rglob(INDEX))


def cache_bytes(root):
    return sum(path.stat().st_size for path in root.rglob("shard.tar"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = job_at(tmp_path_factory.mktemp("widths"), 16)
    job.run()
    return job


@pytest.fixture
def job(trained, tmp_path):
    return trained.copy(tmp_path / "job")


@pytest.mark.slow
def test_fewer_bits_extract_and_train_nothing_and_prune_then_shrinks_the_cache(job):
    before = cache_bytes(job.root)
    set_bits(job, 8)
    assert "the cache keeps 16 bits" in job.cli("prune", "--yes").stderr
    assert widths(job.root) == [16]
    report = job.run()
    assert (report["images"]["extracted"], statuses(report)) == (0, {"stripes": "unchanged"})
    (listed,) = (item for item in job.cli("prune", "--json").json["items"] if item["kind"] == "shard")
    code = "import sys; from jtp_dist.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert process([sys.executable, "-c", code, "prune", job.manifest, "--yes"]).status == 0
    assert widths(job.root) == [8]
    assert before - cache_bytes(job.root) == pytest.approx(listed["bytes"], rel=0.2)
    assert job.cli("prune", "--json").json["items"] == []
    assert job.run("--set", "defaults.seed=1")["images"]["extracted"] == 0


def test_prune_narrows_only_when_the_manifest_or_a_flag_sets_the_bits(job):
    job.change(cache={"max_seqlen": 64})
    job.plan()
    assert "speeds up training" in job.cli("prune", "--yes").stderr
    assert widths(job.root) == [16]
    assert "speeds up training" not in job.cli("prune", "--yes", "--set", "cache.bits=8").stderr
    assert widths(job.root) == [8]


def test_a_head_is_the_same_whichever_way_its_cache_came_to_4_bits(job, tmp_path):
    fresh = job_at(tmp_path / "fresh", 4)
    fresh.run()
    assert widths(fresh.root) == [4]
    assert fresh.extensions() != job.extensions()
    for bits in (16, 8, 4):
        set_bits(job, bits)
        job.plan()
        job.cli("prune", "--yes")
        assert widths(job.root) == [bits]
        set_bits(job, 4)
        other = Job(tmp_path / str(bits), pictures=40, **job.settings)
        shutil.copytree(job.workspace / "cache", other.workspace / "cache")
        assert other.run()["images"]["extracted"] == 0
        assert other.extensions() == fresh.extensions()


def test_more_bits_extract_and_train_again_and_the_narrow_copies_stay_until_then(tmp_path):
    job = job_at(tmp_path, 4)
    job.run()
    set_bits(job, 8)
    job.cli("prune", "--yes")
    assert widths(tmp_path) == [4]
    report = job.run()
    assert report["images"]["extracted"] == report["images"]["total"]
    assert "cache.bits was raised" in report["tags"]["stripes"]["why"]
    job.cli("prune", "--yes")
    assert widths(tmp_path) == [8]


def test_a_shared_cache_stays_as_wide_as_its_widest_user_needs(tmp_path):
    ours, other = (job_at(tmp_path / str(bits), bits, path="../cache") for bits in (4, 16))
    ours.run()
    other.run()
    other.plan("--set", "cache.bits=4")  # Only a preview.
    ours.cli("prune", "--yes")
    assert widths(tmp_path) == [16]
    assert ours.plan()["images"] == other.plan()["images"]


def test_a_shared_cache_is_narrowed_only_once_every_user_has_set_the_bits(tmp_path):
    ours, other = (job_at(tmp_path / name, 16, path="../cache") for name in ("ours", "other"))
    ours.run("--no-train")
    set_bits(ours, 8)
    other.change(cache={"max_seqlen": 64, "path": "../cache"})
    ours.run()
    other.run()
    assert f"not set for {other.workspace}" in ours.cli("prune", "--yes").stderr
    assert widths(tmp_path) == [16]
    set_bits(other, 8)
    other.plan()
    ours.cli("prune", "--yes")
    assert widths(tmp_path) == [8]


def test_a_full_disk_while_narrowing_loses_nothing(job, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    set_bits(job, 4)
    job.plan()
    before = cache_bytes(job.root)
    monkeypatch.setattr(files, "publish", full)
    assert job.cli("prune", "--yes").status == 3
    assert (widths(job.root), cache_bytes(job.root)) == ([16], before)
