"""Whole commands on the second GPU of a fake node, beside the same commands on the CPU."""

import csv
import io
import shutil
from collections import Counter

import pytest
import torch

from jtp_dist.errors import Stopped
from jtp_dist.features.store import FeatureStore
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import stop
from jtp_dist.training.solve import LogisticSolve
from jtp_dist.training.steps import optim
from tests.faults.harness import Heads
from tests.gpu.conftest import ON_CPU, ON_GPU, TAGS, new_process_on_a_node
from tests.support import DEFAULT_TRAINING, FIXTURES, Job, statuses

pytestmark = pytest.mark.slow

ECC_ERROR = "CUDA error: uncorrectable ECC error encountered\nFor debugging consider..."
HYDRA = str(FIXTURES / "reference" / "hydra35" / "base.safetensors")


def warnings(result):
    return [line for line in result.stderr.splitlines() if line.startswith("warning")]


def assert_clean(node, result, expected_warnings=()):
    assert (result.status, node.faults) == (0, []), result.stderr
    assert warnings(result) == list(expected_warnings)
    assert node.used == {1}


@pytest.fixture(scope="module", params=[("builtin:demo", 16), (HYDRA, 4)], ids=["jtp3", "hydra35"])
def first_run(request, tmp_path_factory):
    """The default training in bf16, from images to a release."""
    model, bits = request.param
    settings = {"model": model, "cache": {"max_seqlen": 64, "bits": bits}, "tags": TAGS}
    job = Job(tmp_path_factory.mktemp("gpu"), 60, defaults=DEFAULT_TRAINING | {"max_epochs": 1}, **settings)
    with new_process_on_a_node() as node:
        return job, node, job.cli("run", *ON_GPU)


def test_a_run_publishes_heads_that_a_cpu_verifies(first_run):
    job, node, result = first_run
    assert_clean(node, result)
    assert set(statuses(job.report()).values()) == {"promoted"}
    assert node.replays > node.recordings > 0
    assert node.streams == 1
    verified = job.cli("verify", *ON_CPU)
    assert verified.status == 0, verified.stdout


def test_predict_gives_the_cpus_probabilities(first_run):
    job, *_ = first_run
    images = sorted(job.pictures.glob("*.png"))[:4]

    def probabilities(result):
        return [float(row["probability"]) for row in csv.DictReader(io.StringIO(result.stdout))]

    with new_process_on_a_node() as node:
        result = job.cli("predict", *images, "--built-in", *ON_GPU)
    on_the_cpu = job.cli("predict", *images, "--built-in", *ON_CPU)
    assert_clean(node, result, warnings(on_the_cpu))
    wanted = probabilities(on_the_cpu)
    assert len(wanted) >= 8 and probabilities(result) == pytest.approx(wanted, abs=0.05)


def test_scan_lists_what_it_lists_on_a_cpu(first_run):
    job, *_ = first_run

    def listed():
        files = sorted(job.workspace.glob("scans/*/*.csv"))
        rows = [row for file in files for row in csv.DictReader(io.StringIO(file.read_text("utf-8-sig")))]
        return {(row["tag"], row["path"]) for row in rows}

    job.add(100, ["stripes"]).with_suffix(".txt").write_text("drawing")
    with new_process_on_a_node() as node:
        assert_clean(node, job.cli("scan", *ON_GPU))
    found = listed()
    assert job.cli("scan", *ON_CPU).status == 0
    assert found and found == listed()


def test_a_streamed_run_that_is_stopped_and_resumed_gives_the_cpus_heads(job, monkeypatch):
    job.change(train={"memory": "64KiB"})
    monkeypatch.setattr(
        "jtp_dist.features.scorer._SCORED_AT_ONCE", 8
    )  # Twice so many images are held, whatever the budget.
    with new_process_on_a_node() as node, monkeypatch.context() as patch:

        def check():
            if node.replays == 4:
                raise Stopped("stopped")

        patch.setattr(stop, "check", check)
        assert job.cli("run", *ON_GPU).status == 3
    assert list(job.workspace.glob("runs/*/*/last.safetensors")) and not node.faults
    with new_process_on_a_node() as node:
        result = job.cli("run", *ON_GPU)
    assert_clean(node, result)
    assert "streams its features" in result.stderr
    assert Heads.of(job).logits == job.wanted


def test_tags_that_step_in_turn_share_a_graph(job, node, monkeypatch):
    monkeypatch.setattr("jtp_dist.training.steps.stepper._TOGETHER", 1)
    assert_clean(node, job.cli("run", *ON_GPU))
    assert node.recordings == 1
    assert Heads.of(job).logits == job.wanted


def test_solves_in_batches_of_tags_on_held_codes_give_the_cpus_heads(tmp_path, monkeypatch):
    monkeypatch.setattr("jtp_dist.training.task._DRAWN", 40)
    monkeypatch.setattr("jtp_dist.training.task._DRAWN_PER_POSITIVE", 0)
    job = Job(tmp_path / "cpu", 150, defaults={"force": True, "precision": "fp32"})
    job.run("--no-train", *ON_CPU)
    on_gpu = job.copy(tmp_path / "gpu")
    job.run(*ON_CPU)
    reads, read = Counter(), FeatureStore.read
    monkeypatch.setattr(FeatureStore, "read", lambda store, image: reads.update([image]) or read(store, image))
    shapes, solve = [], LogisticSolve.__init__
    monkeypatch.setattr(
        LogisticSolve, "__init__", lambda self, x, *rest: shapes.append(len(x)) or solve(self, x, *rest)
    )
    with new_process_on_a_node() as node:
        assert_clean(node, on_gpu.cli("run", *ON_GPU))
    assert set(reads.values()) == {1} and max(shapes) == 3
    assert Heads.of(on_gpu).logits == pytest.approx(Heads.of(job).logits, rel=0.03, abs=0.03)


def test_a_failed_recording_is_announced_and_leaves_the_main_stream_current(job, node, monkeypatch):
    update = optim.update
    monkeypatch.setattr(
        optim, "update", lambda state, *args, **kwargs: (state[1].sum().item(), update(state, *args, **kwargs))
    )
    result = job.cli("run", *ON_GPU)
    assert result.status == 0 and "launched one by one" in result.stderr
    assert node.thread.stream is None and node.replays == 0
    assert Heads.of(job).logits == job.wanted


def test_a_gpu_that_breaks_stops_the_run_and_fails_no_tag(job, monkeypatch):
    with new_process_on_a_node() as node, monkeypatch.context() as patch:

        def check():
            if node.replays == 4:
                node.error = ECC_ERROR

        patch.setattr(stop, "check", check)
        result = job.cli("run", *ON_GPU)
    assert result.status == 3 and not job.current.exists()
    assert "has failed: CUDA error: uncorrectable ECC error encountered. Finished work is saved" in result.stderr
    with new_process_on_a_node() as node:
        assert_clean(node, job.cli("run", *ON_GPU))
    assert Heads.of(job).logits == job.wanted


@pytest.mark.parametrize("command", ["run", "predict", "scan", "verify"])
def test_a_gpu_that_breaks_in_the_trunk_stops_any_command_with_a_message(
    extracted, node, monkeypatch, tmp_path, command
):
    def positions(trunk, grid):
        node.error = ECC_ERROR
        node.use()

    job = Job(tmp_path, 0, **extracted[0].settings)
    shutil.copytree(extracted[0].root.with_name("cpu"), tmp_path, symlinks=True, dirs_exist_ok=True)
    new_image = job.add(100, ["stripes"])
    monkeypatch.setattr("jtp_dist.training.rehearsal.rehearse", lambda *_: None)
    monkeypatch.setattr(Trunk, "positions", positions)
    result = job.cli(command, *([new_image] if command == "predict" else []), *ON_GPU)
    assert result.status == 3 and "Traceback" not in result.stderr
    assert "has failed: CUDA error: uncorrectable ECC error encountered. Finished work is saved" in result.stderr


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_driver_that_is_too_old_is_refused_and_the_cpu_is_not_used(tmp_path, node, device):
    job = Job(tmp_path, 40)
    node.error = "The NVIDIA driver on your system is too old (found version 12040)."
    result = job.cli("run", "--device", device)
    assert result.status == 2 and "driver on your system is too old" in result.stderr
    assert not list(job.workspace.rglob("shard.tar"))


def test_a_gpu_that_cannot_train_is_refused_before_it_extracts(tmp_path, node, monkeypatch):
    def update(*_, **__):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(optim, "update", update)
    job = Job(tmp_path, 40)
    result = job.cli("run", *ON_GPU)
    assert result.status == 2 and "cannot train a trial tag" in result.stderr and "NOT_SUPPORTED" in result.stderr
    assert not list(job.workspace.rglob("shard.tar"))


def test_a_t4_extracts_in_fp16_without_flash_attention(tmp_path, node, monkeypatch):
    monkeypatch.setattr("jtp_dist.training.rehearsal.rehearse", lambda *_: None)
    node.capability = (7, 5)
    job = Job(tmp_path, 40)
    assert_clean(node, job.cli("run", "--no-train", *ON_GPU))
    assert str(torch.float16) in (job.workspace / "logs" / "rank-0.log").read_text()
