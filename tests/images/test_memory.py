import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from jtp_dist.errors import Stopped
from jtp_dist.features.extraction import ImageFile
from jtp_dist.images import formats, memory
from jtp_dist.images.decoder import Preprocessing

MIB = 1 << 20


def webp(side):
    file = io.BytesIO()
    Image.new("RGB", (side, side), "red").save(file, "WEBP", method=0)
    return file.getvalue()


@pytest.mark.parametrize(("budget", "together"), [(1000 * MIB, 4), (100 * MIB, 2), (10 * MIB, 1)])
def test_as_many_images_are_decoded_at_once_as_the_budget_holds(budget, together, monkeypatch):
    monkeypatch.setattr(memory, "for_decoding", memory.Budget(budget))
    meeting = threading.Barrier(together, timeout=30)
    inside = []
    counts = []

    def render(image):
        inside.append(image)
        meeting.wait()
        counts.append(len(inside))
        pixels = image.numpy()
        meeting.wait()
        inside.pop()
        return pixels

    with ThreadPoolExecutor(4) as threads:
        # Each is taken to need 41 MiB.
        assert len(list(threads.map(lambda content: formats.read(content, render), [webp(1000)] * 4))) == 4
    assert max(counts) == together


def test_the_budget_grows_with_the_decoders_and_stays_within_the_spare_memory(monkeypatch):
    monkeypatch.setattr(memory, "for_decoding", memory.Budget(0))
    monkeypatch.setattr(memory, "for_files", memory.Budget(0))
    monkeypatch.setattr(memory, "_local_ranks", 1)
    sizes = []
    for spare, decoders, ranks in [(1 << 40, 2, 1), (1 << 40, 64, 1), (800 * MIB, 64, 2)]:
        monkeypatch.setattr(memory, "spare", lambda spare=spare: spare)
        memory.plan_for(decoders, ranks)
        sizes.append(memory.for_decoding.size // MIB)
    assert sizes == [1024, 4096, 200]


def test_a_process_without_room_for_an_ordinary_image_stops_and_names_it(tmp_path, monkeypatch):
    (tmp_path / "small.webp").write_bytes(webp(100))
    monkeypatch.setattr(memory, "for_decoding", memory.Budget(MIB))
    monkeypatch.setattr(memory, "spare", lambda: 2 * MIB)
    with pytest.raises(Stopped, match=r"out of memory at .*small\.webp"):
        ImageFile(tmp_path / "small.webp").decode(Preprocessing(64, "black", "lanczos"))
