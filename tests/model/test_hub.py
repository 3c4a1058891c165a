"""Bases from the Hub, and `init`'s look at them, against a fake Hub on loopback."""

import hashlib
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from jtp_dist.errors import InputError
from jtp_dist.library.draft_manifest import MODEL
from jtp_dist.manifest.load import load_manifest
from jtp_dist.model.bases import jtp3
from jtp_dist.model.hub import HubFile
from jtp_dist.model.synthetic import DEMO, random_base
from jtp_dist.workspace.plans import Plan
from jtp_dist.workspace.releases import ReleaseState
from tests.support import DEFAULTS, Job, cli, rewritten_base, statuses

FIRST, SECOND = "a" * 40, "b" * 40
ADDRESS = "hf://org/repo/models/base.safetensors"
OLD, NEW = (random_base(jtp3.ARCHITECTURE, DEMO, "One title", seed) for seed in (0, 1))
REFUSALS = {"gated": (401, "GatedRepo"), "private": (401, "RepoNotFound"), "moved": (404, "EntryNotFound")}


def pinned(commit):
    return ADDRESS.replace("repo", f"repo@{commit}")


class FakeHub(ThreadingHTTPServer):
    """Serves one file, under any name. `main` is the last of `commits`."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache, self.commits, self.refusal, self.requests = cache, {FIRST: OLD}, None, []


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, revision = self.server, self.path.split("/")[4]
        hub.requests.append((self.command, self.headers["Range"]))
        commit = list(hub.commits)[-1] if revision == "main" else revision
        if hub.refusal == "down":
            return None
        if hub.refusal or commit not in hub.commits:
            status, code = REFUSALS.get(hub.refusal, (hub.refusal, "") if hub.refusal else (404, "RevisionNotFound"))
            return self.answer(status, b"", {"X-Error-Code": code, "X-Repo-Commit": commit})
        content = hub.commits[commit]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.answer(206, content[int(span[1]) : int(span[2]) + 1], headers)
        return self.answer(200, content, headers)

    do_GET = do_HEAD

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def loopback_only(host, *args, resolve=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        pytest.fail(f"a request to {host}")
    return resolve(host, *args, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub(tmp_path / "hub") as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(server.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def job(tmp_path, hub):
    return Job(tmp_path, model=ADDRESS, tags=["stripes"], defaults=DEFAULTS | {"max_epochs": 1})


def planned_base(job, *words):
    return Plan.read(job.workspace / "plans" / job.plan(*words)["plan"] / "plan.json").base


def another_user_downloads_main():
    HubFile.parse(ADDRESS).download()


def forget_the_commit(job):
    """Leave the release as format 1 stored it."""
    state = ReleaseState.read(job.current / "state.json")
    base = state.base.model_copy(update={"address": None, "commit": None})
    assert base.key == state.base.key
    state.model_copy(update={"base": base}).write(job.current / "state.json")


@pytest.mark.parametrize(
    ("address", "parts"),
    [
        ("hf://org/repo/a/b.safetensors", ("model", "org/repo", None, "a/b.safetensors")),
        ("hf://org/repo@v1/b@2", ("model", "org/repo", "v1", "b@2")),
        ("hf://org/repo/a@2/b", ("model", "org/repo", None, "a@2/b")),
        ("hf://models/org/repo@refs/pr/3/b", ("model", "org/repo", "refs/pr/3", "b")),
        ("hf://datasets/org/repo@a%2Fb/c", ("dataset", "org/repo", "a/b", "c")),
    ],
)
def test_addresses(address, parts):
    file = HubFile.parse(address)
    assert file == HubFile(*parts) == HubFile.parse(str(file))


@pytest.mark.parametrize("format_1", [False, True])
def test_an_unpinned_workspace_stays_on_its_commit_until_the_user_moves_it(job, hub, format_1):
    job.run()
    if format_1:
        forget_the_commit(job)
    hub.commits[SECOND] = NEW
    another_user_downloads_main()
    assert job.cli("verify").status == 0
    result = job.cli("run", "--json")
    assert statuses(result.json) == {"stripes": "unchanged"}
    assert f"set model: {pinned(SECOND)}" in result.stderr
    assert ReleaseState.read(job.current / "state.json").base.commit == FIRST

    assert planned_base(job, "--set", f"model={pinned(SECOND)}").commit == SECOND
    assert planned_base(job).commit == FIRST  # A preview moves nothing.
    job.change(model=pinned(SECOND))
    assert job.cli("predict", job.pictures / "0000.png").status == 0
    assert job.run()["tags"]["stripes"]["why"] == "the base changed"


def test_stages_download_the_planned_commit(job, hub):
    plan = job.plan()["plan"]
    hub.commits[SECOND] = NEW
    shutil.rmtree(hub.cache)
    assert job.cli("extract", "--plan", plan, "--part", 0).status == 0
    assert [path.name for path in hub.cache.glob("*/snapshots/*")] == [FIRST]
    assert planned_base(job).commit == FIRST


def test_a_format_1_workspace_whose_base_is_no_longer_cached_refuses_other_weights(job, hub):
    job.run()
    forget_the_commit(job)
    shutil.rmtree(hub.cache)
    hub.commits[SECOND] = NEW
    result = job.cli("run")
    assert (result.status, pinned(SECOND) in result.stderr) == (2, True)
    assert planned_base(job, "--set", f"model={pinned(FIRST)}").commit == FIRST


def test_a_commit_that_leaves_the_file_alone_is_not_mentioned(job, hub):
    job.plan()
    hub.commits[SECOND] = OLD
    assert "newer" not in job.cli("plan").stderr


def test_a_cached_pinned_base_takes_no_request(job, hub):
    job.change(model=pinned(FIRST))
    job.plan()
    hub.requests.clear()
    job.plan()
    assert hub.requests == []


@pytest.mark.parametrize("refusal", ["down", *REFUSALS])
@pytest.mark.parametrize("new_workspace", [False, True])
def test_a_cached_base_is_used_when_the_hub_does_not_give_it(job, hub, refusal, new_workspace):
    job.plan()
    hub.commits[SECOND], hub.refusal = NEW, refusal
    if refusal == "moved":  # The library's cache then remembers that `main` lacks the file.
        with pytest.raises(Exception, match="has no file"):
            another_user_downloads_main()
    if new_workspace:
        shutil.rmtree(job.workspace)
    result = job.cli("plan")
    assert (result.status, pinned(FIRST) in result.stderr) == (0, True)


@pytest.mark.parametrize("refusal", ["gated", "private"])
def test_a_repository_that_needs_a_login_says_so(job, hub, refusal):
    hub.refusal = refusal
    result = job.cli("plan")
    assert (result.status, refusal in result.stderr, "hf auth login" in result.stderr) == (2, True, True)


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (403, "answers 403 (Forbidden). Check the token's permissions"),
        (429, "answers 429 (Too Many Requests). Wait"),
        (503, "answers 503 (Service Unavailable). Try again later"),
        ("down", "failed (Server disconnected"),
        ("offline", "HF_HUB_OFFLINE"),
        ("cache", "Set HF_HUB_CACHE"),
    ],
)
def test_a_failed_download_names_its_true_cause(hub, monkeypatch, cause, message):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The library retries with pauses.
    if cause == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif cause == "cache":
        hub.cache.touch()
    else:
        hub.refusal = cause
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        HubFile.parse(ADDRESS).download()
    assert "your connection" not in str(raised.value)


def test_a_mistyped_revision_does_not_get_another_cached_one(job):
    job.plan()
    result = job.cli("plan", "--set", f"model={pinned('v9')}")
    assert (result.status, "has no revision v9" in result.stderr) == (2, True)


def init(job, *words):
    result = cli("init", job.pictures, *words)
    assert result.status == 0, result.stderr
    job.manifest.write_text(result.stdout)
    manifest = load_manifest(job.manifest)
    return manifest.model, {tag.name for tag in manifest.tags}, result


WITH_STRIPES = rewritten_base(OLD, ["stripes general", *(f"other_{n}" for n in range(DEMO.tags - 1))])
NOT_BUILT_IN = {"drawing", "red_circle", "blue_square"}


def test_init_pins_the_base_and_leaves_out_its_tags_without_downloading_it(job, hub):
    hub.commits = {HubFile.parse(MODEL).revision: WITH_STRIPES, SECOND: WITH_STRIPES}
    for words, expected in (((), MODEL), (("--model", ADDRESS), pinned(SECOND))):
        model, tags, result = init(job, *words)
        assert (model, tags) == (expected, NOT_BUILT_IN) and "warning" not in result.stderr
        assert "1 label(s) that the base has built in" in result.stdout and "# - stripes" in result.stdout
    assert ("GET", None) not in hub.requests and not hub.cache.exists()


def test_init_reads_a_local_or_a_cached_base(job, hub):
    hub.commits = {FIRST: WITH_STRIPES}
    another_user_downloads_main()
    hub.refusal = "down"
    path = job.root / "my base: #1.safetensors"
    path.write_bytes(WITH_STRIPES)
    for given, expected in ((path, str(path)), (pinned(FIRST), pinned(FIRST)), (ADDRESS, pinned(FIRST))):
        assert init(job, "--model", given)[:2] == (expected, NOT_BUILT_IN)
    assert init(job, "--model", "builtin:demo")[:2] == ("builtin:demo", {"stripes", *NOT_BUILT_IN})


@pytest.mark.parametrize("words", [(), ("--model", ADDRESS), ("--model", "absent.safetensors")])
def test_init_says_when_it_cannot_read_the_base(job, hub, words):
    hub.refusal = "down"
    _, tags, result = init(job, *words)
    assert "stripes" in tags
    assert "# The base's built-in tags could not be read" in result.stdout and "could not be read" in result.stderr
    assert ("not pinned" in result.stdout) == (ADDRESS in words)


def test_the_examples_pin_their_bases():
    root = Path(__file__).parents[2]
    texts = [path.read_text() for path in (*root.glob("manifests/*.yaml"), *root.glob("docs/*.md"), root / "README.md")]
    addresses = re.findall(r"hf://RedRocket/[\w@./-]+", "\n".join([MODEL, *texts]))
    assert all(HubFile.parse(address).is_pinned for address in addresses), addresses
