"""`predict --write captions`, and the record that keeps written tags from becoming labels."""

import os
import shutil
import stat
import tarfile

import pytest

import jtp_dist
from jtp_dist.inference.captions import job as writing
from jtp_dist.library.hashes import Hashes, hash_file
from jtp_dist.library.written import set_aside_written_tags
from jtp_dist.sources import read_source
from tests.inference.bases import trained_job
from tests.support import Job

EVERY_IMAGE = ("--tags", "stripes", "--threshold", "1e-30")


@pytest.fixture
def job(tmp_path, tmp_path_factory):
    """A trained workspace whose source has two captioned pictures, 0000 and 0001, and a bare one, 0002."""
    trained = trained_job("hydra35", tmp_path_factory.getbasetemp())
    job = Job(tmp_path, 0, **trained.settings | {"model": str(trained.root / trained.settings["model"])})
    shutil.copytree(trained.workspace, job.workspace, symlinks=True, ignore=shutil.ignore_patterns("runs", "plans"))
    job.add(0, ["red_circle"])
    job.add(1, ["stripes"])
    job.add(2, []).with_suffix(".txt").unlink()
    return job


def write(job, *words, folder=None, status=0):
    result = job.cli("predict", folder or job.pictures, "--write", "captions", "--json", *EVERY_IMAGE, *words)
    assert result.status == status, result.stderr
    return result.json


def captions(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.txt")}


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def labels(job):
    """Each picture's labels and unknown labels, as the next plan gets them."""
    listing = read_source(jtp_dist.load_manifest(job.manifest).sources[0], [], job.root)
    hashed = Hashes(job.workspace / "hashes").identify(listing)
    set_aside_written_tags(listing, hashed, job.workspace / "written")
    return {entry.path: (entry.labels, entry.unknown) for entry in listing.entries}


def test_tags_are_added_once_and_missing_captions_are_made(job):
    (job.pictures / "0000.txt").chmod(0o640)
    done = write(job)
    assert (done["extended"], done["created"], done["unchanged"], done["tags_added"]) == (1, 1, 1, 2)
    assert captions(job.pictures) == {
        "0000.txt": "drawing, red_circle, stripes",
        "0001.txt": "drawing, stripes",
        "0002.txt": "stripes",
    }
    assert stat.S_IMODE((job.pictures / "0000.txt").stat().st_mode) == 0o640
    before = snapshot(job.root)
    assert len(os.listdir(job.pictures)) == 6
    assert write(job)["unchanged"] == 3
    assert [
        path
        for path, file in snapshot(job.root).items()
        if before.get(path) != file and path.suffix != ".lock" and "hashes" not in path.parts
    ] == []


def test_a_dry_run_shows_the_changes_and_makes_none(job):
    before = snapshot(job.pictures)
    result = job.cli("predict", job.pictures, "--write", "captions", "--dry-run", *EVERY_IMAGE)
    assert result.stdout.splitlines()[:2] == [f"{job.pictures}/{name}.txt: + stripes" for name in ("0000", "0002")]
    assert "2 tags would be added" in result.stdout
    assert snapshot(job.pictures) == before
    assert not (job.workspace / "written").exists()


def test_out_gets_whole_captions_which_are_still_ours_when_copied_back(job):
    (job.pictures / "sub").mkdir()
    (job.pictures / "0002.png").rename(job.pictures / "sub/0002.png")
    before = snapshot(job.pictures)
    write(job, "--out", job.root / "out")
    assert snapshot(job.pictures) == before
    assert captions(job.root / "out") == {
        "0000.txt": "drawing, red_circle, stripes",
        "0001.txt": "drawing, stripes",
        "sub/0002.txt": "stripes",
    }
    assert write(job, "--dry-run")["tags_added"] == 2
    shutil.copytree(job.root / "out", job.pictures, dirs_exist_ok=True)
    assert labels(job)["sub/0002.png"] == (None, ("stripes",))


def test_written_tags_stay_unknown_after_a_move_an_edit_and_a_new_label(job):
    write(job)
    assert labels(job) == {
        "0000.png": (("drawing", "red_circle"), ("stripes",)),
        "0001.png": (("drawing", "stripes"), ()),
        "0002.png": (None, ("stripes",)),
    }
    for suffix in (".png", ".txt"):
        (job.pictures / f"0000{suffix}").rename(job.pictures / f"moved{suffix}")
    (job.pictures / "0002.png").unlink()
    job.add(9).rename(job.pictures / "0002.webp")
    (job.pictures / "0002.txt").write_text("Snow, Stripes")
    assert labels(job)["moved.png"] == (("drawing", "red_circle"), ("stripes",))
    assert labels(job)["0002.webp"] == (("snow",), ("stripes",))


def test_tagging_a_copy_leaves_the_users_own_label(job):
    (job.root / "library").mkdir()
    shutil.copy(job.pictures / "0001.png", job.root / "library")
    shutil.copy(job.pictures / "0001.png", job.pictures / "copy.png")
    write(job, folder=job.root / "library")
    write(job)
    assert labels(job)["0001.png"] == (("drawing", "stripes"), ())
    assert labels(job)["copy.png"] == (None, ("stripes",))


def test_a_label_in_another_sidecar_stays_a_label(job):
    (job.pictures / "0002.png.json").write_text('{"tags": ["stripes", "snow"]}')
    job.add(3).with_suffix(".txt").unlink()
    (job.pictures / "0003.json").write_text('{"caption": "fox, snow"}')
    (refused,) = write(job, status=1)["refused"]
    assert "would hide" in refused["reason"]
    assert (job.pictures / "0002.txt").read_text() == "stripes"
    assert labels(job)["0002.png"] == (("stripes", "snow"), ())
    assert labels(job)["0003.png"] == (("fox", "snow"), ())


def test_a_tag_that_the_user_removed_or_denied_is_not_written(job):
    image = hash_file(job.pictures / "0002.png")
    (job.root / "tags.corrections.csv").write_text(f"tag,path,label,image\nstripes,elsewhere.png,0,{image}\n")
    assert write(job)["denied"] == 1
    (job.pictures / "0000.txt").unlink()
    (job.pictures / "0000.png").rename(job.pictures / "moved.png")
    (job.pictures / "moved.txt").write_text("drawing, red_circle")
    assert write(job)["removed_before"] == 1
    assert labels(job)["moved.png"] == (("drawing", "red_circle"), ())
    assert write(job, "--restore")["changes"] == [{"caption": str(job.pictures / "moved.txt"), "tags": ["stripes"]}]
    assert not (job.pictures / "0002.txt").exists()


@pytest.mark.parametrize("is_written", [False, True])
def test_a_run_that_dies_at_a_caption_leaks_no_label_and_the_next_one_finishes(job, monkeypatch, is_written):
    replace = writing._replace

    def die(change):
        if is_written:
            replace(change)
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(writing, "_replace", die)
        write(job, status=3)
    assert ("stripes" in (job.pictures / "0000.txt").read_text()) == is_written
    assert labels(job)["0000.png"][0] == ("drawing", "red_circle")
    write(job)
    assert labels(job)["0002.png"] == (None, ("stripes",))


def test_a_caption_that_is_edited_during_the_write_keeps_the_edit(job, monkeypatch):
    replace = writing._replace
    monkeypatch.setattr(writing, "_replace", lambda change: change.target.write_text("stripes") and replace(change))
    assert len(write(job, status=1)["refused"]) == 2
    assert labels(job)["0000.png"] == (("stripes",), ())


def test_awkward_pictures_are_tagged_safely_or_named(job):
    shutil.copy(job.pictures / "0001.png", job.pictures / "0002.jpg")  # Two pictures with one stem and no caption.
    shutil.copy(job.pictures / "0001.png", job.pictures / "0001.jpg")  # Two with one caption.
    (job.pictures / "0000.txt").rename(job.root / "original")
    (job.pictures / "0000.txt").symlink_to(job.root / "original")
    job.add(3).with_suffix(".txt").write_bytes(b"PK\x03\x04 a workbook")
    refused = [os.path.basename(image["path"]) for image in write(job, status=1)["refused"]]
    assert refused == ["0001.jpg", "0001.png", "0003.png"]
    assert (job.root / "original").read_text() == "drawing, red_circle"
    assert {"0002.png.txt", "0002.jpg.txt"} < captions(job.pictures).keys()
    assert labels(job)["0002.png"] == (None, ("stripes",))


def test_a_detectors_annotations_are_left_alone_and_out_starts_afresh(job):
    (job.pictures / "0000.txt").write_text("0 0.5 0.5 0.2 0.3\n")
    (job.pictures / "0001.txt").write_text("")  # A picture without boxes.
    before = snapshot(job.pictures)
    boxes = job.pictures.rename(job.root / "boxes")
    job.change(sources=[{"kind": "demo"}])
    assert len(write(job, folder=boxes, status=1)["refused"]) == 3
    write(job, "--out", job.root / "out", folder=boxes)
    assert captions(job.root / "out") == {f"000{number}.txt": "stripes" for number in range(3)}
    assert snapshot(boxes.rename(job.pictures)) == before


def test_a_source_of_sentences_keeps_its_labels_and_out_gets_the_tags(job):
    sentences = {f"000{number}.txt": "A drawing of a circle on a wall." for number in range(3)}
    for name, sentence in sentences.items():
        (job.pictures / name).write_text(sentence)
    job.change(sources=[{"kind": "captions", "path": "pictures"}])
    assert len(write(job, status=1)["refused"]) == 3
    assert captions(job.pictures) == sentences
    write(job, "--out", job.root / "out")
    assert captions(job.root / "out") == {name: f"{sentence}\nstripes" for name, sentence in sentences.items()}
    assert write(job, "--out", job.root / "out")["unchanged"] == 3


def test_pictures_in_a_tar_need_out(job):
    with tarfile.open(job.root / "shard.tar", "w") as tar:
        tar.add(job.pictures / "0000.png", "a/0000.png")
    assert "--out" in write(job, folder=job.root / "shard.tar", status=1)["refused"][0]["reason"]
    write(job, "--out", job.root / "out", folder=job.root / "shard.tar")
    assert captions(job.root / "out") == {"shard.tar/a/0000.txt": "stripes"}


def test_a_damaged_record_stops_the_reading_of_labels(job):
    write(job)
    (record,) = (job.workspace / "written").iterdir()
    record.write_bytes(record.read_bytes()[:-9])
    result = job.cli("plan")
    assert (result.status, f"{record} is damaged" in result.stderr) == (2, True)


def test_the_next_plan_counts_a_written_tag_only_once_a_correction_confirms_it(job):
    def counts():
        tag = job.plan("--tags", "stripes", "--allow-shrink", "--accept-labels")["tags"]["stripes"]
        return [sum(tag[split][kind] for split in ("train", "validation")) for kind in ("positive", "negative")]

    for number in range(3, 40):
        job.add(number)
    job.change(defaults=job.settings["defaults"] | {"validation_samples": 2})
    positives, negatives = counts()
    job.add(40).with_suffix(".txt").unlink()
    write(job, job.pictures / "0002.png", job.pictures / "0040.png", folder=job.pictures / "0000.png")
    assert counts() == [positives, negatives - 1]
    (job.root / "tags.corrections.csv").write_text("tag,path,label\nstripes,pictures/0000.png,1\n")
    assert counts() == [positives + 1, negatives - 1]


def test_evaluate_does_not_measure_a_head_against_its_own_tags(job):
    def measured():
        result = job.cli("evaluate", "--on", job.root / "new/pictures", "--tags", "stripes", "--json")
        assert result.status == 0, result.stderr
        return result.json["releases"][0]["tags"]

    new = Job(job.root / "new", 0)
    for number in range(100, 112):
        new.add(number, ["stripes"] if number % 2 else ["red_circle"])
    new.add(112, []).with_suffix(".txt").unlink()
    before = measured()
    write(job, folder=new.pictures / "0112.png")
    assert measured() == before


def test_python_writes_captions_too(job):
    changes = []
    done = jtp_dist.write_captions(
        job.manifest, job.pictures, tags="stripes", threshold=1e-30, changed=lambda *change: changes.append(change)
    )
    assert (done.created, done.refused) == (1, [])
    assert changes == [(job.pictures / f"{name}.txt", ["stripes"]) for name in ("0000", "0002")]
