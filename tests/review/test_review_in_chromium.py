"""The review page in the system's Chromium, served by a real process."""

import json
import os
import random
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

import psutil
import pytest
from werkzeug.serving import make_server

from jtp_dist.library.audit import Audits
from jtp_dist.library.corrections import Corrections
from jtp_dist.review.server import create_app
from jtp_dist.sources.demo import draw
from jtp_dist.storage import files
from tests.support import ENVIRONMENT, FIXTURES, command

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


@contextmanager
def serving_here(live):
    """The same from this process, which saves importing torch again. Nothing more is scored or pooled."""
    server = make_server("127.0.0.1", 0, create_app(live, "token"), threaded=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        yield f"http://127.0.0.1:{server.port}/token/"
    finally:
        server.shutdown()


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
    shutil.rmtree(job.workspace / "review/searched", ignore_errors=True)
    return path


@pytest.fixture
def visit(browser, address, table):
    """Every page is held to asking nothing of another address, and to raising no error."""
    context = browser.new_context()
    context.set_default_timeout(120_000)  # Milliseconds. A busy machine is no fault.
    faults = []

    def visit(tag=None, view="missing", width=1280, address=address, polling=True):
        origin = f"http://{urlsplit(address).netloc}/"
        page = context.new_page()
        if not polling:  # The page then learns nothing unless it is told to act.
            page.route("**/api/status*", lambda _: None)
        page.set_viewport_size({"width": width, "height": 900})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda asked: asked.url.startswith((origin, "about:")) or faults.append(asked.url))
        page.goto(address + (f"#{urlencode({'tag': tag, 'view': view})}" if tag else ""))
        page.wait_for_selector("#grid[aria-busy=false]" if tag else "#overview a", state="attached")
        return page

    yield visit
    context.close()
    assert faults == []


def shown(page, attribute="data-image"):
    return page.locator(CARDS).evaluate_all("(cards, name) => cards.map(card => card.getAttribute(name))", attribute)


def press(page, *keys):
    for key in keys:
        if key.startswith("Shift"):
            page.wait_for_selector("#rest-no:enabled")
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
    page.wait_for_selector("[data-view=answered] b:text-is('1')")
    page.click("[data-view=answered]")
    page.wait_for_selector("[data-view=answered][aria-current]")
    page.reload()
    assert page.locator(CARDS).get_attribute("aria-label") == "0901.png: no"
    page.wait_for_function("() => document.querySelector('#grid img').naturalWidth > 0")


def test_a_second_tab_does_not_overwrite_the_first(visit, table):
    one, other = visit("red_circle"), visit("red_circle", polling=False)
    image = shown(one)[0]
    press(one, "y")
    saved(one)
    press(other, "Shift+N")
    assert "another answer elsewhere" in other.inner_text("#problem")
    assert shown(other, "data-answer") == ["1"] + ["0"] * 19
    press(other, "u")
    saved(other)
    assert shown(other, "data-answer") == ["1"] + [""] * 19
    assert [row for row in rows(table) if row[1] == image] == [("red_circle", image, "1")]


def test_a_repeated_answer_is_written_after_another_tab_has_changed_it(visit, table):
    one, other = visit("red_circle", polling=False), visit("red_circle")
    image = shown(one)[0]
    for repeat in (lambda: press(one, "ArrowLeft", "y"), one.locator(CARDS).first.get_by_text("Yes").click):
        press(one, "ArrowLeft", "y")
        saved(one)
        other.wait_for_selector(f"{CARDS}[data-answer='1']")
        press(other, "ArrowLeft", "n")
        saved(other)
        repeat()
        saved(one)
        assert rows(table)[-2:] == [("red_circle", image, "0"), ("red_circle", image, "1")]


def test_rows_that_are_appended_by_hand_meanwhile_are_all_kept(visit, job, table):
    page = visit("red_circle", "library")
    press(page, "n")
    saved(page)
    by_hand = []
    stop = threading.Event()

    def append():
        while not stop.wait(0.01):
            by_hand.append(f"by_hand_{len(by_hand)}")
            with table.open("a", newline="") as file:
                file.write(f"{by_hand[-1]},pictures/0900.png,1,\r\n")

    editor = threading.Thread(target=append)
    editor.start()
    problems = set()
    try:
        for _ in range(19):
            press(page, "n")
            page.wait_for_selector("#saving:not(:text('Saving'))")
            problems.add(page.text_content("#problem span"))
    finally:
        stop.set()
        editor.join()
    assert problems == {""}
    assert [row[0] for row in rows(table) if row[0] != "red_circle"] == by_hand
    assert [row[1] for row in rows(table) if row[0] == "red_circle"] == shown(page)


def test_a_double_click_or_a_double_key_answers_one_page(visit, table):
    page = visit("red_circle", "library")
    first = shown(page)
    page.hover("#rest-no:enabled")
    page.mouse.down()
    page.mouse.up()
    page.wait_for_selector(f"{CARDS}[data-image='{first[0]}']", state="detached")
    page.hover("#rest-no:enabled")  # However late the second half comes.
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    saved(page)
    assert [row[1] for row in rows(table)] == first

    second = shown(page)
    page.evaluate("""() => new MutationObserver(() => document.body.dispatchEvent(
        new KeyboardEvent("keydown", {key: "N", shiftKey: true, bubbles: true})
    )).observe(document.querySelector("#grid"), {attributeFilter: ["aria-busy"]})""")
    press(page, "Shift+N")
    saved(page)
    assert [row[1] for row in rows(table)] == first + second

    page.locator(CARDS).first.get_by_text("Yes").dblclick()
    saved(page)
    assert [row[2] for row in rows(table)[40:]] == ["1"]


def test_back_shows_todays_answers_and_counts(visit, table):
    page = visit("red_circle", polling=False)
    first = shown(page)
    press(page, "y", "Shift+N", "n")
    saved(page)
    with table.open("a") as file:
        file.write(f"red_circle,,skip,{first[1]}\n")
    press(page, "b")
    assert shown(page) == first and shown(page, "data-answer") == ["1", "skip"] + ["0"] * 18
    assert page.inner_text("[data-view=answered] b") == "21"


def test_a_failed_save_can_be_tried_again_from_the_enlarged_image(visit, table):
    page = visit("red_circle", polling=False)
    table.write_text("tag,path,label\nred_circle,pictures/0901.png,perhaps\n")
    press(page, " ", "y")
    page.wait_for_selector("#problem:has-text('is unknown')")
    assert page.locator(f"{CARDS} .mark").first.inner_text() == "not saved"
    table.write_text("tag,path,label\nred_circle,pictures/0901.png,0\n")
    page.click("#problem button")  # This waits until nothing covers the button.
    saved(page)
    assert [row[2] for row in rows(table)] == ["0", "1"] and page.is_hidden("#problem")


def test_a_page_that_failed_to_load_comes_on_a_click_unless_answers_have_gone_on(visit):
    page = visit("red_circle", "library")
    for answered in (False, True):
        first = shown(page)
        for _ in range(2):  # The page has then seen the status, and does not try again by itself.
            page.wait_for_event("response", lambda response: "api/status" in response.url)
        page.route("**/api/page", lambda route: route.abort())
        press(page, "Enter")
        page.wait_for_selector("#problem:has-text('does not answer')")
        if answered:
            press(page, "y")
            page.unroute("**/api/page")
            page.wait_for_selector("[data-view=answered] b:text-is('1')")
            assert shown(page) == first
        else:
            page.unroute("**/api/page")
            page.dispatch_event("#problem button", "click")
            page.wait_for_selector(f"{CARDS}[data-image='{first[0]}']", state="detached")


def test_no_answer_is_lost_when_the_server_is_killed_and_started_again(visit, job, tmp_path):
    job = job.copy(tmp_path)
    table = job.root / "tags.corrections.csv"
    table.unlink(missing_ok=True)
    with serving(job) as (process, address):
        page, closed = (visit(tag, address=address) for tag in ("red_circle", ">_<"))
        first, other = shown(page), shown(closed)
        press(page, "y")
        for tab, answers in ((page, 1), (closed, 0)):
            tab.wait_for_selector(f"[data-view=answered] b:text-is('{answers}')")
        with files.locked(table.with_name(f".{table.name}.lock"), "the table"):  # This holds the next save up.
            press(page, "n")
            assert page.locator(".mark").all_inner_texts()[:2] == ["saved", "saving…"]
            process.kill()
            page.wait_for_selector("#problem:has-text('Not saved')")
    press(page, "s")
    assert page.locator(".mark").all_inner_texts()[:3] == ["saved", "not saved", "not saved"]
    press(closed, "y")
    closed.on("dialog", lambda warning: warning.accept())
    closed.goto("about:blank")
    with serving(job) as (_, again):
        assert again != address
        saved(visit("red_circle", address=again))
        saved(page)
        page.wait_for_selector("#problem", state="hidden")
        press(page, "y")
        visit(">_<", address=again).wait_for_selector("[data-view=answered] b:text-is('1')")
        saved(page)
    wanted = [("red_circle", *row) for row in zip(first, ["1", "0", "skip", "1"], strict=False)]
    assert sorted(rows(table)) == sorted([*wanted, (">_<", other[0], "1")])


def test_a_tag_grows_from_the_library_to_a_head_while_the_page_stays_open(visit, job, open_live, tmp_path):
    job = job.copy(tmp_path)
    (job.root / "tags.corrections.csv").unlink(missing_ok=True)
    job.manifest.write_text(job.manifest.read_text().partition("tags:")[0] + "tags: [red_circle]\n")

    def answer_the_page(most_yes=20):
        blue = [number for number, label in enumerate(shown(page, "aria-label")) if "-blue" in label]
        press(page, *("y" if n in blue[:most_yes] else "s" if n in blue else "n" for n in range(len(shown(page)))))
        press(page, "Enter")

    with serving_here(open_live(job)) as address:
        page = visit("Blue", "library", address=address)
        for most_yes in (4, 0, 0, 0):
            answer_the_page(most_yes)
        assert page.inner_text("#advice h3") == "Growing" and page.is_hidden("#advice code")
        page.click("text=Go on in Likely missing")
        page.wait_for_selector("[data-view=missing][aria-current]")
        while shown(page):
            answer_the_page()
        assert page.inner_text("#advice h3") == "Ready to train"

        lines = job.manifest.read_text().splitlines()
        assert f"replace line {len(lines)} with" in page.inner_text("#advice")
        job.manifest.write_text("\n".join([*lines[:-1], "tags: [red_circle"]))
        page.wait_for_selector("#problem:has-text('out of date')")
        job.manifest.write_text("\n".join([*lines[:-1], page.inner_text("#advice code")]))
        page.wait_for_selector("#tag h1 .badge:text-is('no head')")
        assert page.is_hidden("#problem") and "The next run trains it" in page.inner_text("#advice")
        home = visit(address=address)
        job.run("--tags", "Blue")
        page.wait_for_selector("#tag h1 .badge:text-is('published')")
        home.wait_for_selector("#overview tr:has-text('Blue') .published")
        assert page.is_hidden("#advice") and "The head's precision" in page.inner_text("#figures")


def test_examples_for_a_published_tag_count_in_the_next_run_and_a_broken_one_is_named(visit, job, open_live, tmp_path):
    job = job.copy(tmp_path)
    (job.root / "tags.corrections.csv").unlink(missing_ok=True)
    folder = job.root / "more"
    folder.mkdir()
    for number in range(3):
        (folder / f"{number}.png").write_bytes(draw(("red_circle",), random.Random(5000 + number)))
    shutil.copy(FIXTURES / "reference/images/bad/truncated.png", folder)

    def positives(report):
        return sum(report["tags"]["red_circle"][split]["positive"] for split in ("train", "validation"))

    before = positives(job.report())
    with serving_here(open_live(job)) as address:
        page = visit(address=address)
        page.fill("#start [name=tag]", "Red Circle")
        page.fill("#start [name=folder]", "more")
        page.keyboard.press("Enter")
        page.wait_for_selector(CARDS)
        assert page.inner_text("#tag h1 bdi") == "red_circle" and "truncated.png" in page.inner_text("#problem")
        assert page.locator("#figures dd").all_inner_texts()[:2] == [str(before + 3), "3"]
    assert positives(job.run("--set", "defaults.gate=false")) == before + 3


def test_the_head_shows_where_it_looks(visit):
    page = visit("red_circle")
    brightness = """async () => {
        const image = document.querySelector("#grid img");
        await image.decode();
        const context = new OffscreenCanvas(8, 8).getContext("2d");
        context.drawImage(image, 0, 0, 8, 8);
        return context.getImageData(0, 0, 8, 8).data.reduce((sum, value, at) => sum + (at % 4 < 3 ? value : 0), 0);
    }"""
    plain = page.evaluate(brightness)
    press(page, "h")
    assert 0.35 * plain < page.evaluate(brightness) < 0.7 * plain
    page.click("#look")
    assert page.evaluate(brightness) == plain
    assert visit("no_head", "library").is_hidden("#look")


def test_an_audit_is_drawn_on_a_click_and_shows_no_scores(visit, job, open_live, tmp_path):
    job = job.copy(tmp_path)
    (job.root / "tags.corrections.csv").unlink(missing_ok=True)
    for number in range(910, 950):
        job.add(number, ["red_circle"]).with_suffix(".txt").write_text("drawing")
    with serving_here(open_live(job, extract=True)) as address:
        page = visit("red_circle", "audit", address=address)
        assert shown(page) == [] and "more would settle" in page.inner_text("#audit")
        assert not (job.root / "tags.corrections.audit.json").exists()
        page.dblclick("#draw")
        page.wait_for_selector(CARDS)
        questions = [own.image for own in Audits.beside(job.root / "tags.corrections.csv").tags["red_circle"]]
        assert shown(page) == questions and len(questions) == 20
        assert set(page.locator(".score").all_text_contents()) == {""} and page.is_hidden("#look")
        press(page, "y", "n", "ArrowRight", "y", "Enter")
        assert shown(page) == [questions[2], *questions[4:]] and page.is_hidden("#draw")
        assert page.locator("#audit dd").all_inner_texts() == ["2", "1"]
        press(page, "Shift+Y")
        assert page.locator("#audit dd").all_inner_texts() == ["20", "19"] and page.is_visible("#draw")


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
    page.click("#advice summary")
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


def test_written_tags_have_a_count_and_a_view(visit, job, open_live, tmp_path):
    assert not visit("red_circle").locator("[data-view=written]").is_visible()
    written = job.copy(tmp_path)
    written.cli(
        "predict", written.pictures / "0900.png", "--write", "captions", "--tags", "red_circle", "--threshold", 1e-30
    )
    with serving_here(open_live(written)) as address:
        assert visit(address=address).locator("#overview tr:has-text('red_circle') td").nth(3).text_content() == "1"
        page = visit("red_circle", "library", address=address)
        page.keyboard.press("7")
        page.wait_for_selector("[data-view=written][aria-current=page]")
        assert page.locator(f"{CARDS} .says").all_text_contents() == ["written, release 1"]
        assert "Written by release 1" in page.locator("#figures").text_content()
