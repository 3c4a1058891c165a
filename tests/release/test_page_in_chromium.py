"""report.html in the system's Chromium. Every page is also held to making no request and logging no error."""

import os
import shutil
from unittest import mock
from urllib.parse import quote

import pytest

from jtp_dist.manifest.load import load_manifest
from jtp_dist.release.html import page as report_page
from jtp_dist.runtime import logs
from jtp_dist.storage import spreadsheet
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.releases import StoredRelease
from tests.support import DEFAULTS, FIXTURES, Job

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
    tags[3] |= {"test_fraction": 0.25}
    job = Job(tmp_path_factory.mktemp("page"), tags=tags, defaults=DEFAULTS | {"max_epochs": 3})
    for caption in sorted(job.pictures.glob("*.txt"))[::3]:  # No head can learn this, so it has mistakes to show.
        caption.write_text(f"{caption.read_text()}, arbitrary")
    for path in list(job.pictures.iterdir()):
        path.rename(path.with_name(f"<s>{path.name}"))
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


def rendered(job, folder, copies=None, thumbnails=True):
    """The job's page, or one with so many copies of its first tag, each with another average precision."""
    workspace = Workspace.of(load_manifest(job.manifest))
    release = StoredRelease.require(workspace)
    report, heads = release.report(), release.checkpoints()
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
    assert page.locator("#time .bars").last.locator("span").first.text_content() == "<b>"
    assert "<u>cut\\xff.png truncated" in page.locator("#files").inner_text()


def test_a_row_has_the_reports_status_figures_and_change(visit, job):
    page, tags = visit(), job.report()["tags"]
    assert page.locator(".badge").all_text_contents() == ["promoted", "unchanged", "unchanged", "unchanged", "failed"]
    tag = tags["<b>"]
    ranged = [
        "{:.2f} {:.2f}–{:.2f}".format(tag[name], *tag[f"{name}_interval"])
        for name in ("precision", "recall", "precision_at_prevalence")
    ]
    plain = [f"{tag['average_precision']:.2f}", f"{tag['cti']:.2f}", f"{tag['change']['cti']:+.2f}"]
    *cells, warnings = page.locator(ROWS).first.locator("td").all_text_contents()
    assert cells == ["promoted", *plain, *ranged, str(tag["train"]["positive"])]
    assert tag["warnings"][0] in warnings
    page.locator(ROWS).last.click()
    assert tags["<i>unseen"]["reason"].rstrip(".") in page.locator(".panel .failed").text_content()


def test_figures_say_which_images_they_are_from_and_whether_those_flatter(visit, job):
    assert "flatters" in card(visit(tag="<b>"), "on validation images, with").text_content()
    page, test = visit(tag=LONG), job.report()["tags"][LONG]["test"]
    assert "flatters" not in card(page, "on test images, with").text_content()
    assert f"of {test['positive']} positives" in card(page, "Thresholds").text_content()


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


def test_the_keyboard_opens_a_tag_and_its_link_opens_it_again(visit):
    page, name = visit(), list(TAGS)[2]
    page.locator(f"{ROWS} button").nth(2).press("Enter")
    page.reload()
    assert page.locator(".open th").text_content() == name
    page.locator(".open button").press("Enter")
    assert page.locator(".panel").count() == 0


def test_the_curves_have_every_candidate_and_epoch_and_the_slider_reads_the_validation_sheet(visit, job):
    page = visit(tag="<b>")
    lines = card(page, "validation loss").locator("polyline").all()
    assert [len(line.get_attribute("points").split()) for line in lines] == [3, 3, 3]  # The third: training loss.
    assert "lr 0.01" in card(page, "validation loss").text_content()
    thresholds = card(page, "Thresholds")
    assert thresholds.locator("polyline").count() == 3
    assert f"At {job.report()['tags']['<b>']['threshold']:.2f} " in thresholds.text_content()
    sheet = spreadsheet.loads((job.current / "validation.csv").read_bytes(), for_people=False)
    counts = [list(map(int, row[2:])) for row in sheet if row[0] == "<b>"]
    for step in (1, 35, 99):
        thresholds.locator("input").fill(str(step))
        tp, fp, tn, fn = counts[step - 1]
        assert f"tags {tp} of {tp + fn} positives and {fp} of {fp + tn} negatives" in thresholds.text_content()
    assert "NaN" not in page.locator(".panel").inner_html()


def test_the_worst_mistakes_come_first_with_thumbnails_unless_those_are_off(visit, job, tmp_path):
    _, *scores = spreadsheet.loads((job.current / "scores.csv").read_bytes(), for_people=True)
    negatives = sorted((-float(logit), path) for tag, path, label, logit in scores if (tag, label) == (">_<", "0"))
    for path, with_pictures in (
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
        assert sides == [96] * len(shown) * with_pictures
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
    for width in (320, 481, 861, 1101):  # The narrowest of each layout.
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("new Promise(requestAnimationFrame)")  # The resize event comes with the next frame.
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("thead .name").bounding_box()["width"] >= 120
        assert page.locator(".details td").first.bounding_box()["width"] > 0.9 * width


def test_a_thousand_tags_are_sorted_filtered_and_opened_and_only_then_drawn(visit, job, tmp_path):
    page = visit(rendered(job, tmp_path, copies=1000))
    assert (page.locator(ROWS).count(), page.locator("svg, img").count()) == (1000, 0)
    page.click("thead .short button")
    assert page.locator(f"{ROWS} th").first.text_content() == "tag_571"  # 571 · 7 + 3 = 4000.
    page.fill("#search", "tag_999")
    assert page.text_content("#count") == "1 of 1000 tags"
    page.click(f"{ROWS}:not([hidden])")
    assert page.locator(".panel svg").count() == 2


def test_the_table_shows_without_javascript(visit):
    assert names(visit(java_script_enabled=False)) == list(TAGS)
