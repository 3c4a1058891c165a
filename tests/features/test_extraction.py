from pathlib import Path

import pytest
import torch
from PIL import Image

from jtp_dist.errors import InputError, Stopped
from jtp_dist.features.extraction import Extractor, ImageFile
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.images import decoder, memory
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.model.base import Base
from jtp_dist.model.trunk import Trunk
from jtp_dist.runtime.compute import choose_device, choose_dtype
from tests.support import Job

REFERENCE = Path(__file__).parents[1] / "fixtures" / "reference"
BASE = Base.open(REFERENCE / "jtp3" / "base.safetensors")
PREPROCESSING = decoder.Preprocessing(128, BASE.background, BASE.resize)


def listed(folder):
    return [
        ImageFile(path, hash_bytes(path.read_bytes())) for path in sorted((REFERENCE / "images" / folder).iterdir())
    ]


GOOD = listed("good")[:12]


class SmallTrunk(Trunk):
    """Has memory for `room` patches at once."""

    room = 2**20

    def __call__(self, batch):
        self.asked.append(sum(image.size for image in batch) // 768)
        if self.asked[-1] > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().__call__(batch)


@pytest.fixture
def trunk():
    """On a GPU if there is one, with pinned copies and variable-length attention."""
    device = choose_device("auto")
    trunk = SmallTrunk.load(BASE, device, choose_dtype(device))
    trunk.asked = []
    return trunk


def extract(trunk, files, folder, workers=2, batch=None):
    failures, counts = {}, []
    with ShardWriter(folder) as writer:
        Extractor(trunk, PREPROCESSING, workers, batch).write(files, writer, failures.__setitem__, counts.append)
    assert sum(counts) + len(failures) == len(files)
    return FeatureStore(folder), failures


def assert_holds_each_as_if_alone(store):
    plain = Trunk.load(BASE, torch.device("cpu"), torch.float32)
    for file in GOOD:
        sample, wanted = store.read(file.hash), plain([decoder.decode(file.read(), PREPROCESSING)])
        found = torch.from_numpy(sample.features).view(torch.bfloat16).float()
        assert (found - wanted).norm() < 0.01 * wanted.norm()
        torch.testing.assert_close(torch.from_numpy(sample.key_scale), plain.key_scale(found), atol=0, rtol=0.01)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_image_is_stored_unpadded_and_failures_cost_only_themselves(trunk, workers, tmp_path, caplog):
    bad = [*listed("bad"), ImageFile(tmp_path / "gone.png", "0" * 32), ImageFile(GOOD[0].path, "1" * 32)]
    store, failures = extract(trunk, GOOD[:5] + bad + GOOD[5:], tmp_path, workers)
    assert [type(failures[file]).__name__ for file in bad] == ["Rejected"] * 4 + ["Unavailable"] * 2
    assert_holds_each_as_if_alone(store)
    assert not caplog.records


def test_the_batch_is_halved_after_running_out_of_memory_and_stays_so(trunk, tmp_path, caplog):
    trunk.room = 300
    store, _ = extract(trunk, GOOD, tmp_path, batch=4)
    assert trunk.asked[0] > 300 >= max(trunk.asked[1:])
    assert "out of memory on 4 images" in caplog.text
    assert_holds_each_as_if_alone(store)


def test_running_out_of_memory_on_one_image_stops_without_blaming_it(trunk, tmp_path):
    trunk.room = 0
    with pytest.raises(Stopped, match="out of memory on one image"):
        extract(trunk, GOOD, tmp_path)


def test_features_that_are_not_finite_are_never_stored(trunk, tmp_path, monkeypatch):
    monkeypatch.setattr(trunk, "positions", lambda grid: Trunk.positions(trunk, grid) * torch.nan)
    with pytest.raises(InputError, match="not finite"):
        extract(trunk, GOOD, tmp_path)
    assert not FeatureStore(tmp_path).shards()


@pytest.mark.slow
def test_an_image_that_never_fits_retrains_nothing_and_is_extracted_once_there_is_room(tmp_path, monkeypatch):
    job = Job(tmp_path, 48, tags=["red_circle"])
    job.change(defaults=job.settings["defaults"] | {"validation_samples": 3, "retrain_after": 0.01})
    Image.new("RGB", (3300, 3300), "red").save(job.pictures / "huge.webp")
    (job.pictures / "huge.txt").write_text("drawing, red_circle")
    with monkeypatch.context() as patched:
        patched.setattr(memory, "spare", lambda: 120 << 20)
        (lacking,) = job.run()["images"]["lacking"]
        assert lacking["path"].endswith("huge.webp") and "120 MiB are free" in lacking["reason"]
        assert job.plan()["tags"]["red_circle"]["action"] == "keep"
        job.add(100, [])  # The labels are now compared with the head's, and the huge image must not count as new.
        assert job.plan()["tags"]["red_circle"]["action"] == "keep"
        assert "huge.webp does not fit in memory" in job.cli("run").stderr
    images = job.run()["images"]
    assert (images["extracted"], images["lacking"]) == (1, [])
    assert job.plan()["tags"]["red_circle"]["action"] == "train"
