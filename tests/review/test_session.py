import csv
import random
import shutil
from pathlib import Path

import pytest
import yaml

import jtp_dist
from jtp_dist.errors import InputError
from jtp_dist.features.store import FeatureStore
from jtp_dist.library.corrections import Corrections
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.load import load_manifest
from jtp_dist.review import vectors
from jtp_dist.review.library import AnswerChange
from jtp_dist.review.session import Review
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources.demo import draw
from tests.support import statuses


def paths(page):
    return [image.path for image in page.images]


def answer(review, tag, images, label):
    changes = [AnswerChange(image=p.hash, label=label(p) if callable(label) else label, was=p.answer) for p in images]
    return review.reviewed.save(review.reviewed.tag(tag), changes)


def test_the_planted_mistakes_come_first(job, open_review):
    review = open_review(job, extract=True)
    missing = review.page("red_circle", "missing")
    says = {image.path: image.source_says for image in missing.images[:2]}
    assert says == {"0900.png": "untagged", "0902.png": "unlabelled"}
    assert paths(review.page("red_circle", "suspect"))[0] == "0901.png"
    uncertain = review.page("red_circle", "uncertain").images
    assert {"tagged", "untagged"} <= {image.source_says for image in uncertain}


def test_written_tags_are_counted_and_shown_and_a_no_withdraws_one_at_the_next_write(job, open_review):
    def write():
        images = [job.pictures / name for name in ("0900.png", "0902.png")]
        return jtp_dist.write_captions(job.manifest, images, tags="red_circle", threshold=1e-30)

    write()
    review = open_review(job, extract=True)
    assert {tag.name: tag.written for tag in review.tags()} == {"red_circle": {1: 2}, ">_<": {}}
    page = review.page("red_circle", "written")
    assert {image.path: image.written_by for image in page.images} == {"0900.png": 1, "0902.png": 1}
    uncaptioned = job.copy(job.root.with_name(f"{job.root.name}-tree"))
    uncaptioned.change(sources=[{"kind": "tree", "path": "pictures"}])
    assert len(open_review(uncaptioned).page("red_circle", "written").images) == 2
    answer(review, "red_circle", [image for image in page.images if image.path == "0900.png"], "0")
    assert review.page("red_circle", "written").counts["written"] == 1
    assert (job.pictures / "0900.txt").read_text() == "drawing, red_circle"
    assert write().tags_withdrawn == 1
    assert (job.pictures / "0900.txt").read_text() == "drawing"


def test_the_page_shows_what_scan_lists_until_it_is_answered_or_the_head_changes(job, open_review):
    review = open_review(job)
    assert not review.page("red_circle", "suspect").scanned
    found = job.cli("scan", "--json").json
    for view in ("missing", "suspect"):
        rows = [row for row in csv.DictReader(Path(found[view]).read_text().splitlines()) if row["tag"] == "red_circle"]
        page = review.page("red_circle", view)
        shown = [(image.path, f"{image.probability:.6f}") for image in page.images if image.probability]
        assert shown == [(Path(row["path"]).name, row["probability"]) for row in rows][:20] != []
        assert page.counts[view] == len(rows)
    answer(review, "red_circle", page.images[:1], "0")
    assert paths(review.page("red_circle", "suspect"))[:19] == paths(page)[1:]
    job.run("--tags", "red_circle", "--set", "defaults.gate=false")
    assert not review.page("red_circle", "suspect").scanned


def test_an_answer_leaves_its_view_and_can_be_changed_and_withdrawn(job, open_review):
    review = open_review(job)
    first, second = review.page("red_circle", "missing").images[:2]
    answer(review, "red_circle", [first], "1")
    answer(review, "red_circle", [second], "skip")
    assert not {first.path, second.path} & set(paths(review.page("red_circle", "missing")))
    answered = review.page("red_circle", "answered").images
    assert [(image.path, image.answer) for image in answered] == [(second.path, "skip"), (first.path, "1")]
    answer(review, "red_circle", answered[:1], "0")
    answer(review, "red_circle", answered[1:], None)
    assert paths(review.page("red_circle", "missing"))[0] == first.path
    rows = Corrections.read(job.root / "tags.corrections.csv").rows
    assert [row.label for row in rows] == ["1", "skip", "0", "undo"]
    assert rows[0][:4] == ("red_circle", f"pictures/{first.path}", "1", first.hash)


def test_a_stale_page_does_not_replace_an_answer_from_another_review(job, open_review):
    one, other = open_review(job), open_review(job)
    first, second = other.page("red_circle", "missing").images[:2]
    answer(one, "red_circle", [first], "1")
    assert answer(other, "red_circle", [first, second], "0") == {first.hash: "1", second.hash: "0"}
    assert one.page("red_circle", "answered").counts["answered"] == 2


def test_rows_written_by_hand_show_at_once_and_a_lost_image_is_reported(job, open_review):
    review = open_review(job)
    (job.root / "tags.corrections.csv").write_text("tag,path,label\nRed Circle,pictures/0901.png,0\nx,gone.png,1\n")
    assert paths(review.page("red_circle", "answered")) == ["0901.png"]
    assert "gone.png on line 3" in review.reviewed.answers().warnings[0]


def test_pages_of_the_library_cover_it_once_and_can_be_searched(job, open_review):
    review = open_review(job)
    seen = []
    while images := review.page("new", "library", seen).images:
        seen += [image.hash for image in images]
    assert sorted(seen) == review.reviewed.library.catalog.hashes
    assert paths(review.page("new", "library", search="0901.PNG")) == ["0901.png"]
    assert paths(review.page("new", "library", search=".png0")) == []
    assert {image.source_says for image in review.page(">_<", "library", search="Stripes").images} == {"tagged"}


def test_a_second_start_reads_no_features_and_a_damaged_file_is_made_again(job, open_review, monkeypatch):
    before = open_review(job)
    assert before.coverage().model_dump() == {"total": 123, "ranked": 122, "waiting": 0, "uncached": 1, "problem": None}
    with monkeypatch.context() as patched:
        patched.setattr(FeatureStore, "read", None)
        assert open_review(job).page(">_<", "missing") == before.page(">_<", "missing")
    (stored,) = job.workspace.glob("review/vectors/*/*")
    stored.write_bytes(stored.read_bytes()[:-1])
    assert open_review(job).coverage().ranked == 122


def test_vectors_that_come_after_the_basis_rank_as_those_before(job, open_review, monkeypatch):
    monkeypatch.setattr(vectors, "_BASIS_SAMPLE", 100)
    review = open_review(job, extract=True)
    assert len(list(job.workspace.glob("review/vectors/*/*"))) == 2
    assert "0902.png" in paths(review.page("red_circle", "missing"))[:2]
    smaller = min(job.workspace.glob("review/vectors/*/*"), key=lambda path: path.stat().st_size)
    smaller.write_bytes(b"")  # It is made again with the same content, and so under the same name.
    assert open_review(job).coverage().ranked == 123


def test_a_cache_that_is_pruned_meanwhile_costs_only_its_images(job):
    review = Review(load_manifest(job.manifest), LocalRank("cpu"))
    shutil.rmtree(job.workspace / "cache")
    while review.work():
        pass
    assert review.coverage().ranked == 0 and not review.page("red_circle", "missing").ranked


def test_tags_come_in_the_order_of_their_need(job, open_review):
    job.change(tags=[*job.settings["tags"], "untrained"])
    review = open_review(job)
    answer(review, "new one", review.page("new one", None).images[:1], "1")
    tags = review.tags()
    assert [(tag.name, tag.state) for tag in tags[:2]] == [("new_one", "new"), ("untrained", "no head")]
    assert len(tags) == 4 and tags[2].average_precision < tags[3].average_precision


@pytest.mark.slow
def test_a_tag_grown_from_a_folder_is_published_with_what_the_page_says_to_add(job, open_review):
    job.change(defaults={}, tags=[{"name": "red_circle", "force": True}])
    folder = job.root / "my: examples"
    folder.mkdir()
    for number in range(5):
        (folder / f"{number}-blue.png").write_bytes(draw(("blue_square",), random.Random(5000 + number)))
    review = open_review(job)
    name = review.start('no: "blue"', folder).name
    assert review.page(name, None).preparing == 5
    while review.work():
        pass
    review = open_review(job)  # The folder is remembered.
    assert not review.page(name, None).advice.enough
    while not (page := review.page(name, None)).advice.enough:
        answer(review, name, page.images, lambda image: "1" if "blue" in image.path else "0")
    assert page.finds[1] >= 15 and page.finds[-1] <= 2

    added = {key: [yaml.safe_load(entry) for entry in entries] for key, entries in page.advice.additions.items()}
    assert added["sources"] == [{"kind": "tree", "path": str(folder)}]
    job.change(**{key: job.settings[key] + entries for key, entries in added.items()})
    report = job.run("--tags", name)
    assert statuses(report)[name] == "promoted" and report["tags"][name]["average_precision"] > 0.9
    assert open_review(job).page(name, None).advice is None


def test_examples_from_the_library_need_no_source_and_a_rule_needs_no_entry(job, open_review):
    job.change(tags=[{"match": "blue*", "min_images": 4}])
    folder = job.root / "copies"
    folder.mkdir()
    copied = [shutil.copy(path, folder) for path in sorted(job.pictures.glob("*blue.png"))[:4]]
    review = open_review(job)
    review.start("blue", folder)
    assert set(review.reviewed.answers().by_tag["blue"]) == {hash_file(folder / path) for path in copied}
    assert review.page("blue", None).advice.additions == {}
    review.start("other", folder)
    assert review.page("other", None).advice.additions == {"tags": ['{name: "other"}']}


@pytest.mark.parametrize(
    ("name", "folder", "message"),
    [
        ("a\\b", None, "cannot be a tag"),
        (" ", None, "cannot be a tag"),
        ("x", "absent", "is not a folder"),
        ("x", ".", 'holds the folder "pictures"'),
        ("x", "tags.workspace/locks", "holds 0 images"),
    ],
)
def test_a_bad_start_is_explained_and_writes_nothing(trained, name, folder, message):
    with pytest.raises(InputError, match=message):
        Review(load_manifest(trained.manifest), LocalRank("cpu")).start(name, folder and trained.root / folder)
    assert not (trained.root / "tags.corrections.csv").exists()
