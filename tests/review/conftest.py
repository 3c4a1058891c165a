import pytest

from jtp_dist.manifest.load import load_manifest
from jtp_dist.review.live import LiveReview
from jtp_dist.runtime.world import LocalRank
from tests.support import Job


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A job with a release. Its library has a missing label, a wrong one, and a picture without a caption."""
    tags = ["red_circle", {"name": ">_<", "positive": "stripes"}]
    job = Job(tmp_path_factory.mktemp("reviewed"), pictures=120, tags=tags, defaults={"force": True})
    job.change(sources=[job.settings["sources"][0] | {"complete": False}])
    for number, shown, caption in ((900, ["red_circle"], "drawing"), (901, [], "drawing, red_circle")):
        job.add(number, shown).with_suffix(".txt").write_text(caption)
    job.add(902, ["red_circle"]).with_suffix(".txt").unlink()
    for path in list(job.pictures.glob("000*")):
        path.rename(path.with_name(f"<img src=x onerror=alert(1)>{path.name}"))
    for caption in list(
        job.pictures.glob("*.txt")
    ):  # Only their names tell of blue squares, which tests grow as a tag.
        if "blue_square" in caption.read_text():
            caption.with_suffix(".png").rename(caption.with_name(f"{caption.stem}-blue.png"))
            caption.with_name(f"{caption.stem}-blue.txt").write_text(caption.read_text().replace(", blue_square", ""))
            caption.unlink()
    job.run()
    return job


@pytest.fixture
def job(trained, tmp_path):
    return trained.copy(tmp_path)


@pytest.fixture(scope="session")
def open_live():
    def open_live(job, extract=False):
        """A review that has done all of its work, also for each head."""
        live = LiveReview(job.manifest, lambda: load_manifest(job.manifest), LocalRank("cpu"), extract)
        for tag in (None, *live.latest.reviewed.listed):
            live.latest.coverage(tag)
            while live.latest.work():
                pass
        return live

    return open_live


@pytest.fixture(scope="session")
def open_review(open_live):
    return lambda job, extract=False: open_live(job, extract).latest
