import errno
import os
import time

import pytest

from jtp_dist.images import decoder
from jtp_dist.maintenance import doctor
from jtp_dist.model.synthetic import DEMO
from tests.gpu.conftest import ON_CPU
from tests.gpu.fake_cuda import TritonRagged
from tests.support import Job, cli


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(doctor, "LEAST_SECONDS", 0)
    monkeypatch.setattr(doctor, "DISK_BYTES", 1)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, 4, cache={"max_seqlen": 64, "batch": 2})


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr("jtp_dist.maintenance.doctor.rehearse", lambda *_: None)


def states(result):
    return {check["check"]: check["state"] for check in result.json["checks"] if check["state"] != "ok"}


@pytest.mark.slow
def test_without_a_manifest_a_trial_job_is_examined_and_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "TRIAL_SIZES", DEMO)
    monkeypatch.setattr(doctor, "TRIAL_IMAGE", (64, 48))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = cli("doctor", *ON_CPU)
    assert result.status == 0, result.stdout
    assert "Extraction is bound by" in result.stdout and not list(tmp_path.glob("jtp-dist-*"))


@pytest.mark.slow
def test_a_wrong_kernel_and_a_missing_compiler_are_warnings_unless_triton_is_demanded(job, node, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(TritonRagged, "pool", lambda self, p: 1.1 * super(TritonRagged, self).pool(p))
    result = job.cli("doctor", "--json")
    assert (result.status, states(result), node.faults) == (0, {"compiler": "warning", "training": "warning"}, [])
    assert "2 × Fake GPU of 80 GiB" in result.json["checks"][0]["text"] and "off plain PyTorch" in result.stderr
    result = job.cli("doctor", "--json", "--set", "train.backend=triton")
    assert (result.status, states(result)["training"]) == (2, "failed")


def test_an_old_driver_fails_and_the_disk_is_still_checked(job, node):
    node.error = "The NVIDIA driver on your system is too old (found version 12040)."
    result = job.cli("doctor", "--json")
    skipped = dict.fromkeys(["compiler", "training", "trunk"], "skipped")
    assert (result.status, states(result)) == (2, {"device": "failed"} | skipped)


def test_a_disk_without_links_fails(job, monkeypatch):
    def symlink(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "symlink", symlink)
    result = job.cli("doctor", *ON_CPU)
    assert result.status == 2 and "has no symbolic links" in result.stdout and "Failed: workspace." in result.stdout


@pytest.mark.parametrize(("bound", "module", "name"), [("decoding", decoder, "decode"), ("disk", os, "fsync")])
def test_the_slowest_step_is_named(job, no_training, monkeypatch, bound, module, name):
    clock, call, delays = time.perf_counter, getattr(module, name), []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(delays))
    monkeypatch.setattr(module, name, lambda *args: delays.append(1e6) or call(*args))
    assert job.cli("doctor", "--json", *ON_CPU).json["bound_by"] == bound


def test_the_cores_that_keep_a_gpu_busy_are_counted(job, node, no_training, monkeypatch):
    time_decoding = doctor.time_decoding
    monkeypatch.setattr(doctor, "time_decoding", lambda *args: (time_decoding(*args)[0], 0.145))
    monkeypatch.setattr(doctor, "time_trunk", lambda *_: 1 / 370)
    assert job.cli("doctor", "--json").json["cores_for_each_gpu"] == 54
    assert "decoding needs 54 cores for each GPU" in job.cli("doctor").stdout


def test_a_bad_image_is_named_and_the_others_are_measured(job, no_training):
    (job.pictures / "0001.png").write_bytes(b"<html>")
    result = job.cli("doctor", "--json", *ON_CPU)
    assert (result.status, states(result)) == (0, {"decoding": "warning"}) and "0001.png" in result.stderr
