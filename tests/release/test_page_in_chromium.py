"""report.html in the system's Chromium. Every page is also held to making no request and logging no error."""

import os
import re
import shutil
from statistics import fmean
from unittest import mock
from urllib.parse import quote

import pytest

from jtp_dist.manifest.load import load_manifest
from jtp_dist.release.heads import SUMMARIES, HeadSummaries
from jtp_dist.release.html import page as report_page
from jtp_dist.runtime import logs
from jtp_dist.storage import spreadsheet
from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease
from jtp_dist.workspace.report import MetricsChange, signed
from tests.support import DEFAULT_TRAINING, DEFAULTS, FIXTURES, Job

LONG = "a_name_that_goes_on_" * 4
# By name, what each learns. The last has no images, and fails.
TAGS = {
    "<b>": "red_circle",
    ">_<": "arbitrary",
    "</script><img/src=x>&amp;\"'+%20": "stripes",
    LONG: "red_circle",
    "<i>unseen": "unseen",
}
BAD_FILE = b"<u>cut\xff.png"
NAMES, ROWS = "#tags tbody th:visible", "#tags [data-number]"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        absent = pytest.fail if os.environ.get("JTP_DIST_TEST_EVERYTHING") == "1" else pytest.skip
        absent("Chromium is not installed, so report.html was not tested in a browser")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def job(browser, tmp_path_factory):
    """Its second release, in which one tag has a new head and one has failed."""
    tags = [{"name": name, "positive": label} for name, label in TAGS.items()]
    tags[0] |= {"candidates": [{"lr": 0.01}], "gate": False}
    tags[1] |= {"validation_thresholds": 9}
    tags[2] |= {"validation_thresholds": 999}
    tags[3] |= {"test_fraction": 0.25}
    job = Job(tmp_path_factory.mktemp("page"), tags=tags, defaults=DEFAULTS | {"max_epochs": 3})
    for caption in sorted(job.pictures.glob("*.txt"))[::3]:  # No head can learn this, so it has mistakes to show.
        caption.write_text(f"{caption.read_text()}, arbitrary")
    for path in list(job.pictures.iterdir()):
        path.rename(path.with_name(f"<s>two  spaces{path.name}"))
    bad = job.pictures / os.fsdecode(BAD_FILE)
    shutil.copy(FIXTURES / "reference/images/bad/truncated.png", bad)
    bad.with_suffix(".txt").write_text("stripes")
    with mock.patch.object(logs.ROOT, "propagate", False):  # xdist crashes on a captured log that is not UTF-8.
        job.run(status=1)
        tags[0]["lr"] = 0.03
        job.change(tags=tags)
        job.run(status=1)
    return job


@pytest.fixture
def visit(browser, job):
    contexts, faults = [], []

    def visit(path=job.current / "report.html", tag=None, width=1280, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, offline=True, **options))
        page, address = contexts[-1].new_page(), path.as_uri()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda asked: asked.url.startswith((address, "data:")) or faults.append(asked.url))
        page.goto(address + (f"#tag={quote(tag, safe='')}" if tag else ""))
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


def names(page):
    return page.locator(NAMES).all_text_contents()


def card(page, title):
    return page.locator(".panel .card", has=page.locator("h3", has_text=title))


def sort_by(page, title):
    page.locator("thead").get_by_role("button", name=title).first.click()


def rendered(job, folder, copies=None, thumbnails=True, **first_tag):
    """The job's page, or one with so many copies of its first tag, each with another average precision."""
    workspace = Workspace.of(load_manifest(job.manifest))
    release = StoredRelease.require(workspace)
    report = release.report()
    report.tags["<b>"] = report.tags["<b>"].model_copy(update=first_tag)
    heads = {name: head.details for name, head in HeadSummaries.read(release.path / SUMMARIES).tags.items()}
    if copies:
        figures = {f"tag_{n}": {"average_precision": (n * 7 + 3) % copies / copies} for n in range(copies)}
        tags = {name: report.tags["<b>"].model_copy(update=own) for name, own in figures.items()}
        report, heads = report.model_copy(update={"tags": tags}), dict.fromkeys(tags, heads["<b>"])
    path = folder / "report.html"
    path.write_bytes(report_page.render(report, 2, heads, release.paths, workspace if thumbnails else None))
    return path


def test_tags_and_file_names_stay_text(visit):
    page = visit()
    assert names(page) == list(TAGS)
    for row in page.locator(ROWS).all():
        row.click()
    assert page.locator(".panel").count() == len(TAGS)
    assert page.locator("tbody th b, s, u, th i, img[src=x]").count() == 0
    assert page.locator(".gallery span").first.text_content().startswith("<s>")
    assert "<u>cut\\xff.png truncated" in page.locator("#files").inner_text()


def test_a_row_has_the_reports_status_figures_and_change(visit, job):
    page, tags = visit(), job.report()["tags"]
    assert page.locator(".badge").all_text_contents() == ["promoted", "unchanged", "unchanged", "unchanged", "failed"]
    tag = tags["<b>"]
    ranged = [
        "{:.2f}{} {:.2f}–{:.2f}".format(tag[name], mark, *tag[f"{name}_interval"])
        for name, mark in (("precision", "?"), ("recall", ""))
    ]
    plain = [f"{tag['average_precision']:.2f}", f"{tag['cti']:.2f}", signed(tag["change"]["cti"])]
    *cells, warnings = page.locator(ROWS).first.locator("td").all_text_contents()
    assert cells == ["promoted", *ranged, tag["basis"] or "–", *plain, str(tag["train"]["positive"])]
    assert tag["warnings"][0] in warnings
    page.locator(ROWS).last.click()
    assert tags["<i>unseen"]["reason"].rstrip(".") in page.locator(".panel .failed").text_content()


def test_figures_say_which_images_they_are_from_and_whether_those_flatter(visit, job):
    assert "flatters" in card(visit(tag="<b>"), "with 95%").text_content()
    page, test = visit(tag=LONG), job.report()["tags"][LONG]["test"]
    assert "flatters" not in card(page, "with 95%").text_content()
    assert f"on {test['positive']} + {test['negative']} test images" in card(page, "with 95%").text_content()
    positives = sum(job.report()["tags"][LONG][split]["positive"] for split in ("train", "validation", "test"))
    assert f"of {positives} positives" in card(page, "Thresholds").text_content()


def test_with_test_images_the_galleries_count_the_mistakes_behind_the_metrics(visit, job):
    page, tag = visit(tag=LONG), job.report()["tags"][LONG]
    positives, negatives = tag["measured"]["positive"], tag["measured"]["negative"]
    wrong, missed = round(tag["false_positive_rate"] * negatives), round((1 - tag["recall"]) * positives)
    assert f"{wrong} of {negatives} negatives" in card(page, "Tagged wrongly").text_content()
    assert f"{missed} of {positives} positives" in card(page, "Missed").text_content()
    assert "estimates for the whole library. Those below are of the test images" in page.text_content(".panel")


def test_the_headline_leads_with_precision_and_recall_and_counts_the_tags_with_too_few_images(visit, job):
    served = [tag for tag in job.report()["tags"].values() if tag["extension"]]
    precision, recall = (fmean(tag[name] for tag in served) for name in ("precision", "recall"))
    assert visit().locator(".tile").all_text_contents()[1:4] == [
        f"{precision:.2f}mean precision in the library",
        f"{recall:.2f}mean recall",
        "4tags have too few images to tell, marked ?",
    ]


def test_sorting_puts_the_worst_first_and_tags_without_a_figure_last(visit, job):
    page, tags = visit(tag=">_<"), job.report()["tags"]
    for descending in (False, True):
        sort_by(page, "AP")
        *figures, last = (tags[name]["average_precision"] for name in names(page))
        assert (figures, last) == (sorted(figures, reverse=descending), None)
        assert figures[0] != figures[-1]
        assert page.locator("tr:has(+ .details) th").text_content() == ">_<"
    sort_by(page, "Status")
    assert names(page)[:2] == ["<i>unseen", "<b>"]


def test_filters_by_name_warning_and_status_combine(visit):
    page = visit(tag="<b>")
    page.fill("#search", ">_<")
    assert (names(page), page.text_content("#count")) == ([">_<"], "1 of 5 tags")
    assert not page.locator(".panel").is_visible()
    page.fill("#search", "NAME that")
    assert names(page) == [LONG]
    page.fill("#search", "too few images to learn")
    assert names(page) == list(TAGS)[:4]
    page.click("[data-filter=unchanged]")
    assert names(page) == list(TAGS)[1:4]
    page.fill("#search", "")
    page.click("[data-filter=failed]")
    assert names(page) == ["<i>unseen"]


@pytest.mark.parametrize(
    "hide", [lambda page: page.fill("#search", "<b>"), lambda page: page.click("[data-filter=promoted]")]
)
def test_a_link_to_a_tag_that_the_filter_hides_shows_its_row_above_its_panel(visit, hide):
    page = visit()
    hide(page)
    assert names(page) == ["<b>"]
    page.evaluate("location.hash = 'tag=>_<'")
    page.wait_for_selector(".panel")
    assert names(page) == list(TAGS)
    assert page.locator("tr:has(+ .details) th:visible").text_content() == ">_<"
    assert (page.input_value("#search"), page.text_content("#filters [aria-pressed=true]")) == ("", "all")


def test_a_mistake_offers_to_copy_its_path_which_keeps_its_double_spaces(visit):
    page = visit(tag=">_<")
    page.get_by_text("Copy path").first.click()
    assert page.get_by_text("Copied").count() == 1
    page.locator("#search").press("Control+V")
    copied = page.input_value("#search")
    assert "two  spaces" in copied and os.path.exists(copied)


@pytest.mark.parametrize("width", [320, 561, 861])
def test_a_narrow_window_keeps_precision_recall_and_change_under_their_headings(visit, job, width):
    page, tag = visit(width=width), job.report()["tags"]["<b>"]
    headings, cells = (page.locator(f"{row} > :visible").all() for row in ("thead tr", "[data-number='0']"))
    assert [heading.text_content() for heading in headings[2:4]] == ["Precision", "Recall"]
    assert headings[-2].text_content() == "Change"
    assert cells[-2].text_content() == signed(tag["change"]["cti"])
    for heading, cell in zip(headings, cells, strict=True):
        assert heading.bounding_box()["x"] == pytest.approx(cell.bounding_box()["x"], abs=1)


@pytest.fixture(scope="module")
def later(browser, tmp_path_factory):
    """The default candidates, on a night after a rollback, a pin and a hold. One change waits for `waits`."""
    tags = {name: {"name": name, "positive": "stripes"} for name in ("restored", "pinned", "held")}
    tags["waits"] = {"name": "waits", "positive": "red_circle"}
    settings = DEFAULT_TRAINING | {"validation_samples": 12, "retrain_after": 0.5}
    job = Job(tmp_path_factory.mktemp("later"), tags=list(tags.values()), defaults=settings)
    job.run()
    tags["restored"] |= {"seed": 1, "gate": False}
    tags["pinned"] |= {"pin": 1}
    tags["held"] |= {"candidates": [], "max_epochs": 1, "lr": 1e-7}
    job.change(tags=list(tags.values()))
    job.run()
    assert job.cli("rollback", "--tags", "restored").status == 0
    job.add(1000, ["red_circle"])
    job.run()
    return job


def test_the_badge_and_the_filter_tell_restored_pinned_and_held_heads_from_new_and_unchanged_ones(visit, later):
    for release in ("000003", "000004"):
        page = visit(later.workspace / "releases" / release / "report.html")
        assert page.locator(".badge").all_text_contents() == ["restored", "pinned", "held", "unchanged"]
        for badge, name in {"restored": "restored", "pinned": "pinned", "held": "held", "unchanged": "waits"}.items():
            page.click(f"[data-filter={badge}]")
            assert names(page) == [name]


@pytest.mark.parametrize(
    ("tag", "words"),
    [
        ("restored", "(rolled back to release 1)."),
        ("pinned", "(pinned to release 1)."),
        ("waits", "(its first head). 1 change to its positives waits for retrain_after."),
    ],
)
def test_a_panel_says_which_release_its_head_is_from_and_why(visit, later, tag, words):
    page = visit(later.current / "report.html", tag)
    assert page.text_content(".origin").startswith(f"The head is from release 1 {words}")


def test_a_panel_lists_its_heads_figures_newest_first(visit, later):
    rows = visit(later.current / "report.html", "restored").locator(".history [role=row]").all()[1:]
    history = later.report()["tags"]["restored"]["history"]
    assert [entry["release"] for entry in history] == [1, 2, 3]
    for row, entry in zip(rows, reversed(history), strict=True):
        figures = [entry[name] for name in ("release", "precision", "recall", "average_precision", "cti")]
        assert list(map(float, row.locator("span").all_text_contents())) == pytest.approx(figures, abs=0.0051)


def test_left_out_losses_are_listed_apart_from_the_curves_and_a_solve_without_steps_has_no_curve(visit, later):
    training = card(visit(later.current / "report.html", "waits"), "Training")
    stepped, *solved = Checkpoint.read(later.current / "checkpoints/waits.safetensors").record.candidates
    losses = [float(text) for text in training.locator("dd").all_text_contents()]
    assert losses == pytest.approx([candidate.solved_loss for candidate in solved], abs=1e-4)
    (legend,) = training.locator(".legend li", has_text="at epoch").all_text_contents()
    assert legend.startswith(stepped.start) and legend.endswith(f"at epoch {stepped.best.epoch}")
    assert all(len(line.get_attribute("points").split()) > 1 for line in training.locator("polyline").all())
    assert "another scale than the curves" in training.text_content()


def test_a_tag_with_too_few_images_to_validate_has_no_curves_and_shows_its_mistakes(visit, tmp_path):
    job = Job(tmp_path, tags=["stripes"], defaults=DEFAULT_TRAINING | {"validation_samples": 40})
    unlabelled = job.add(1000, ["stripes"])
    unlabelled.with_suffix(".txt").write_text("drawing")
    assert job.run()["tags"]["stripes"]["validation"]["positive"] == 0
    job.run("--set", "defaults.min_precision=0.2")
    job.run("--set", "defaults.min_precision=0.2")  # This release takes the head's part over.
    page = visit(job.current / "report.html", "stripes")
    assert card(page, "Tagged wrongly").locator(f"button[title='{unlabelled}'] img").count() == 1
    training = card(page, "no candidate took steps")
    assert (training.locator("svg").count(), training.locator("dt", has_text="(chosen)").count()) == (0, 1)
    assert "Those below are of the left-out training images" in page.text_content(".panel")
    assert "NaN" not in page.locator(".panel").inner_html()


def test_the_keyboard_opens_a_tag_and_its_link_opens_it_again(visit):
    page, name = visit(), list(TAGS)[2]
    page.locator(f"{ROWS} button").nth(2).press("Enter")
    page.reload()
    assert page.locator(".open th").text_content() == name
    page.locator(".open button").press("Enter")
    assert page.locator(".panel").count() == 0


def test_the_curves_have_every_candidate_and_epoch(visit, job):
    page = visit(tag="<b>")
    lines = card(page, "validation loss").locator("polyline").all()
    assert [len(line.get_attribute("points").split()) for line in lines] == [3, 3, 3]  # The third: training loss.
    assert "lr 0.01" in card(page, "validation loss").text_content()
    assert card(page, "Thresholds").locator("polyline").count() == 2
    assert f"At {job.report()['tags']['<b>']['threshold']:.2f} " in card(page, "Thresholds").text_content()
    assert "NaN" not in page.locator(".panel").inner_html()


@pytest.mark.parametrize("name", list(TAGS)[:4], ids=["usual", "9 thresholds", "999 thresholds", "test images"])
def test_the_slider_reads_the_validation_sheet(visit, job, name):
    sheet = spreadsheet.loads((job.current / "validation.csv").read_bytes(), for_people=False)
    counts = {float(row[1]): list(map(int, row[2:])) for row in sheet if row[0] == name}
    thresholds = card(visit(tag=name), "Thresholds")
    slider = thresholds.locator("input")
    for step in ("1", "5", slider.get_attribute("max")):
        slider.fill(step)
        at, *shown = re.search(
            r"At (\S+) it tags (\d+) of (\d+) positives and (\d+) of (\d+)", thresholds.text_content()
        ).groups()
        tp, fp, tn, fn = counts[float(at)]
        assert list(map(int, shown)) == [tp, tp + fn, fp, fp + tn]


def test_the_worst_mistakes_come_first_with_thumbnails_unless_those_are_off(visit, job, tmp_path):
    _, *scores = spreadsheet.loads((job.current / "scores.csv").read_bytes(), for_people=True)
    negatives = sorted((-float(logit), path) for tag, path, label, logit in scores if (tag, label) == (">_<", "0"))
    for path, with_thumbnails in (
        (job.current / "report.html", True),
        (rendered(job, tmp_path, thumbnails=False), False),
    ):
        page = visit(path, ">_<")
        tiles = card(page, "Tagged wrongly").locator(".gallery button")
        shown = tiles.evaluate_all("tiles => tiles.map((tile) => tile.title)")
        assert shown == [path for _, path in negatives[: len(shown)]] != []
        sides = tiles.locator("img").evaluate_all(
            "all => Promise.all(all.map((i) => i.decode().then(() => Math.max(i.naturalWidth, i.naturalHeight))))"
        )
        assert sides == [96] * len(shown) * with_thumbnails
        tiles.first.click()
        assert page.evaluate("getSelection().toString()") == shown[0]


def luminance(colour):
    channels = [float(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_follows_the_colour_scheme_and_its_text_is_legible(visit, scheme):
    page = visit(tag="<b>", color_scheme=scheme)
    grounds, inks = (
        set(page.locator(selector).evaluate_all(f"all => all.map((node) => getComputedStyle(node).{style})"))
        for selector, style in (("body, .card, .details", "backgroundColor"), ("body :not(i, svg *, input)", "color"))
    )
    for ground in map(luminance, grounds):
        assert (ground > 0.5) == (scheme == "light")
        for ink in map(luminance, inks):
            assert (max(ink, ground) + 0.05) / (min(ink, ground) + 0.05) >= 4.5  # WCAG's level AA.


def test_no_width_makes_the_page_scroll_sideways_or_squeezes_the_names(visit):
    page = visit()
    for row in page.locator(ROWS).all():
        row.click()
    page.locator(".gallery button").first.click()
    for width in (320, 561, 861, 1101):  # The narrowest of each layout.
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("new Promise(requestAnimationFrame)")  # The resize event comes with the next frame.
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("thead .name").bounding_box()["width"] >= 120
        assert page.locator(".details td").first.bounding_box()["width"] > 0.9 * width


def test_of_many_tags_a_few_are_laid_out_and_all_are_sorted_filtered_and_linked(visit, job, tmp_path):
    path = rendered(job, tmp_path, copies=1200)
    page = visit(path)
    assert (page.locator(ROWS).count(), page.locator("svg, img").count()) == (500, 0)
    sort_by(page, "AP")
    assert page.locator(f"{ROWS} th").first.text_content() == "tag_171"  # 171 · 7 + 3 = 1200.
    sort_by(page, "AP")
    assert page.locator(f"{ROWS} th").first.text_content() == "tag_1028"  # 1028 · 7 + 3 = 6 · 1200 - 1.
    for shown in (1000, 1200):
        page.click("#more")
        assert page.locator(ROWS).count() == shown
    assert not page.is_visible("#more")
    assert page.evaluate("document.activeElement.textContent") == names(page)[1000]
    page.fill("#search", "tag_999")
    assert page.text_content("#count") == "1 of 1,200 tags"
    page.click(ROWS)
    assert page.locator(".panel svg").count() == 2
    assert visit(path, "tag_1199").locator(".open th").text_content() == "tag_1199"


def test_thumbnails_go_to_the_tags_that_changed_and_others_are_not_called_gone(visit, job, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "_MOST_ILLUSTRATED", 1)
    page = visit(rendered(job, tmp_path), ">_<")
    assert page.locator(".gallery button").count() > page.locator(".gallery img").count()
    assert page.locator(".absent").count() == 0


def test_the_phases_are_shown_with_the_device_type_and_backend(visit, job):
    (part,), phases = job.report()["parts"], visit().locator("#phases")
    shown = phases.locator(".bars span").all_text_contents()
    assert "steps" in shown
    assert dict(zip(shown[::2], shown[1::2], strict=True)) == {k: f"{v:.1f} s" for k, v in part["phases"].items()}
    assert f"1 part on cpu, in {part['dtype']}, with the {part['backend']} backend" in phases.text_content()


def test_the_stages_have_a_total_and_no_tag_has_a_time(visit, job):
    report, page = job.report(), visit()
    (part,) = report["parts"]
    seconds = [report["plan_seconds"], part["extract_seconds"], part["train_seconds"], report["gather_seconds"]]
    shown = page.locator("#stages .bars > :nth-child(3n)").all_text_contents()
    assert shown == [f"{value:.1f} s" for value in (*seconds, sum(seconds))] and report["gather_seconds"] > 0
    assert "<b>" not in page.text_content("#time")


def test_with_warnings_has_the_failed_and_the_held_tags_and_each_says_why(visit, later):
    page = visit()
    page.click("[data-filter=warned]")
    assert "<i>unseen" in names(page)
    reason = later.report()["tags"]["held"]["head_reason"].removeprefix("a newer head was held back: ")
    for release in ("000002", "000004"):  # The night of the hold, and a later one.
        page = visit(later.workspace / "releases" / release / "report.html", "held")
        page.click("[data-filter=warned]")
        assert reason in page.inner_text(".open .warnings")
        assert page.inner_text(".panel").count(reason) == 1


def test_a_tag_whose_figures_moved_without_training_is_not_called_unchanged(visit, later, tmp_path):
    job = later.copy(tmp_path)
    before = job.report()["tags"]["waits"]["threshold"]
    for badge in ("adjusted", "unchanged"):
        job.run("--set", "tags.waits.threshold=0.995")
        page = visit(job.current / "report.html", "waits")
        assert page.text_content(".open .badge") == badge
        assert (f"threshold {before} to 0.995" in page.text_content(".panel")) == (badge == "adjusted")


def test_a_tag_that_returns_has_its_history(visit, later, tmp_path):
    job = later.copy(tmp_path)
    job.run("--set", "tags=[{name: waits, positive: red_circle}]")
    job.run()
    rows = visit(job.current / "report.html", "restored").locator(".history [role=row] :first-child")
    assert rows.all_text_contents() == ["Release", "6", "3", "2", "1"]


def test_a_change_that_rounds_to_nothing_has_no_sign(visit, job, tmp_path):
    page = visit(rendered(job, tmp_path, change=MetricsChange(cti=-0.001, average_precision=-0.0001)))
    assert page.locator("td[title='Average precision 0.00']").text_content() == "0.00"


@pytest.mark.parametrize(
    ("basis", "cell", "words"), [("estimate", "estimate", "by an estimate"), ("audit", "audit 20", "audit: 20 answers")]
)
def test_a_row_and_its_panel_say_what_the_figures_rest_on(visit, job, tmp_path, basis, cell, words):
    share = {"labelled_share": 0.6, "labelled_share_interval": (0.5, 0.7)}
    page = visit(rendered(job, tmp_path, basis=basis, audited=20, **share), "<b>")
    assert page.text_content(".open .basis") == cell
    assert words in (text := card(page, "with 95%").text_content()) and "0.60 0.50–0.70" in text
    assert (card(page, "Tagged without the label").count(), card(page, "Tagged wrongly").count()) == (1, 0)


@pytest.mark.parametrize("width", [320, 1280])
def test_the_focus_never_lands_under_the_sticky_heading(visit, job, tmp_path, width):
    page = visit(rendered(job, tmp_path, copies=60), "tag_25", width=width)
    page.locator(f"{ROWS} button").last.focus()
    is_covered = """() => {
      const { x, y } = document.activeElement.getBoundingClientRect();
      return document.elementFromPoint(x + 2, y + 2)?.closest("tbody") == null;
    }"""
    for _ in range(55):
        page.keyboard.press("Shift+Tab")
        assert not page.evaluate(is_covered)


def test_the_table_shows_without_javascript(visit):
    assert names(visit(java_script_enabled=False)) == list(TAGS)
