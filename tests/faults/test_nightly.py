"""launch/nightly.sh ends with the job's own status, which torchrun would turn into 1."""

import shlex
import shutil
import signal
import subprocess

import pytest

from tests.faults.driver import Fault
from tests.faults.harness import LAUNCH, errors, has_ended
from tests.support import TAGS, statuses


def test_a_quiet_night_is_status_0_with_one_json_document(night):
    night.job.run()
    result = night.nightly("--json", CUDA_VISIBLE_DEVICES="").wait()
    assert result.status == 0, result.stderr
    assert statuses(result.json) == dict.fromkeys(TAGS, "unchanged")


def test_a_failed_tag_is_status_1_ends_no_rank_early_and_is_published_once(night):
    start = night.job.root / "start.safetensors"
    start.write_bytes(b"not an extension")
    night.job.change(tags=[*TAGS, {"name": "broken", "positive": TAGS[0], "init_from_file": str(start)}])
    result = night.nightly("--json", ranks=2).wait()
    assert (result.status, night.releases()) == (1, ["000001", "000002"])
    assert statuses(result.json) == dict.fromkeys(TAGS, "promoted") | {"broken": "failed"}
    assert result.json["tags"]["broken"]["part"] is not None  # It failed on a rank, and not in the plan.
    night.assert_undisturbed(exactly=False)


def test_a_bad_manifest_is_status_2_and_gets_one_message_even_with_restarts(night):
    night.job.change(defaults={"max_epoch": 3})
    result = night.nightly(ranks=2).wait()
    assert (result.status, result.stderr.count('unknown key "max_epoch"')) == (2, 1)
    assert "jtp_dist/manifest" not in result.stderr  # The one traceback is torchrun's own.


def test_a_killed_job_is_status_3(night):
    result = night.nightly(ranks=1, fault=Fault("before-rename")).wait()
    assert (night.struck, result.status) == (True, 3)


@pytest.mark.parametrize(("ranks", "name"), [(1, "SIGINT"), (2, "SIGTERM")])
def test_an_overlapping_night_is_status_3_and_so_is_a_signal_which_saves(night, ranks, name):
    first = night.nightly(ranks=ranks, fault=Fault("step", 3, "hold", rank=1 if ranks > 1 else None))
    night.wait_until_struck()
    second = night.nightly(ranks=1).wait()
    assert second.status == 3 and "is busy" in errors(second.stderr)[0]
    started = first.children()
    first.send(signal.Signals[name])
    result = first.wait()
    assert (result.status, len(errors(result.stderr))) == (3, 1)
    assert all(map(has_ended, started))
    assert 3 in night.saved_steps()
    night.recover(exactly=False)


@pytest.mark.parametrize(("variable", "value"), [("JTP_DIST_RANKS", "0"), ("JTP_DIST_RESTARTS", "often")])
def test_a_bad_setting_is_status_2(night, variable, value):
    result = night.nightly(ranks=1, **{variable: value}).wait()
    assert result.status == 2 and f'{variable} is "{value}"' in errors(result.stderr)[0]


def test_the_cron_line_prints_only_after_a_failure(night):
    night.job.run()
    line = (LAUNCH / "nightly.cron").read_text().splitlines()[-1].split(maxsplit=5)[5]
    assert "%" not in line  # cron reads it as a line break.
    line = line.replace("/opt/jtp_dist/launch", shlex.quote(str(LAUNCH))).replace("/srv/tags", str(night.job.root))
    environment = night.environment_of_scripts() | {"JTP_DIST_RANKS": "1"}
    assert subprocess.check_output(["/bin/sh", "-c", line], env=environment, text=True) == ""
    shutil.rmtree(night.job.pictures)
    mail = subprocess.check_output(["/bin/sh", "-c", line], env=environment, text=True)
    assert "status 2" in mail and str(night.job.pictures) in errors(mail)[0]
