import shutil
import sys
import tarfile

import pytest

from tests.support import FIXTURES, Job, cli, process

SETTINGS = {"force": True, "validation_samples": 12, "solve": True, "query": "even", "max_epochs": 0, "candidates": []}
LONG = "a_name_that_goes_on_" * 3
HAPPENED = {
    "1": "3 promoted",
    "2-4": "no changes (3 releases)",
    "5": "1 promoted, 1 held, 1 failed",
    "6": "1 restored",
    "7": "1 removed",
    "8": "new metadata or thresholds",
}
METRICS = ("precision", "recall", "average_precision", "cti")


@pytest.fixture(scope="module")
def eight_releases(tmp_path_factory):
    long = {"name": LONG, "positive": "blue_square"}
    job = Job(tmp_path_factory.mktemp("history"), tags=["stripes", "red_circle", long], defaults=SETTINGS)
    for _ in range(4):
        job.run()
    stripes = {"name": "stripes", "seed": 1, "gate": False}
    worse = {"name": "red_circle", "solve": False, "max_epochs": 1, "lr": 1e-7}
    job.change(tags=[stripes, worse, long, "unseen"])
    job.run(status=1)
    job.cli("rollback")
    job.change(tags=[stripes, worse])
    job.run()
    job.run("--set", "tags.stripes.category=meta")
    return job


@pytest.fixture
def job(eight_releases, tmp_path):
    shutil.copytree(eight_releases.root, tmp_path / "job", symlinks=True)
    return Job(tmp_path / "job", 0, **eight_releases.settings)


def happened(result):
    assert (result.status, result.stderr) == (0, "")
    assert max(map(len, result.stdout.splitlines())) <= 100
    header, *lines = result.stdout.split("\n\n")[0].splitlines()
    return {line.split()[0]: line[header.index("what") :] for line in lines}


def heads(job, tag):
    return [(head["release"], head["why"]) for head in job.cli("history", "--json").json["tags"][tag]]


def test_each_release_says_what_happened_and_quiet_nights_are_folded(job):
    assert happened(job.cli("history")) == HAPPENED
    found = job.cli("history", "--json").json
    assert (found["current"], len(found["releases"]), found["releases"][7]["time"]) == (8, 8, job.report()["time"])
    events = {event: tags for event, tags in found["releases"][4]["events"].items() if tags}
    assert events == {"promoted": ["stripes"], "held": ["red_circle"], "failed": ["unseen"]}


def test_each_head_has_its_figures_and_why_it_came_also_for_a_tag_that_was_removed(job):
    first = (1, "its first head")
    assert heads(job, "stripes") == [
        first,
        (5, "trained again: its settings changed (seed)"),
        (6, "rolled back to release 4"),
    ]
    assert (heads(job, "red_circle"), heads(job, LONG), heads(job, "unseen")) == ([first], [first], [])
    last, served = job.cli("history", "--json").json["tags"]["stripes"][-1], job.report()["tags"]["stripes"]
    assert [last[name] for name in METRICS] == [served[name] for name in METRICS]


def test_tags_narrow_both_tables(job):
    result = job.cli("history", "--tags", "red_circle")
    assert list(happened(result).items())[2:4] == [("5", "1 held"), ("6-7", "no changes (2 releases)")]
    assert "stripes" not in result.stdout
    assert 'did you mean "stripes"' in job.cli("history", "--tags", "stripse").stderr


def test_the_figures_outlast_prune(job):
    before = job.cli("history", "--json").json["tags"]["stripes"]
    assert job.cli("prune", "--yes", "--keep", 1).status == 0
    result = job.cli("history")
    assert list(happened(result)) == ["1-6", "7", "8"]  # Release 7 is rollback's target.
    assert "pruned" in happened(result)["1-6"] and "unknown: its release is pruned" in result.stdout
    after = job.cli("history", "--json").json["tags"]["stripes"]
    assert after == [before[0] | {"why": None}, before[1] | {"why": None}, before[2]]


def test_a_damaged_release_is_named_and_what_is_left_of_it_is_shown(job):
    before = heads(job, "stripes")
    (job.workspace / "releases/000003/report.json").unlink()
    (job.workspace / "releases/000005/report.json").write_text("{")
    (job.workspace / "releases/000008/state.json").write_text("{")
    found = happened(job.cli("history"))
    assert [found[number] for number in "23458"] == [
        "no changes",
        "report.json is missing",
        "no changes",
        "report.json is damaged",
        "state.json is damaged",
    ]
    assert heads(job, "stripes") == before


def test_it_writes_nothing_and_imports_no_torch(job):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in job.root.rglob("*")}

    before = snapshot()
    script = "import sys; from jtp_dist.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert happened(process([sys.executable, "-c", script, "history", job.manifest])) == HAPPENED
    assert snapshot() == before


def test_a_workspace_without_a_release_says_so_and_is_not_created(tmp_path):
    job = Job(tmp_path, 0)
    result = job.cli("history")
    assert (result.status, "has no release yet" in result.stderr, job.workspace.exists()) == (2, True, False)


def test_figures_of_format_1_are_marked_until_a_run_has_measured_them_for_the_library(tmp_path):
    with tarfile.open(FIXTURES / "workspace-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    manifest = tmp_path / "tags.yaml"
    result = cli("history", manifest)
    assert happened(result) == {"1": "2 promoted"}
    assert "* it has no head yet" in result.stdout and "A * marks" in result.stdout
    report = cli(manifest, "--json", "--tags", "stripes").json
    (head,) = cli("history", manifest, "--json").json["tags"]["blue_square"]
    assert (head["release"], head["in_library"], head["why"]) == (1, True, "it has no head yet")
    assert head["precision"] == report["tags"]["blue_square"]["precision"] < 0.5
