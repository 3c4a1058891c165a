"""The review page in the system's Chromium, served by a real process."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

import psutil
import pytest

from jtp_dist.library.corrections import Corrections
from jtp_dist.storage import files
from tests.support import ENVIRONMENT, command

pytestmark = pytest.mark.slow
CARDS = "#grid .image"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        absent = pytest.fail if os.environ.get("JTP_DIST_TEST_EVERYTHING") == "1" else pytest.skip
        absent("Chromium is not installed, so the review page was not tested in a browser")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@contextmanager
def serving(job):
    words = command("review", job.manifest, "--json")
    with subprocess.Popen(words, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE) as process:
        try:
            yield process, json.loads(process.stdout.readline())["address"]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def job(browser, trained, open_review, tmp_path_factory):
    job = trained.copy(tmp_path_factory.mktemp("browsed"))
    open_review(job)
    return job


@pytest.fixture(scope="module")
def address(job):
    with serving(job) as (process, address):
        listening = [own.laddr for own in psutil.Process(process.pid).net_connections()]
        assert listening == [("127.0.0.1", urlsplit(address).port)]
        yield address
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


@pytest.fixture
def table(job):
    path = job.root / "tags.corrections.csv"
    path.unlink(missing_ok=True)
    return path


@pytest.fixture
def visit(browser, address, table):
    """Every page is held to asking nothing of another address, and to raising no error."""
    context = browser.new_context()
    context.set_default_timeout(120_000)  # Milliseconds. A busy machine is no fault.
    faults = []

    def visit(tag=None, view="missing", width=1280, address=address):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda asked: asked.url.startswith(address) or faults.append(asked.url))
        page.goto(address + (f"#{urlencode({'tag': tag, 'view': view})}" if tag else ""))
        page.wait_for_selector(CARDS if tag else "#overview a")
        return page

    yield visit
    context.close()
    assert faults == []


def shown(page, attribute="data-image"):
    return page.locator(CARDS).evaluate_all("(cards, name) => cards.map(card => card.getAttribute(name))", attribute)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        page.wait_for_selector("#grid:not([aria-busy=true])", state="attached")


def saved(page):
    page.wait_for_selector("#saving:text('All saved')")


def rows(table):
    return [(row.tag, row.image, row.label) for row in Corrections.read(table).rows]


def test_by_keyboard_alone(visit, table):
    page = visit()
    for _ in range(10):
        if page.evaluate("document.activeElement.textContent") != ">_<":
            page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_selector(CARDS)
    assert page.inner_text("#tag h1 bdi") == ">_<"
    first = shown(page)
    press(page, "y", "n", "s", "ArrowDown", " ")
    assert page.get_attribute("#large[open] img", "src") == f"images/large/{first[8]}"
    press(page, "y", "Escape", "u")
    saved(page)
    labels = [(first[0], "1"), (first[1], "0"), (first[2], "skip"), (first[8], "1"), (first[8], "undo")]
    assert rows(table) == [(">_<", *row) for row in labels]

    press(page, "Shift+N")
    assert rows(table)[5:] == [(">_<", image, "0") for image in first[3:]]
    assert len(shown(page)) == 20 and not set(shown(page)) & set(first)
    press(page, "Control+z")
    saved(page)
    assert shown(page) == first and shown(page, "data-answer") == ["1", "0", "skip"] + [""] * 17

    press(page, "4")
    page.wait_for_selector("[data-view=answered][aria-current]")
    assert shown(page) == first[2::-1]
    press(page, "y", "x")
    saved(page)
    assert rows(table)[-2:] == [(">_<", first[2], "1"), (">_<", first[1], "undo")]


def test_by_click_and_after_a_reload(visit):
    page = visit("red_circle", "suspect")
    card = page.locator(CARDS).first
    assert card.get_attribute("aria-label") == "0901.png: no answer"
    card.get_by_text("No", exact=True).click()
    card.get_by_text("saved", exact=True).wait_for()
    assert page.inner_text("[data-view=answered] b") == "1"
    page.click("[data-view=answered]")
    page.wait_for_selector("[data-view=answered][aria-current]")
    page.reload()
    assert page.locator(CARDS).get_attribute("aria-label") == "0901.png: no"
    page.wait_for_function("() => document.querySelector('#grid img').naturalWidth > 0")


def test_a_second_tab_does_not_overwrite_the_first(visit, table):
    one, other = visit("red_circle"), visit("red_circle")
    image = shown(one)[0]
    press(one, "y")
    saved(one)
    press(other, "Shift+N")
    assert "answered elsewhere" in other.inner_text("#problem")
    assert shown(other, "data-answer") == ["1"] + ["0"] * 19
    press(other, "u")
    saved(other)
    assert shown(other, "data-answer") == ["1"] + [""] * 19
    assert [row for row in rows(table) if row[1] == image] == [("red_circle", image, "1")]


def test_a_broken_table_is_explained_and_the_answer_is_saved_once_it_is_mended(visit, table):
    page = visit("red_circle")
    table.write_text("tag,path,label\nred_circle,pictures/0901.png,perhaps\n")
    press(page, "y")
    page.wait_for_selector("#problem:has-text('is unknown')")
    assert page.locator(".mark").first.inner_text() == "not saved"
    table.write_text("tag,path,label\nred_circle,pictures/0901.png,0\n")
    page.click("#problem button")
    saved(page)
    assert [row[2] for row in rows(table)] == ["0", "1"] and page.is_hidden("#problem")


def test_a_server_killed_during_a_save_has_every_answer_that_showed_as_saved(visit, job, table):
    with serving(job) as (process, address):
        page = visit("red_circle", address=address)
        first = shown(page)
        press(page, "y")
        saved(page)
        with files.locked(table.with_name(f".{table.name}.lock"), "the table"):  # This holds the next save up.
            press(page, "n")
            assert page.locator(".mark").all_inner_texts()[:2] == ["saved", "saving…"]
            process.kill()
            page.wait_for_selector("#problem:has-text('Not saved')")
    assert page.locator(".mark").all_inner_texts()[:2] == ["saved", "not saved"]
    assert rows(table) == [("red_circle", first[0], "1")]
    again = visit("red_circle")
    press(again, "n")
    saved(again)
    assert len(rows(table)) == 2


def test_a_new_tag_with_markup_in_its_name_grows_on_a_narrow_window(visit, table):
    name = "=</script><b>&amp;\"'#%20+"
    page = visit(width=360)
    page.fill("#start [name=tag]", name)
    page.keyboard.press("Enter")
    page.wait_for_selector("[data-view=library][aria-current]")
    page.fill("#find input", "-blue")
    press(page, "Enter", *"yyyyy", "1")
    page.wait_for_selector("[data-view=missing][aria-current]")
    assert all("-blue" in label for label in shown(page, "aria-label")[:3])
    assert page.inner_text("#advice code") == f"- {{name: {json.dumps(name)}}}"
    assert page.inner_text("#tag h1 bdi") == name and {row[0] for row in rows(table)} == {name}
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    press(page, "5")
    page.fill("#find input", "onerror")
    press(page, "Enter", " ")
    assert page.inner_text("#large code").startswith("<img src=x onerror=alert(1)>")
    press(page, "Escape")
    page.click("text=All tags")
    assert page.wait_for_selector("#overview tr:has(.new) a").inner_text() == name
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_written_tags_have_a_count_and_a_view(visit, job, tmp_path):
    assert not visit("red_circle").locator("[data-view=written]").is_visible()
    written = job.copy(tmp_path)
    written.cli(
        "predict", written.pictures / "0900.png", "--write", "captions", "--tags", "red_circle", "--threshold", 1e-30
    )
    with serving(written) as (_, address):
        assert visit(address=address).locator("#overview tr:has-text('red_circle') td").nth(3).text_content() == "1"
        page = visit("red_circle", "library", address=address)
        page.keyboard.press("6")
        page.wait_for_selector("[data-view=written][aria-current=page]")
        assert page.locator(f"{CARDS} .says").all_text_contents() == ["written, release 1"]
        assert "Written by release 1" in page.locator("#figures").text_content()
