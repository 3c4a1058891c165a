"""Whatever is damaged or lost, prune deletes nothing that is needed, says how to recover, and then works again."""

import json
import shutil

import pytest

from jtp_dist.maintenance import live_set
from jtp_dist.storage import files
from tests.support import DEFAULTS, Job

SETTINGS = DEFAULTS | {"gate": False, "max_positives": 14, "max_epochs": 1}
OURS, OTHER = "ours/tags.workspace", "other/tags.workspace"
RUN, PLAN_AGAIN = "Run the manifest", "Run `jtp-dist plan`"
# The files to damage, and the advice that prune must give. None: other files tell prune as much.
CASES = {
    f"{OURS}/current": RUN,
    f"{OURS}/releases": RUN,
    f"{OURS}/workspace.json": "run",
    f"{OURS}/releases/000003/state.json": RUN,
    f"{OURS}/releases/000002/state.json": "Restore the file",
    f"{OURS}/releases/000003/images.json": "Restore the file",
    f"{OURS}/releases/000003/report.json": None,
    f"{OURS}/releases/000003/checkpoints/*": None,
    f"{OURS}/releases/000003/checkpoints/* {OURS}/runs/*/*/result.safetensors": RUN,
    f"{OURS}/plans": RUN,
    f"{OURS}/plans/GATHERED": RUN,
    f"{OURS}/plans/GATHERED/plan.json": RUN,
    f"{OURS}/plans/GATHERED/planning.json": RUN,
    f"{OURS}/plans/GATHERED/gathered.json": None,
    f"{OURS}/plans/GATHERED/parts/*": None,
    f"{OURS}/plans/UNFINISHED/plan.json": RUN,
    f"{OURS}/plans/UNFINISHED/planning.json": RUN,
    f"{OURS}/selections/*": RUN,
    f"{OURS}/scans/images.json": "Scan again",
    "cache/*/*/index.safetensors": RUN,
    "cache/*/*/shard.tar": None,
    "cache/workspaces/OTHER": None,
    "cache/workspaces/*.json": None,
    "cache/workspaces*/*.json": PLAN_AGAIN,
    f"{OTHER}/workspace.json": "run",
    f"{OTHER}/current": RUN,
    f"{OTHER}/releases/*/state.json": RUN,
    f"{OTHER}/plans/*/plan.json": RUN,
    f"{OTHER}/plans/*/planning.json": None,
    f"{OTHER}/selections/*": RUN,
}


def listing(root):
    return {path.relative_to(root) for path in root.rglob("*") if path.suffix != ".lock"}


def stamps(root):
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


def damage(path):
    if path.is_symlink():
        path.unlink()
        path.symlink_to("releases/000099")
    elif path.is_dir():
        for inner in path.rglob("*.json"):
            damage(inner)
    else:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 0x10
        path.unlink()  # Releases share files through hard links.
        path.write_bytes(content)


class Site:
    """Two workspaces on one cache. Ours has three releases, a scan, an unfinished plan, and features to prune."""

    def __init__(self, folder):
        self.root, self._pristine = folder / "site", folder / "pristine"
        self.ours, self.other = (
            Job(self.root / name, tags=["stripes"], defaults=SETTINGS, cache={"max_seqlen": n, "path": "../cache"})
            for name, n in (("ours", 64), ("other", 80))
        )
        self.other.run()
        self.ours.run("--set", "cache.max_seqlen=72")
        (self.unused,) = {path.parents[1] for path in self.root.glob("cache/*/*/shard.tar")} - {self._cache(self.other)}
        self.ours.run("--set", "defaults.seed=1")
        gathered = self.ours.run()["plan"]
        assert self.ours.cli("scan", "--json").json["extracted"]
        unfinished = self.ours.plan("--set", "cache.max_seqlen=96")["plan"]
        assert self.ours.cli("train", "--plan", unfinished, "--part", 0).status == 0
        (other,) = (path.name for path in self.root.glob("cache/workspaces/*.json") if OTHER in path.read_text())
        self._names = {"GATHERED": gathered, "UNFINISHED": unfinished, "OTHER": other}
        shutil.copytree(self.root, self._pristine, symlinks=True)
        assert self.prune("--yes").stderr == "" and not self.unused.exists()
        self.needed = listing(self.root)

    def _cache(self, job):
        return self.root / "cache" / json.loads((job.current / "state.json").read_text())["feature_key"]

    def restore(self):
        shutil.rmtree(self.root)
        shutil.copytree(self._pristine, self.root, symlinks=True)

    def find(self, patterns):
        for word, name in self._names.items():
            patterns = patterns.replace(word, name)
        return [path for pattern in patterns.split() for path in self.root.glob(pattern)]

    def prune(self, *words):
        return self.ours.cli("prune", "--keep", 1, *words)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("prune"))


@pytest.fixture
def site(built):
    built.restore()
    return built


@pytest.mark.slow
@pytest.mark.parametrize("harm", [damage, files.remove])
@pytest.mark.parametrize("patterns", CASES)
def test_nothing_needed_goes_and_prune_recovers(site, monkeypatch, patterns, harm):
    paths = site.find(patterns)
    assert paths
    for path in paths:
        harm(path)
    needed, before = site.needed & listing(site.root), stamps(site.root)
    site.prune()
    assert stamps(site.root) == before
    result = site.prune("--yes")
    assert result.status in (0, 2), result.stderr
    assert needed - listing(site.root) == set()
    assert (CASES[patterns] or "").lower() in result.stderr.lower()

    monkeypatch.setattr(live_set, "ABANDONED_SECONDS", 0)
    site.ours.run(), site.other.run()
    if "scans" in patterns:
        site.ours.cli("scan")
    result = site.prune("--yes")
    assert (result.status, "left alone" in result.stderr, site.unused.exists()) == (0, False, False), result.stderr


def test_with_the_current_release_unreadable_prune_fails_and_deletes_nothing(site):
    damage(site.ours.current / "state.json")
    before = listing(site.root)
    result = site.prune("--yes")
    assert (result.status, listing(site.root)) == (2, before)
    assert "000003/state.json is lost or damaged" in result.stderr


def test_a_damaged_selection_spares_only_the_cache_and_only_until_the_next_run(site):
    for path in site.find(f"{OURS}/selections/*"):
        damage(path)
    assert {item["kind"] for item in site.prune("--yes", "--json").json["items"]} >= {"release", "plan", "run"}
    assert site.unused.exists()
    shutil.rmtree(*site.find(f"{OURS}/plans/UNFINISHED"))
    site.ours.add(500, ["stripes"])  # So the run does not write the same selection again.
    site.ours.run()
    assert (site.prune("--yes").stderr, site.unused.exists()) == ("", False)


def test_the_last_plan_is_not_taken_for_abandoned_when_it_loses_its_planning(site, monkeypatch):
    monkeypatch.setattr(live_set, "ABANDONED_SECONDS", 0)
    files.remove(*site.find(f"{OURS}/plans/GATHERED/planning.json"))
    site.prune("--yes")
    assert site.find(f"{OURS}/plans/GATHERED/plan.json")


def test_a_listing_makes_no_lock_files(site):
    for path in site.root.rglob("*.lock"):
        path.unlink()
    before = stamps(site.root)
    assert "--yes would free" in site.prune().stdout
    assert stamps(site.root) == before
