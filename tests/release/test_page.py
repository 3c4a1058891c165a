"""What report.html holds as a file. test_page_in_chromium.py has what it shows."""

import base64
import json
import re

import pytest

from jtp_dist.images import decoder
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.release.html.thumbnails import thumbnails_of
from jtp_dist.workspace.paths import Workspace
from tests.support import DEFAULTS, FIXTURES, Job


def page_of(job):
    return (job.current / "report.html").read_bytes()


def thumbnails_in(page):
    return json.loads(re.search(rb'id="thumbnails">(.*?)</script>', page)[1])


def test_a_quiet_nights_page_is_the_last_ones_byte_for_byte_and_a_busy_ones_is_not(tmp_path):
    job, pages = Job(tmp_path, tags=["red_circle"]), []
    (job.pictures / "cut.png").write_bytes((FIXTURES / "reference/images/bad/truncated.png").read_bytes())
    (job.pictures / "cut.txt").write_text("red_circle")
    for _ in range(3):
        job.run()
        pages.append(job.current.resolve() / "report.html")
    _, second, third = pages
    assert third.read_bytes() == second.read_bytes()
    assert third.samefile(second)
    assert b"No changes since release 1" in third.read_bytes()
    assert b"cut.png" in third.read_bytes()
    job.run("--set", "defaults.seed=1", "--set", "defaults.gate=false")
    assert b"<h1>Release 4</h1>" in page_of(job)
    assert job.cli("rollback").status == 0
    job.change(defaults=DEFAULTS | {"seed": 1})
    job.run()
    sixth = page_of(job)
    job.run()
    assert page_of(job) == sixth and b"No changes since release 5" in sixth and b'"badge restored"' in sixth


def test_a_night_on_which_a_tag_fails_is_never_quiet(tmp_path):
    job = Job(tmp_path, tags=["red_circle", "unseen"])
    for _ in range(2):
        job.run(status=1)
    assert b"<h1>Release 2</h1>" in page_of(job)


def test_with_thumbnails_off_no_image_is_stored_and_turning_them_on_trains_nothing(tmp_path):
    job = Job(tmp_path, tags=["arbitrary"], report={"thumbnails": False})
    for caption in sorted(job.pictures.glob("*.txt"))[::3]:  # No head can learn this, so it has mistakes to show.
        caption.write_text("arbitrary")
    job.run()
    assert thumbnails_in(page_of(job)) is None
    assert not (job.workspace / "thumbnails").exists()
    assert job.run("--set", "report.thumbnails=true")["tags"]["arbitrary"]["status"] == "unchanged"
    thumbnails = thumbnails_in(page_of(job))
    assert thumbnails
    job.run()
    assert not any(text.encode() in page_of(job) for text in thumbnails.values())
    sources = {hash_bytes(path.read_bytes()): path.read_bytes() for path in job.pictures.glob("*.png")}
    assert all(base64.b64decode(text) == decoder.thumbnail(sources[image]) for image, text in thumbnails.items())


@pytest.fixture
def kept(tmp_path):
    """An image whose thumbnail was made once: its file, the thumbnail's, and a way to ask again."""
    path, workspace = Job(tmp_path, pictures=0).add(0), Workspace(tmp_path / "workspace", tmp_path / "cache")
    image = hash_bytes(path.read_bytes())

    def ask():
        return thumbnails_of({image: str(path)}, workspace).get(image)

    assert ask()
    return path, workspace.thumbnail(image), ask


def test_a_cut_thumbnail_is_made_again(kept):
    _, thumbnail, ask = kept
    whole = thumbnail.read_bytes()
    thumbnail.write_bytes(whole[:-9])
    assert ask() == thumbnail.read_bytes() == whole


def test_an_image_that_was_changed_or_deleted_is_not_shown(kept):
    path, _, ask = kept
    path.write_bytes(path.read_bytes() + b"\n")
    assert ask() is None
    path.unlink()
    assert ask() is None
