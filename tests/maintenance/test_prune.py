import os
import shutil
import tarfile

from jtp_dist.maintenance import prune as pruning
from jtp_dist.manifest.settings import CacheSettings
from jtp_dist.storage import files
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease
from tests.support import DEFAULTS, Job, statuses


def cache_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("shard.tar"))


def prune(job, *words):
    result = job.cli("prune", "--keep", 1, "--json", *words)
    assert result.status == 0, result.stderr
    return {item["kind"] for item in result.json["items"]}


def test_prune_lists_first_and_leaves_what_the_next_night_needs(job):
    job.run()
    job.change(cache={"max_seqlen": 80}, defaults=DEFAULTS | {"gate": False})
    job.run()
    job.change(defaults=DEFAULTS | {"gate": False, "seed": 1})
    job.run()
    (job.workspace / "releases" / "notes.txt").write_text("mine")
    before = sorted(job.workspace.rglob("*"))
    assert prune(job) >= {"release", "plan", "run", "cache"}
    assert sorted(job.workspace.rglob("*")) == before
    prune(job, "--yes")
    assert prune(job) == set()
    assert sorted(os.listdir(job.workspace / "releases")) == ["000002", "000003", "notes.txt"]
    report = job.run()
    assert (report["images"]["extracted"], set(statuses(report).values())) == (0, {"unchanged"})
    assert job.cli("verify").status == 0


def test_mostly_dead_shards_are_rewritten(tmp_path):
    job = Job(tmp_path, 200, tags=["stripes"], defaults=DEFAULTS | {"gate": False})
    job.run()
    job.change(defaults=DEFAULTS | {"gate": False, "max_positives": 20, "library_negatives": 0})
    job.run()
    before = cache_bytes(job.workspace)
    assert "shard" in prune(job, "--yes")
    assert cache_bytes(job.workspace) < before / 2
    assert job.run("--set", "defaults.lr=0.01")["images"]["extracted"] == 0


def test_an_unfinished_plan_keeps_its_features_and_results(job):
    job.run()
    plan = job.plan("--set", "cache.max_seqlen=80")["plan"]
    for stage in ("extract", "train"):
        job.cli(stage, "--plan", plan, "--part", 0)
    prune(job, "--yes")
    assert job.cli("gather", "--plan", plan).status == 0
    assert job.report()["images"]["extracted"] == job.report()["images"]["total"]


def test_a_run_of_some_tags_does_not_expose_the_others_images(job):
    job.change(defaults=DEFAULTS | {"negatives_per_positive": 0.2})
    job.run()
    job.run("--tags", "stripes")
    prune(job, "--yes")
    assert job.run()["images"]["extracted"] == 0


def test_a_shared_cache_keeps_what_the_other_workspace_needs(tmp_path):
    ours, other = (Job(tmp_path / str(n), cache={"max_seqlen": n, "path": "../cache"}) for n in (64, 80))
    ours.run(), other.run()
    assert "cache" not in prune(ours, "--yes")
    assert other.run()["images"]["extracted"] == 0
    shutil.rmtree(other.workspace)  # Or its disk is unmounted.
    result = ours.cli("prune", "--yes")
    assert "cannot be seen" in result.stderr
    assert len(list(tmp_path.glob("cache/*/*/shard.tar"))) == 2


def test_prune_waits_for_no_run_and_takes_only_old_drafts(job):
    job.run()
    old, new = (job.workspace / "releases" / f"{files.DRAFT_PREFIX}{name}" for name in ("old", "new"))
    old.mkdir(), new.mkdir()
    os.utime(old, (0, 0))
    with files.locked(job.workspace / "locks" / "run.lock", ""):
        assert job.cli("prune", "--yes").status == 3
    prune(job, "--yes")
    assert (old.exists(), new.exists()) == (False, True)


def test_rollbacks_target_and_pinned_releases_outlast_keep(job):
    for seed in (1, 2, 3, 3, 3):
        job.run("--set", f"defaults.seed={seed}", "--set", "defaults.gate=false")
    workspace = Workspace(job.workspace, job.workspace / "cache")
    pruning.prune(workspace, keep=1, delete=True, pinned=[1], cache=CacheSettings())
    assert workspace.releases() == [1, 2, 5]
    prune(job, "--yes")
    assert workspace.releases() == [2, 5]
    assert job.cli("rollback", "--json").json["tags"]["stripes"]["why"] == "rolled back to release 2"


def test_a_night_with_broken_labels_does_not_expose_the_served_heads_images(job):
    job.run()
    captions = {path: path.read_text() for path in job.pictures.glob("*.txt")}
    for path in captions:
        path.write_text("drawing")
    job.run("--allow-shrink", status=1)
    prune(job, "--yes")
    for path, text in captions.items():
        path.write_text(text)
    assert job.run()["images"]["extracted"] == 0


def test_what_scan_extracted_stays_until_its_folder_is_deleted(tmp_path):
    job = Job(tmp_path, 200, tags=["stripes"], defaults=DEFAULTS | {"max_positives": 20, "library_negatives": 0})
    job.run()
    assert job.cli("scan", "--json").json["extracted"] > 100
    job.run()
    assert "shard" not in prune(job, "--yes")
    assert job.cli("scan", "--json").json["extracted"] == 0
    shutil.rmtree(job.workspace / "scans")
    assert "shard" in prune(job, "--yes")


def test_workspaces_that_link_to_one_cache_know_of_each_other(tmp_path):
    jobs = [Job(tmp_path / str(seqlen), cache={"max_seqlen": seqlen}) for seqlen in (64, 80)]
    (tmp_path / "cache").mkdir()
    for job in jobs:
        job.workspace.mkdir()
        (job.workspace / "cache").symlink_to(tmp_path / "cache")
        job.run()
    result = jobs[0].cli("prune", "--yes", "--json").json
    assert (result["items"], result["warnings"]) == ([], [])


def test_the_indexes_of_deleted_tars_go_unless_their_disk_may_be_unmounted(tmp_path):
    job = Job(tmp_path, tags=["stripes"], sources=[{"kind": "webdataset", "path": "tars"}])
    (tars := tmp_path / "tars").mkdir()
    for name in ("a.tar", "b.tar"):
        with tarfile.open(tars / name, "w") as tar:
            tar.add(job.pictures, ".")
    job.run()
    indexes = job.workspace / "hashes" / "tars"
    before = len(os.listdir(indexes))
    tars.rename(tmp_path / "unmounted")
    assert "index file" not in prune(job)
    (tmp_path / "unmounted").rename(tars)
    (tars / "b.tar").unlink()
    assert "index file" in prune(job, "--yes")
    kept = set(os.listdir(indexes))
    job.plan()
    assert len(kept) == before / 2 and set(os.listdir(indexes)) == kept


def test_the_reviews_files_stay_only_for_todays_features_and_heads(job):
    job.run()
    workspace = Workspace(job.workspace, job.workspace / "cache")
    state = StoredRelease.require(workspace).state
    vectors = [workspace.review_vectors(key, state.base.pool) / "0.safetensors" for key in (state.feature_key, "old")]
    stored = [*vectors, workspace.review_scores("stripes"), workspace.review_scores("dropped")]
    for path in stored:
        files.write_bytes(path, b"")
    prune(job, "--yes")
    assert [path.exists() for path in stored] == [True, False, True, False]
