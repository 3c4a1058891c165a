"""`predict --write captions`, and the record that keeps written tags from becoming labels."""

import os
import shutil
import stat
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jtp_dist
from jtp_dist.inference.captions import ledger
from jtp_dist.library.hashes import hash_file
from jtp_dist.workspace.library import read_library
from tests.inference.bases import copy_of_trained_job, rewrite_metadata
from tests.support import Job, cli

EVERY_IMAGE = ("--tags", "stripes", "--threshold", "1e-30")
NO_IMAGE = ("--threshold", "0.999999999")


@pytest.fixture
def job(tmp_path, tmp_path_factory):
    """A trained workspace whose source has two captioned images, 0000 and 0001, and a bare one, 0002."""
    job = copy_of_trained_job(tmp_path, tmp_path_factory.getbasetemp())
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
    """Each image's labels, as the next plan gets them. None for an unlabelled image."""
    library = read_library(jtp_dist.load_manifest(job.manifest))
    catalog = library.catalog
    return {
        catalog.images.path(image): {label for label in catalog.having if image in catalog.having.any_of([label])}
        or None
        for image in range(len(catalog.images))
    }


def unwrite(job, *words, folder=None):
    result = job.cli("unwrite", folder or job.pictures, "--json", *words)
    assert result.status == 0, result.stderr
    return result.json


def answer(job, *rows):
    (job.root / "tags.corrections.csv").write_text("\n".join(["tag,path,label,image", *rows]))


def alias(job, old, new):
    (job.root / "aliases.csv").write_text(f"antecedent,consequent\n{old},{new}\n")
    job.change(aliases="aliases.csv")


def move(job, old, new):
    for suffix in (".png", ".txt"):
        (job.pictures / f"{old}{suffix}").rename(job.pictures / f"{new}{suffix}")


def error_of_plan(job):
    result = job.cli("plan")
    assert result.status == 2
    return result.stderr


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
    assert len(os.listdir(job.pictures)) == 7
    assert write(job)["unchanged"] == 3
    assert [
        path
        for path, file in snapshot(job.root).items()
        if before.get(path) != file and path.name != "lock" and "hashes" not in path.parts
    ] == []


def test_a_dry_run_shows_the_changes_and_makes_none(job):
    before = snapshot(job.pictures)
    result = job.cli("predict", job.pictures, "--write", "captions", "--dry-run", *EVERY_IMAGE)
    assert result.stdout.splitlines()[:2] == [f"{job.pictures}/{name}.txt: + stripes" for name in ("0000", "0002")]
    assert "2 tags would be added" in result.stdout and "captions would hold:" in result.stdout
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
    assert labels(job)["sub/0002.png"] is None


def test_written_tags_are_no_labels_after_a_move_an_edit_and_a_conversion(job):
    before = labels(job)
    write(job)
    assert labels(job) == before
    move(job, "0000", "moved")
    (job.pictures / "0002.png").unlink()
    job.add(9).rename(job.pictures / "0002.webp")
    (job.pictures / "0002.txt").write_text("Snow, Stripes")
    assert labels(job)["moved.png"] == {"drawing", "red_circle"}
    assert labels(job)["0002.webp"] == {"snow"}


def test_tagging_a_copy_leaves_the_users_own_label(job):
    (job.root / "library").mkdir()
    shutil.copy(job.pictures / "0001.png", job.root / "library")
    (job.root / "library/0001.txt").write_text("drawing")
    write(job, folder=job.root / "library")
    assert captions(job.root / "library")["0001.txt"] == captions(job.pictures)["0001.txt"]
    assert labels(job)["0001.png"] == {"drawing", "stripes"}
    assert unwrite(job)["tags_withdrawn"] == 0
    assert captions(job.pictures)["0001.txt"] == "drawing, stripes"


def test_a_new_caption_hides_no_other_sidecar(job):
    (job.pictures / "0002.png.json").write_text('{"tags": ["stripes", "snow"]}')
    job.add(3).with_suffix(".txt").unlink()
    (job.pictures / "0003.json").write_text('{"caption": "fox, snow"}')
    assert write(job)["created"] == 2
    assert (labels(job)["0002.png"], labels(job)["0003.png"]) == ({"stripes", "snow"}, {"fox", "snow"})


def test_a_tag_that_the_user_removed_or_denied_is_not_written(job):
    image = hash_file(job.pictures / "0002.png")
    (job.root / "tags.corrections.csv").write_text(f"tag,path,label,image\nstripes,elsewhere.png,0,{image}\n")
    assert write(job)["denied"] == 1
    (job.pictures / "0000.txt").unlink()
    (job.pictures / "0000.png").rename(job.pictures / "moved.png")
    (job.pictures / "moved.txt").write_text("drawing, red_circle")
    assert write(job)["removed_before"] == 1
    assert labels(job)["moved.png"] == {"drawing", "red_circle"}
    assert write(job, "--restore")["changes"] == [
        {"caption": str(job.pictures / "moved.txt"), "tags": ["stripes"], "withdrawn": []}
    ]
    assert not (job.pictures / "0002.txt").exists()


@pytest.mark.parametrize("is_written", [False, True])
def test_an_interrupted_write_is_finished_and_a_tag_that_was_removed_meanwhile_stays_out(job, monkeypatch, is_written):
    replace = ledger._replace
    before = labels(job)

    def die(change):
        if is_written:
            replace(change)
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(ledger, "_replace", die)
        write(job, status=3)
    assert ("stripes" in (job.pictures / "0000.txt").read_text()) == is_written
    assert labels(job) == before
    (job.pictures / "0000.txt").write_text("drawing, red_circle")
    write(job)
    assert ("stripes" in (job.pictures / "0000.txt").read_text()) != is_written
    assert labels(job) == before
    assert not list(job.pictures.glob(".draft*"))


def test_a_caption_that_is_edited_during_the_write_keeps_the_edit(job, monkeypatch):
    replace = ledger._replace
    monkeypatch.setattr(ledger, "_replace", lambda change: change.caption.write_text("stripes") and replace(change))
    assert len(write(job, status=1)["refused"]) == 2
    assert labels(job)["0000.png"] == {"stripes"}


def test_two_workspaces_take_turns_and_leave_each_others_tags(job, monkeypatch):
    other = shutil.copytree(job.workspace, job.root / "other", symlinks=True)
    replace = ledger._replace
    inside = threading.Event()
    waiting = threading.Event()
    monkeypatch.setattr(ledger, "_replace", lambda change: (inside.set(), waiting.wait(30), replace(change))[2])
    monkeypatch.setattr(ledger.files.log, "info", lambda *_: waiting.set())
    with ThreadPoolExecutor() as threads:
        first = threads.submit(jtp_dist.write_captions, job.manifest, job.pictures, tags="stripes", threshold=1e-30)
        assert inside.wait(30)
        manifest = jtp_dist.load_manifest(job.manifest).model_copy(update={"workspace": other})
        second = jtp_dist.write_captions(manifest, job.pictures / "0002.png", tags="circle", threshold=1e-30)
    assert waiting.is_set() and (first.result().refused, second.refused) == ([], [])
    assert captions(job.pictures)["0002.txt"] == "stripes, circle"
    assert labels(job)["0002.png"] is None


def test_a_plan_that_a_write_overtakes_is_stopped(job, monkeypatch):
    from jtp_dist.sources import captions as source

    read = source.label_from_sidecars
    monkeypatch.setattr(source, "label_from_sidecars", lambda *given, **named: (write(job), read(*given, **named)))
    with pytest.raises(jtp_dist.Stopped, match="while it was read"):
        labels(job)


def test_awkward_images_are_tagged_safely_or_named(job):
    shutil.copy(job.pictures / "0001.png", job.pictures / "0002.jpg")  # Two images with one stem and no caption.
    shutil.copy(job.pictures / "0001.png", job.pictures / "0001.jpg")  # Two with one caption.
    (job.pictures / "0000.txt").rename(job.root / "original")
    (job.pictures / "0000.txt").symlink_to(job.root / "original")
    job.add(3).with_suffix(".txt").write_bytes(b"PK\x03\x04 a workbook")
    refused = [os.path.basename(image["path"]) for image in write(job, status=1)["refused"]]
    assert refused == ["0000.png", "0001.jpg", "0001.png", "0003.png"]
    assert (job.pictures / "0000.txt").is_symlink()
    assert (job.root / "original").read_text() == "drawing, red_circle"
    assert {"0002.png.txt", "0002.jpg.txt"} < captions(job.pictures).keys()
    assert labels(job)["0002.png"] is None


def test_a_new_caption_is_named_as_the_others_are_and_masks_and_bins_get_none(job):
    for name in ("0000", "0001"):
        (job.pictures / f"{name}.txt").rename(job.pictures / f"{name}.png.txt")
    (job.pictures / "@Recycle").mkdir()
    for name in ("@Recycle/old.png", "0000-masklabel.png"):
        shutil.copy(job.pictures / "0000.png", job.pictures / name)
    write(job)
    assert sorted(captions(job.pictures)) == ["0000.png.txt", "0001.png.txt", "0002.png.txt"]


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


def test_a_source_of_sentences_keeps_its_labels_and_gets_a_line_of_tags(job):
    sentences = {f"000{number}.txt": "A drawing of a circle on a wall." for number in range(3)}
    for name, sentence in sentences.items():
        (job.pictures / name).write_text(sentence)
    job.change(sources=[{"kind": "captions", "path": "pictures"}])
    before = labels(job)
    write(job)
    assert captions(job.pictures) == {name: f"{sentence}\nstripes" for name, sentence in sentences.items()}
    assert labels(job) == before


def test_images_in_a_tar_need_out_and_keep_their_own_captions(job):
    with tarfile.open(job.root / "shard.tar", "w") as tar:
        for name in ("0000.png", "0000.txt", "0002.png"):
            tar.add(job.pictures / name, f"a/{name}")
        tar.add(job.pictures / "0001.png", "1.image.png")
        tar.add(job.pictures / "0001.txt", "1.caption.txt")
    assert "--out" in write(job, folder=job.root / "shard.tar", status=1)["refused"][0]["reason"]
    assert not (job.root / ".jtp-dist").exists()
    write(job, "--out", job.root / "out", folder=job.root / "shard.tar")
    expected = {"shard.tar/a/0000.txt": "drawing, red_circle, stripes", "shard.tar/a/0002.txt": "stripes"}
    keyed = {"shard.tar/1.caption.txt": "drawing, stripes"}
    assert captions(job.root / "out") == expected | keyed
    unwrite(job, folder=job.root / "out")
    assert captions(job.root / "out") == {"shard.tar/a/0000.txt": "drawing, red_circle"} | keyed


def test_a_write_withdraws_what_the_head_no_longer_gives_unless_the_caption_was_edited(job):
    job.add(3, [])
    write(job)
    (job.pictures / "0003.txt").write_text("drawing, stripes, snow")
    shown = job.cli("predict", job.pictures, "--write", "captions", "--dry-run", "--tags", "stripes", *NO_IMAGE).stdout
    assert f"{job.pictures}/0000.txt: - stripes" in shown
    done = write(job, *NO_IMAGE)
    assert (done["tags_withdrawn"], done["deleted"], done["written"]) == (2, 1, {"stripes": {"1": 1}})
    assert captions(job.pictures) == {
        "0000.txt": "drawing, red_circle",
        "0001.txt": "drawing, stripes",
        "0003.txt": "drawing, stripes, snow",
    }
    answer(job, "stripes,pictures/0003.png,0,", "stripes,pictures/0001.png,0,", "stripes,pictures/0002.png,1,")
    write(job, *NO_IMAGE)
    assert [captions(job.pictures)[f"000{n}.txt"] for n in (1, 2, 3)] == [
        "drawing, stripes",
        "stripes",
        "drawing, snow",
    ]


def test_our_tag_is_found_in_an_edited_caption_of_a_booru_and_after_a_sentence(job):
    job.change(sources=[{"kind": "captions", "path": "pictures"}])
    owned = {
        "0000.txt": "solo blue_sky\n",
        "0001.txt": "solo red_circle\n",
        "0002.txt": "Ein Fuchs mag stripes gern.\n",
    }
    for name, text in owned.items():
        (job.pictures / name).write_text(text)
    write(job, "--tags", "circle")
    assert sorted(captions(job.pictures)["0000.txt"].split()) == ["blue_sky", "circle", "solo", "stripes"]
    assert captions(job.pictures)["0002.txt"] == "Ein Fuchs mag stripes gern.\ncircle\n"
    for name, text in captions(job.pictures).items():
        (job.pictures / name).write_text(f"new_one {text}")
    unwrite(job)
    assert captions(job.pictures) == {name: f"new_one {text}" for name, text in owned.items()}


def test_a_tag_just_below_its_threshold_stays(job):
    write(job)
    (score,) = jtp_dist.predict(job.manifest, job.pictures / "0000.png", tags="stripes")
    assert score.probability < 0.45
    for factor, stays in ((1.9, True), (2.1, False)):
        write(job, "--threshold", factor * score.probability)
        assert ("stripes" in captions(job.pictures)["0000.txt"]) == stays


@pytest.mark.parametrize("row", ["lines,pictures/0000.png,0,", "stripes,pictures/0000.PNG,0,", "stripes,copy.png,0,"])
def test_a_no_counts_by_an_alias_in_another_letter_case_and_on_a_copy(job, row):
    alias(job, "lines", "stripes")
    shutil.copy(job.pictures / "0000.png", job.root / "copy.png")
    answer(job, row)
    assert write(job)["denied"] == 1
    assert captions(job.pictures)["0000.txt"] == "drawing, red_circle"


def test_a_moved_image_with_new_metadata_keeps_its_record_and_its_answers(job):
    write(job)
    answer(job, f"stripes,pictures/0000.png,0,{hash_file(job.pictures / '0000.png')}")
    labels(job)
    move(job, "0000", "moved")
    rewrite_metadata(job.pictures / "moved.png")
    assert labels(job)["moved.png"] == {"drawing", "red_circle"}
    library = read_library(jtp_dist.load_manifest(job.manifest))
    assert library.catalog.corrections == {"stripes": {hash_file(job.pictures / "moved.png"): "0"}}
    assert write(job)["tags_withdrawn"] == 1


@pytest.mark.parametrize("by_alias", [True, False])
def test_a_renamed_tag_keeps_its_written_tags_and_its_answers(job, by_alias):
    job.add(3, [])
    write(job)
    for number in range(10, 50):
        job.add(number)
    if by_alias:
        alias(job, "stripes", "lines")
    job.change(tags=[{"name": "lines"} | ({} if by_alias else {"positive": "stripes"})])
    answer(job, "stripes,pictures/0003.png,0,")
    assert not any("corrects" in warning for warning in job.run("--allow-shrink", "--accept-labels")["warnings"])
    jtp_dist.write_captions(job.manifest, job.pictures, threshold=1e-30)
    assert [captions(job.pictures)[f"000{n}.txt"] for n in (0, 2, 3)] == [
        "drawing, red_circle, stripes",
        "stripes",
        "drawing",
    ]
    unwrite(job, "--tags", "lines")
    assert "0002.txt" not in captions(job.pictures)


def test_a_label_that_replaces_ours_wholesale_is_refused_until_it_is_explained(job):
    job.add(3, [])
    write(job)
    for caption in job.pictures.glob("*.txt"):
        caption.write_text(caption.read_text().replace("stripes", "lines"))
    assert '"lines" has replaced "stripes"' in error_of_plan(job)
    write(job, status=2)
    alias(job, "stripes", "lines")
    assert labels(job)["0003.png"] == {"drawing"}
    job.change(aliases=None)
    unwrite(job, "--tags", "stripes")
    assert labels(job)["0003.png"] == {"drawing", "lines"}


def test_implied_tags_come_and_go_with_the_tag(job, tmp_path_factory):
    job = copy_of_trained_job(job.root / "implying", tmp_path_factory.getbasetemp(), implies=True)
    job.add(0, [])
    write(job)
    assert captions(job.pictures) == {"0000.txt": "drawing, stripes, fox"}
    answer(job, "stripes,pictures/0000.png,0,")
    write(job)
    assert captions(job.pictures) == {"0000.txt": "drawing"}


def test_unwrite_gives_back_the_owners_bytes_by_tag_and_by_release(job):
    (job.pictures / "0000.txt").write_bytes("café ,  snow, \r\n".encode("utf-16"))
    before = {path: path.read_bytes() for path in job.pictures.iterdir()}
    write(job, "--tags", "circle")
    written = snapshot(job.pictures)
    assert unwrite(job, "--dry-run")["withdrawn"] == {"circle": {"1": 3}, "stripes": {"1": 2}}
    assert snapshot(job.pictures) == written
    assert unwrite(job, "--release", 2)["tags_withdrawn"] == 0
    assert unwrite(job, "--tags", "circle", folder=job.pictures / "0002.png")["changed"] == 1
    assert (job.pictures / "0002.txt").read_text() == "stripes"
    assert "4 tags were taken out. Captions: 2 changed, 1 deleted." in job.cli("unwrite", job.pictures).stdout
    assert {path: path.read_bytes() for path in job.pictures.iterdir() if path.is_file()} == before
    assert write(job)["tags_added"] == 2


def test_a_fresh_workspace_finds_the_record_in_a_copy_of_the_library_and_from_a_subfolder(job, tmp_path_factory):
    (job.pictures / "sub").mkdir()
    move(job, "0000", "sub/0000")
    write(job)
    (job.pictures / "0002.txt").write_text("snow")
    fresh = copy_of_trained_job(job.root / "fresh", tmp_path_factory.getbasetemp())
    shutil.copytree(job.pictures, fresh.pictures, dirs_exist_ok=True)
    assert write(fresh)["removed_before"] == 1
    fresh.change(sources=[{"kind": "captions", "path": "pictures/sub"}])
    assert labels(fresh) == {"0000.png": {"drawing", "red_circle"}}


def test_captions_that_move_from_a_written_folder_into_a_source_stay_ours(job):
    inbox = Job(job.root / "inbox", 0)
    inbox.add(5, [])
    write(job, folder=inbox.pictures)
    for path in inbox.pictures.glob("0005.*"):
        path.rename(job.pictures / path.name)
    assert labels(job)["0005.png"] == {"drawing"}
    write(job)
    shutil.rmtree(inbox.root)
    shutil.rmtree(job.workspace / "written")
    assert labels(job)["0005.png"] == {"drawing"}


@pytest.mark.parametrize("fault", ["lost", "outdated", "damaged"])
def test_a_record_that_cannot_be_trusted_is_an_error_whose_cure_works(job, fault):
    before = labels(job)
    write(job, folder=job.pictures / "0000.png")
    (record,) = job.pictures.glob(".jtp-dist/*.json")
    earlier = record.read_bytes()
    write(job)
    record.write_bytes(earlier if fault == "outdated" else earlier[:-9])
    if fault == "damaged":
        assert f"{record} is damaged" in error_of_plan(job)
    if fault != "outdated":
        shutil.rmtree(record.parent)
    assert f"{record} is lost or outdated" in error_of_plan(job)
    assert write(job)["tags_added"] == 0
    assert labels(job) == before
    shutil.rmtree(job.workspace / "written")
    assert labels(job) == before


def test_a_library_that_comes_back_from_a_backup_with_its_record_is_understood(job):
    before = labels(job)
    write(job, "--tags", "circle")
    backup = shutil.copytree(job.pictures, job.root / "backup")
    unwrite(job, "--tags", "circle")
    shutil.rmtree(job.pictures)
    backup.rename(job.pictures)
    assert labels(job) == before


def test_unwrite_leaves_no_trace_in_a_folder_that_was_never_written(job):
    shutil.copy(job.pictures / "0001.png", job.pictures / "copy.png")
    names = sorted(os.listdir(job.pictures))
    assert unwrite(job)["tags_withdrawn"] == 0
    assert sorted(os.listdir(job.pictures)) == names


def test_a_record_whose_images_were_renamed_and_edited_is_an_error_and_deleted_images_are_not(job):
    for number in (3, 4, 5):
        job.add(number, [])
    write(job)
    for number in (3, 4, 5):
        job.add(number + 10, [])
        (job.pictures / f"000{number}.txt").rename(job.pictures / f"001{number}.txt")
        (job.pictures / f"000{number}.png").unlink()
    assert "lie beside other images" in error_of_plan(job)
    for path in job.pictures.glob("001*"):
        path.unlink()
    assert labels(job)["0000.png"] == {"drawing", "red_circle"}


def test_a_plan_and_a_scan_after_a_write_equal_those_before_it(job):
    def seen():
        scan = job.cli("scan", "--json").json
        return job.plan("--retrain"), scan["tags"]

    for number in range(3, 40):
        job.add(number)
    job.run("--allow-shrink", "--accept-labels")
    seen()  # The first scan caches the rest of the images.
    plan, scan = seen()
    written = write(job)["tags_added"]
    assert plan["written"] == 0 and written > 10
    assert seen() == (plan | {"written": written}, scan)


@pytest.mark.parametrize("layout", ["captions", "tree"])
def test_evaluate_and_init_see_a_folder_as_it_was_before_the_write(job, layout):
    def seen():
        result = job.cli("evaluate", "--on", new.pictures, "--tags", "stripes", "--json")
        assert result.status == 0, result.stderr
        return result.json, cli("init", new.pictures).stdout

    new = Job(job.root / "new", 0)
    for number in range(100, 112):
        tag = "stripes" if number % 2 else "red_circle"
        image = new.add(number, [tag])
        if layout == "tree":
            image.with_suffix(".txt").unlink()
            os.renames(image, new.pictures / tag / image.name)
    before = seen()
    write(job, folder=new.pictures)
    assert seen() == before


def test_python_writes_captions_too(job):
    changes = []
    done = jtp_dist.write_captions(
        job.manifest, job.pictures, tags="stripes", threshold=1e-30, changed=lambda *change: changes.append(change)
    )
    assert (done.created, done.refused) == (1, [])
    assert changes == [(job.pictures / f"{name}.txt", ["stripes"]) for name in ("0000", "0002")]
    assert jtp_dist.unwrite_captions(job.manifest, job.pictures, tags="stripes").deleted == 1
