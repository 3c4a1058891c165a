import shutil

import numpy as np
import pytest
import torch

from jtp_dist.inference import verify
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime import compute
from jtp_dist.storage import spreadsheet, tensorfile
from tests.support import FIXTURES, Job

RED, RED_V1 = "extensions/red_circle.safetensors", "extensions-v1/red_circle.safetensors"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("verify"), tags=["red_circle", {"name": "-_-", "positive": "stripes"}])
    job.run()
    return job


@pytest.fixture
def job(trained, tmp_path):
    """The trained job, whose release and images are put back afterwards."""
    folders = {"release": trained.current.resolve(), "pictures": trained.pictures}
    for name, folder in folders.items():
        shutil.copytree(folder, tmp_path / name)
    yield trained
    for name, folder in folders.items():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.move(tmp_path / name, folder)


def tamper(path, change):
    arrays, metadata = tensorfile.loads(path.read_bytes())
    change(arrays, metadata)
    path.write_bytes(tensorfile.dumps(arrays, metadata, bf16=set(arrays) - {"validation"}))


def scores(job):
    return spreadsheet.loads((job.current / "scores.csv").read_bytes(), for_people=True)[1:]


def change_scores(job, change):
    rows = [(tag, path, label, change(tag, path, float(logit))) for tag, path, label, logit in scores(job)]
    (job.current / "scores.csv").write_bytes(
        spreadsheet.dumps([("tag", "path", "label", "logit"), *rows], for_people=True)
    )


def faults(result):
    return {name: " ".join(file["faults"]) for name, file in result.json["files"].items() if file["faults"]}


def test_a_sound_release_passes_with_one_pass_over_each_image(job, monkeypatch):
    seen, forward = [], Trunk.__call__
    monkeypatch.setattr(Trunk, "__call__", lambda self, images: seen.extend(images) or forward(self, images))
    shutil.rmtree(job.workspace / "cache")
    result = job.cli("verify", "--json")
    assert result.status == 0, result.stdout
    assert [file["tag"] for file in result.json["files"].values()] == ["red_circle", "-_-"] * 2
    assert len(seen) == result.json["images"] == len({path for _, path, _, _ in scores(job)}) < len(scores(job))
    assert 0 < result.json["largest_difference"] < 0.05
    assert f"{result.json['largest_difference']:.6f}" in job.cli("verify").stdout


@pytest.mark.parametrize(("extracted", "verified"), [("bf16", "fp32"), ("fp32", "bf16")])
def test_a_sound_release_passes_on_a_device_that_rounds_otherwise(tmp_path, monkeypatch, extracted, verified):
    def prefer(name):
        monkeypatch.setattr(compute, "choose_dtype", lambda *_: compute.DTYPES[name])

    job = Job(tmp_path, tags=["blue_square"], cache={"max_seqlen": 64, "bits": 16})
    prefer(extracted)
    job.run("--set", "defaults.solve=true")
    same = job.cli("verify", "--json").json
    assert (same["ok"], same["other_type"]) == (True, [])
    # Rounding passes the real tolerance too rarely for a test. Take the tightest that the release meets in its type.
    monkeypatch.setitem(verify.TOLERANCES, 16, verify.Tolerance(each=0, mean=1))
    apart = job.cli("verify", "--json").json["beyond"]
    tightest = max(abs(one["computed"] - one["recorded"]) / (1 + abs(one["recorded"])) for one in apart)
    monkeypatch.setitem(verify.TOLERANCES, 16, verify.Tolerance(each=tightest + 1e-5, mean=1))
    prefer(verified)
    other = job.cli("verify", "--json").json
    assert other["ok"]
    assert 0 < len(other["other_type"]) <= other["images"]


@pytest.fixture
def overflowing_fp16(monkeypatch):
    """A device that extracts in fp16, where every third image overflows. It lists whether each pass was in fp16."""
    passes, build, forward = [], Trunk.__init__, Trunk.__call__

    def built(self, weights, dtype):
        build(self, weights, torch.float32)
        self.is_fp16 = dtype == torch.float16

    def run(self, images):
        passes.append(self.is_fp16)
        return forward(self, images) * (np.inf if self.is_fp16 and sum(passes) % 3 == 0 else 1)

    monkeypatch.setattr(compute, "choose_trunk_dtype", lambda _: torch.float16)
    monkeypatch.setattr(Trunk, "__init__", built)
    monkeypatch.setattr(Trunk, "__call__", run)
    return passes


def test_a_device_that_extracts_in_fp16_verifies_in_it_and_repeats_an_overflow_in_float32(job, overflowing_fp16):
    found = job.cli("verify", "--json").json
    assert found["ok"]
    assert (sum(overflowing_fp16), overflowing_fp16[:4]) == (found["images"], [True, True, True, False])


@pytest.mark.parametrize("bits", [8, 4])
def test_a_narrow_cache_passes_at_its_tolerance_which_hides_no_tampering(tmp_path, monkeypatch, bits):
    # On some CPUs a bf16 trunk rounds a batch otherwise than one image, which changes that image's codes.
    monkeypatch.setattr(compute, "choose_dtype", lambda *_: torch.float32)
    job = Job(tmp_path, tags=["red_circle"], cache={"max_seqlen": 64, "bits": bits})
    job.run("--set", "defaults.solve=true")
    job.change(cache={"max_seqlen": 64})  # The head's own width counts, and not the manifest's.
    result = job.cli("verify")
    assert result.status == 0, result.stdout
    assert f"Scores from {bits}-bit features may differ by {verify.TOLERANCES[bits].each}" in result.stdout
    if bits == 4:  # A logit that is off is tried again on features rounded as the cache's, which brings it nearer.
        unrounded = job.cli("verify", "--json").json["largest_difference"]
        with monkeypatch.context() as patch:
            patch.setitem(verify.TOLERANCES, bits, verify.Tolerance(each=0.02, mean=1))
            assert job.cli("verify", "--json").json["largest_difference"] < unrounded / 2
    tamper(job.current / RED, lambda arrays, _: arrays.update({"attn_pool.q": arrays["attn_pool.q"] * 1.01}))
    assert faults(job.cli("verify", "--json")) == {RED: "its weights are not those of its checkpoint"}
    shift = 1.5 * verify.TOLERANCES[bits].mean
    change_scores(job, lambda _, __, logit: logit - np.sign(logit) * shift * (1 + abs(logit)))
    assert "logits are off" in faults(job.cli("verify", "--json"))[RED_V1]


def test_a_hydra_release_has_only_v2_files_and_passes(tmp_path):
    job = Job(tmp_path, model=str(FIXTURES / "reference/hydra35/base.safetensors"), tags=["red_circle"])
    job.run()
    result = job.cli("verify", "--json")
    assert (result.status, list(result.json["files"])) == (0, [RED])


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        (RED, lambda arrays, _: arrays.update({"attn_pool.q": arrays["attn_pool.q"] / 8}), "logits are off"),
        (RED_V1, lambda arrays, _: arrays.update({"out_proj.weight": -arrays["out_proj.weight"]}), "logits are off"),
        (RED, lambda arrays, _: arrays["head.proj.weight"].fill(np.nan), "logits are off"),
        (RED, lambda arrays, _: arrays.update({"attn_pool.q": arrays["attn_pool.q"] * 1.01}), "its weights are not"),
        (RED, lambda arrays, _: arrays.update(extra=np.zeros(1, np.float32)), "a client would not load it"),
        (RED, lambda _, metadata: metadata.update({"classifier.model": "another"}), "classifier.model"),
        (RED, lambda _, metadata: metadata.update({"classifier.label": "fox"}), "'fox' as its label"),
        (RED_V1, lambda arrays, _: arrays["validation"].fill(1), "validation table"),
    ],
)
def test_a_tampered_file_fails_and_is_the_only_one_named(job, name, change, fault):
    tamper(job.current / name, change)
    result = job.cli("verify", "--json")
    assert (result.status, list(faults(result))) == (1, [name])
    assert fault in faults(result)[name]
    assert "NaN" not in result.stdout


def test_missing_cut_and_stray_files_fail_and_hidden_ones_do_not(job):
    (job.current / RED).rename(job.current / "extensions/copy.safetensors")
    (job.current / "extensions/._red_circle.safetensors").write_bytes(b"left by a Mac")
    (job.current / RED_V1).write_bytes((job.current / RED_V1).read_bytes()[:-9])
    result = job.cli("verify", "--json")
    assert (result.status, set(faults(result))) == (1, {RED, RED_V1, "extensions/copy.safetensors"})
    assert "3 of 5 files FAILED" in job.cli("verify").stdout


def test_a_decision_that_flips_within_the_tolerance_is_only_listed(job):
    _, path, _, logit = max((row for row in scores(job) if row[0] == "red_circle"), key=lambda row: float(row[3]))
    threshold = 1 / (1 + np.exp(-1.02 * float(logit)))
    (job.current / "calibration.csv").write_text(f"tag,threshold,cti\nred_circle,{threshold},1\n")
    change_scores(job, lambda _, __, logit: 1.04 * logit)
    result = job.cli("verify", "--json", "--tags", "red_circle")
    assert result.status == 0
    assert (RED, path) in [(flip["file"], flip["path"]) for flip in result.json["flipped"]]


def test_images_that_are_gone_or_changed_are_listed_and_not_compared(job):
    gone, changed = sorted({path for _, path, _, _ in scores(job)})[:2]
    shutil.move(gone, changed)
    result = job.cli("verify", "--json")
    assert (result.status, [image["path"] for image in result.json["gone"]]) == (0, [gone, changed])


def test_a_release_does_not_pass_without_any_image_or_without_its_scores(job):
    shutil.rmtree(job.pictures)
    result = job.cli("verify")
    assert result.status == 2
    assert "Mount their disk" in result.stderr
    (job.current / "scores.csv").write_text("tag,path,label,logit\nred_circle,a")
    result = job.cli("verify")
    assert result.status == 2
    assert "scores.csv is lost or damaged" in result.stderr
