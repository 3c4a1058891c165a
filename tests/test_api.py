"""The Python interface keeps the promises of docs/python.md."""

import errno
import logging
import os
import resource
import signal
import threading

import pytest

import jtp_dist
from jtp_dist.features.scorer import Scorer
from jtp_dist.storage import files
from tests.support import TAGS, Job


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("trained"))
    job.run()
    return job


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_raises_stopped_and_the_same_call_goes_on(job):
    manifest = jtp_dist.load_manifest(job.manifest)
    job.plan()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**17, limits[1]))
    try:
        with pytest.raises(jtp_dist.Stopped, match="the disk is full at") as raised:
            jtp_dist.run(manifest)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.__cause__.errno == errno.EFBIG
    assert jtp_dist.run(manifest).extensions.keys() == set(TAGS)


@pytest.mark.parametrize(("number", "kind"), [(errno.EIO, jtp_dist.Stopped), (errno.EACCES, jtp_dist.InputError)])
@pytest.mark.parametrize("name", ["run", "read_release", "predict"])
def test_a_system_error_is_raised_as_one_of_ours(trained, monkeypatch, name, number, kind):
    manifest = jtp_dist.load_manifest(trained.manifest)
    monkeypatch.setattr(files, "retried", failing(number))
    with pytest.raises(kind, match=os.strerror(number)):
        getattr(jtp_dist, name)(manifest, *[trained.pictures] * (name == "predict"))


def test_loading_a_manifest_from_a_deleted_folder_raises_one_of_our_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(jtp_dist.JtpDistError):
        jtp_dist.load_manifest("tags.yaml")


def test_an_error_among_the_predictions_is_raised_as_one_of_ours(trained, monkeypatch):
    predictions = jtp_dist.predict(trained.manifest, trained.pictures, tags=TAGS[0])
    next(predictions)
    monkeypatch.setattr(Scorer, "logits", failing(errno.EIO))
    with pytest.raises(jtp_dist.Stopped, match="Input/output error"):
        list(predictions)


def test_an_error_of_the_callers_own_function_is_left_unchanged(trained):
    with pytest.raises(OSError, match="No space"):
        list(jtp_dist.predict(trained.manifest, trained.manifest, unreadable=failing(errno.ENOSPC)))


def test_progress_goes_to_stderr_and_messages_to_the_logger_and_no_handler_is_installed(
    job, capsys, caplog, monkeypatch
):
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a signal handler was installed"))
    caplog.set_level(logging.INFO, "jtp_dist")
    manifest = jtp_dist.load_manifest(job.manifest)
    total = jtp_dist.run(manifest).report.images.total
    list(jtp_dist.predict(manifest, job.pictures))
    stdout, stderr = capsys.readouterr()
    assert f"images extracted: {total} of {total}" in stderr and "images scored: 72 of 72" in stderr
    assert "tags to train" in caplog.text and "tags to train" not in stderr
    assert stdout == "" and logging.getLogger("jtp_dist").handlers == []
    assert not any("refresh" in thread.name for thread in threading.enumerate())
