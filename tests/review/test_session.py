import csv
import io
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit, logit

import jtp_dist
from jtp_dist.bench import workload
from jtp_dist.bench.result import BenchOptions
from jtp_dist.errors import InputError
from jtp_dist.features.scorer import Scorer
from jtp_dist.features.store import FeatureStore
from jtp_dist.features.upload import download_sample
from jtp_dist.library.audit import Audits
from jtp_dist.library.corrections import Corrections
from jtp_dist.library.hashes import hash_file
from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import TrainSettings
from jtp_dist.model.architecture import EPS
from jtp_dist.review import attention, examples, vectors
from jtp_dist.review.addition import TagList
from jtp_dist.review.library import AnswerChange
from jtp_dist.review.live import LiveReview
from jtp_dist.review.session import Review
from jtp_dist.runtime.world import LocalRank
from jtp_dist.sources.demo import draw
from tests.support import FIXTURES, Job, statuses


def paths(page):
    return [image.path for image in page.images]


def work(review):
    while review.work():
        pass


def answer(review, tag, images, label, view=None):
    changes = [AnswerChange(image=p.hash, label=label(p) if callable(label) else label, was=p.answer) for p in images]
    return review.save(tag, view, changes)


def test_the_planted_mistakes_come_first(job, open_review):
    review = open_review(job, extract=True)
    missing = review.page("red_circle", "missing")
    says = {image.path: image.source_says for image in missing.images[:2]}
    assert says == {"0900.png": "untagged", "0902.png": "unlabelled"}
    assert paths(review.page("red_circle", "suspect"))[0] == "0901.png"
    threshold = logit(job.report()["tags"]["red_circle"]["threshold"])
    every = review.page("red_circle", "library", only=review.reviewed.library.catalog.hashes).images
    nearest = sorted(every, key=lambda image: abs(logit(image.probability) - threshold))
    assert review.page("red_circle", "uncertain").images == nearest[:20]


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


def assert_lists_what_scan_does(review, job):
    found = job.cli("scan", "--json").json
    for view in ("missing", "suspect"):
        rows = [row for row in csv.DictReader(Path(found[view]).read_text().splitlines()) if row["tag"] == "red_circle"]
        page = review.page("red_circle", view)
        assert page.counts[view] == len(rows) > 0
        wanted = {Path(row["path"]).name: float(row["probability"]) for row in rows[:20]}
        shown = {image.path: image.probability for image in page.images[: len(rows)]}
        assert shown == pytest.approx(wanted, abs=1e-4)


def test_without_a_scan_the_page_has_the_scores_that_a_scan_would_list(job, open_review):
    assert_lists_what_scan_does(open_review(job, extract=True), job)


def test_a_head_ranks_before_any_features_are_read_and_no_label_vouches_for_itself(job, monkeypatch):
    monkeypatch.setattr(FeatureStore, "read", None)
    review = Review(load_manifest(job.manifest), LocalRank("cpu"))
    assert paths(review.page("red_circle", "missing"))[0] == "0900.png"
    suspect = review.page("red_circle", "suspect").images[0]
    held_out = review.release.checkpoint("red_circle").calibration
    assert suspect.path == "0901.png"
    assert suspect.probability == pytest.approx(expit(held_out.logits[held_out.images.index(suspect.hash)]), abs=0.02)
    monkeypatch.undo()
    job.cli("scan", "--no-refit")  # The images that it finds are ranked at once, but not by scores that vouch.
    monkeypatch.setattr(FeatureStore, "read", None)
    review = Review(load_manifest(job.manifest), LocalRank("cpu"))
    assert "0902.png" in paths(review.page("red_circle", "missing"))[:2]
    assert review.page("red_circle", "suspect").images[0] == suspect


def test_a_weak_head_is_reviewed_and_scanned(job, open_review, monkeypatch):
    monkeypatch.setattr("jtp_dist.release.weak._LEAST_PRECISION", 1.01)
    job.add(903, ["red_circle"])
    assert statuses(job.run("--retrain"))["red_circle"] == "weak"
    review = open_review(job, extract=True)
    page = review.page("red_circle", "missing")
    assert (page.tag.state, page.head) == ("weak", review.release.state.heads["red_circle"])
    assert page.tag.precision and "not served" in page.advice.text
    assert_lists_what_scan_does(review, job)


def test_a_head_for_another_resolution_does_not_rank_and_the_page_says_so(job, open_review):
    job.change(cache={"max_seqlen": 81})
    page = open_review(job).page("red_circle", "library")
    assert page.head is None and "max_seqlen" in page.notes[0]


def test_the_light_lies_on_the_thing(job, open_review):
    review = open_review(job)
    on_the_circle = []
    for shown in review.page("red_circle", "library", search="red_circle").images:
        pixels = np.asarray(Image.open(job.pictures / shown.path).convert("RGB"), float)
        lit = Image.open(io.BytesIO(review.where_it_looks("red_circle", shown.hash, 4000))).convert("RGB")
        light = np.asarray(lit, float).sum(2) / (pixels.sum(2) + 1)
        red = pixels[..., 0] > 2 * pixels[..., 1:].max(2)
        if red.any():
            on_the_circle.append(light[red].mean() > 1.3 * light[~red].mean())
    assert len(on_the_circle) > 15 and np.mean(on_the_circle) > 0.8
    assert review.where_it_looks("new", shown.hash, 400) is None


@pytest.mark.parametrize("name", ["jtp3", "hydra35"])
def test_the_evidence_is_the_slope_of_the_clients_logit_in_a_patchs_weight(name, tmp_path):
    base = workload.base(BenchOptions(device="cpu", bases=(), folder=tmp_path, quick=True), name)
    scorer = Scorer(base, 64, LocalRank("cpu"), TrainSettings())
    pool = scorer.pool("fp32")
    head = pool.served(torch.randn(base.head_shape, generator=torch.Generator().manual_seed(0)))
    x = torch.randn(6, base.sizes.width, generator=torch.Generator().manual_seed(1)).bfloat16()
    keys = torch.einsum("pw,hdw->phd", x.float(), pool.keys)
    sample = download_sample(x, (keys.square().mean(2) + EPS).rsqrt(), 16)
    copies = 200  # One more of a patch then raises its weight by half a percent.
    many = x.repeat(copies, 1)
    logits = np.array([scorer.logits_of_features(head[None], torch.cat([many, patch[None]]))[0] for patch in x])
    slopes = (logits - scorer.logits_of_features(head[None], many)[0]) * copies
    np.testing.assert_allclose(attention.evidence(pool, head.numpy(), sample), slopes, atol=0.02 * abs(slopes).max())


def test_an_audit_draws_from_what_the_head_tags_and_counts_up_to_the_first_open_question(job, open_review):
    for number in range(910, 916):
        job.add(number, ["red_circle"]).with_suffix(".txt").write_text("drawing")
    review = Review(load_manifest(job.manifest), LocalRank("cpu"), extract=True)
    work(review)
    with pytest.raises(InputError, match="must wait until the head has scored"):
        review.draw("red_circle")
    work(review)
    missing = review.page("red_circle", "missing")
    tagged = [image for image in missing.images[: missing.counts["missing"]] if image.source_says == "untagged"]
    answer(review, "red_circle", tagged[:1], "1")
    review.draw("red_circle")
    review.draw("red_circle")
    page = review.page("red_circle", "audit")
    questions = Audits.beside(review.reviewed.table).tags["red_circle"]
    assert [image.hash for image in page.images] == [question.image for question in questions]
    assert sorted(paths(page)) == sorted(image.path for image in tagged[1:]) and len(tagged) >= 5
    assert {image.probability for image in page.images} == {None}
    answer(review, "red_circle", page.images[::2], "1")
    after = review.page("red_circle", "audit", [image.hash for image in page.images])
    assert (after.audit.counted, after.audit.yes, after.images) == (1, 1, page.images[1::2])
    answer(review, "red_circle", after.images, "0")
    done = review.page("red_circle", "audit").audit
    assert (done.counted, done.unanswered, done.to_settle) == (len(questions), 0, 0)
    assert job.run("--set", "defaults.gate=false")["tags"]["red_circle"]["audited"] == done.counted


def test_an_audit_asks_nothing_about_a_complete_source(job, open_review):
    assert open_review(job).page("red_circle", "audit").audit.unanswered
    job.change(sources=[job.settings["sources"][0] | {"complete": True}])
    assert not open_review(job).page("red_circle", "audit").audit.unanswered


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
    gone = first.model_copy(update={"hash": "0" * 32})
    assert answer(one, "red_circle", [gone, first.model_copy(update={"answer": "0"})], "0") == {first.hash: "0"}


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
    before = open_review(job, extract=True)
    assert before.coverage().model_dump() == {"total": 123, "ranked": 123, "waiting": 0, "uncached": 0, "problem": None}
    with monkeypatch.context() as patched:
        patched.setattr(FeatureStore, "read", None)
        assert open_review(job).page(">_<", "missing") == before.page(">_<", "missing")
    for stored in (*job.workspace.glob("review/vectors/*/*"), *job.workspace.glob("review/scores/*")):
        stored.write_bytes(stored.read_bytes()[:-1])
    after = open_review(job)
    assert after.coverage().ranked == after.coverage(">_<").ranked == 123


def test_vectors_that_come_after_the_basis_rank_as_those_before(job, open_review, monkeypatch):
    monkeypatch.setattr(vectors, "_BASIS_SAMPLE", 100)
    job.change(tags=[">_<"])  # The page's own solve then ranks red_circle.
    review = open_review(job, extract=True)
    assert len(list(job.workspace.glob("review/vectors/*/*"))) == 2
    assert "0902.png" in paths(review.page("red_circle", "missing"))[:2]
    smaller = min(job.workspace.glob("review/vectors/*/*"), key=lambda path: path.stat().st_size)
    smaller.write_bytes(b"")  # It is made again with the same content, and so under the same name.
    assert open_review(job).coverage().ranked == 123


def test_a_cache_that_is_pruned_meanwhile_costs_only_its_images(job):
    review = Review(load_manifest(job.manifest), LocalRank("cpu"))
    shutil.rmtree(job.workspace / "cache")
    work(review)
    assert review.coverage().ranked == 0 and not review.page("stripes_too", "missing").ranked


def test_tags_come_in_the_order_of_their_need(job, open_review):
    job.change(tags=[*job.settings["tags"], "untrained"])
    review = open_review(job)
    answer(review, "new one", review.page("new one", None).images[:1], "1")
    tags = review.tags()
    assert [(tag.name, tag.state) for tag in tags[:2]] == [("new_one", "new"), ("untrained", "no head")]
    assert len(tags) == 4 and tags[2].average_precision < tags[3].average_precision


def folder_of(job, tag, count, name="examples"):
    folder = job.root / name
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.png").write_bytes(draw((tag,), random.Random(5000 + number)))
    return folder


def add_to_manifest(job, addition):
    """Follow the page's words."""
    lines = job.manifest.read_text().split("\n")
    row = int(re.search(r"line (\d+)", addition.where)[1]) - 1
    lines[row : row + ("replace" in addition.where)] = [addition.line]
    job.manifest.write_text("\n".join(lines))


@pytest.mark.slow
def test_a_tag_grown_from_a_folder_is_published_with_what_the_page_says_to_add(job, open_live):
    job.change(defaults={}, tags=[{"name": "red_circle", "force": True}])
    folder = folder_of(job, "blue_square", 5, "my: examples")
    live = open_live(job)
    name = live.start('no: "blue"', folder)[0].name
    shutil.rmtree(folder)
    review = live.current()
    assert review.page(name, None).preparing == 5
    work(review)
    assert not review.page(name, None).advice.enough
    while not (page := review.page(name, None)).advice.enough:
        assert page.images
        answer(review, name, page.images, lambda image: "1" if "blue" in image.path else "0", page.view)
    assert page.finds[0] >= 15 and page.finds[-1] <= 2

    add_to_manifest(job, page.advice.addition)
    assert "The next run trains it" in live.current().page(name, None).advice.text
    tag = job.run("--tags", name)["tags"][name]
    assert tag["status"] == "promoted" and tag["average_precision"] > 0.9
    assert tag["train"]["positive"] + tag["validation"]["positive"] == page.tag.positives
    page = live.current().page(name, None)
    assert (page.tag.state, page.advice, page.head is not None) == ("published", None, True)


@pytest.mark.parametrize(
    "text",
    [
        "tags: [a, b]  # Two.",
        "tags: [\n  a,\n  b,\n]",
        "tags:\n  [{name: a, positive: ${HOME}}, b]",
        "tags:\n- a\n- b",
        "tags:  # - [not this]\n\n    # Nor - this.\n    -\n      name: a\n    - b",
        "x-list: &a-list  # - [no]\n  - a\n  - b\ntags: *a-list",
        "x-base: &base {'tags': &own [a, b]}\n<<: *base",
    ],
)
def test_the_line_to_add_fits_the_manifests_own_style(tmp_path, text):
    job = Job(tmp_path, pictures=0)
    head = "\ufeff---\nmodel: builtin:demo\nsources: [{kind: tree, path: é}]\n"
    job.manifest.write_text(head + text, newline="\r\n")
    add_to_manifest(job, TagList(job.manifest).addition('no:_"x",]', force=True))
    assert [(tag.name, tag.force) for tag in load_manifest(job.manifest).tags] == [
        ('no:_"x",]', True),
        ("a", False),
        ("b", False),
    ]


def test_answers_on_unranked_images_are_never_enough(job, open_review):
    review = open_review(job)
    answer(review, "blue", review.page("blue", "library", search="-blue").images[:4], "1", "library")
    for digit in "0123456":
        others = [image for image in review.page("blue", "library", search=f"00{digit}").images if not image.answer]
        answer(review, "blue", [image for image in others if "blue" not in image.path], "0", "library")
    page = review.page("blue", "library")
    assert page.tag.answers > 44 and page.finds == []
    assert (page.advice.enough, page.advice.view) == (False, "missing")
    while images := review.page("blue", "missing").images:
        answer(review, "blue", images, "0", "missing")
    advice = review.page("blue", None).advice
    assert not advice.enough and "needs about 10 positives" in advice.text


def test_a_ranking_that_cannot_tell_the_tag_is_not_enough(job, open_review):
    review = open_review(job)
    answer(review, "chance", review.page("chance", None).images[:12], "1", "library")
    while images := review.page("chance", "missing").images:
        answer(review, "chance", images, "0", "missing")
    advice = review.page("chance", None).advice
    assert not advice.enough and "confuses" in advice.text


def test_examples_from_the_library_are_not_copied_and_a_rule_needs_no_entry(job, open_live):
    job.change(tags=[{"match": "blue*", "min_images": 4}])
    folder = job.root / "copies"
    folder.mkdir()
    copied = [shutil.copy(path, folder) for path in sorted(job.pictures.glob("*blue.png"))[:4]]
    live = open_live(job)
    live.start("blue", folder)
    assert set(live.latest.reviewed.answers().by_tag["blue"]) == {hash_file(folder / path) for path in copied}
    assert live.latest.page("blue", None).advice.addition is None and not (job.workspace / "examples").exists()
    live.start("other", folder)
    assert live.latest.page("other", None).advice.addition.line == '- {name: "other"}'


def test_the_folders_that_format_3_remembered_still_count(job, open_live):
    folder = folder_of(job, "blue_square", 2)
    (job.root / "tags.corrections.csv").write_text(
        "tag,path,label,image\n"
        + "".join(f"blue,examples/{path.name},1,{hash_file(path)}\n" for path in folder.iterdir())
    )
    examples._RememberedFolders(folders=[folder, job.root / "gone"]).write(job.workspace / "review/examples.json")
    assert open_live(job).current().page("blue", None).tag.positives == 2


def test_spellings_of_one_name_are_one_tag(job, open_live):
    (job.root / "tags.corrections.csv").write_text(
        "tag,path,label\nFox,pictures/0900.png,1\nfox,pictures/0901.png,1\nFOX,pictures/0900.png,0\n"
    )
    live = open_live(job)
    assert [(tag.name, tag.answers, tag.positives) for tag in live.latest.tags() if tag.state == "new"] == [
        ("Fox", 2, 1)
    ]
    built_in = live.latest.pooler.base.labels[0]
    for typed, name in (("fOX", "Fox"), ("Red Circle", "red_circle"), (built_in.upper(), built_in)):
        assert live.start(typed, None)[0].name == name


def test_a_positive_that_cannot_be_decoded_is_named_and_not_counted(job, open_review):
    shutil.copy(FIXTURES / "reference/images/bad/truncated.png", job.pictures)
    (job.root / "tags.corrections.csv").write_text(
        "tag,path,label\nx,pictures/truncated.png,1\nx,pictures/0900.png,1\n"
    )
    review = open_review(job)
    review.page("x", None)
    work(review)
    page = review.page("x", None)
    assert page.tag.positives == review.tags()[0].positives == 1 and "truncated.png" in page.notes[0]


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
        live = LiveReview(trained.manifest, lambda: load_manifest(trained.manifest), LocalRank("cpu"))
        live.start(name, folder and trained.root / folder)
    assert not (trained.root / "tags.corrections.csv").exists()
