import io
import os

import pytest
from PIL import Image

from jtp_dist.errors import InputError
from jtp_dist.images import formats
from jtp_dist.library import hashes
from jtp_dist.library.hashes import Hashes, hash_bytes
from jtp_dist.sources.listing import Entry, Listing
from jtp_dist.sources.walk import walk
from jtp_dist.storage.documents import Document, digest


class Library:
    """Ten images, and a record of which of them get read."""

    def __init__(self, folder, monkeypatch):
        self.root = folder / "pictures"
        self.hashes = folder / "hashes"
        self.store = self.hashes / digest("tree", self.root)
        self.root.mkdir()
        for number in range(10):
            self.draw(f"{number}.bmp", number)
        self.read = []
        hash_image = hashes._hash_image
        monkeypatch.setattr(
            hashes, "_hash_image", lambda folder, path: self.read.append(path.name) or hash_image(folder, path)
        )

    def draw(self, name, colour):
        file = io.BytesIO()
        Image.new("L", (20, 30), colour).save(file, "BMP")
        (self.root / name).write_bytes(file.getvalue())

    def listing(self):
        return Listing(self.root, "tree", entries=[Entry(*file, None) for file in walk(self.root)[0][0].images])

    def identify(self):
        """Check every hash, and return the names of the files that were read for it."""
        self.read.clear()
        listing = self.listing()
        hashed = Hashes(self.hashes).identify(listing)
        wanted = [hash_bytes((self.root / entry.path).read_bytes()) for entry in listing.entries]
        assert [row.tobytes().hex() for row in hashed.hashes] == wanted and hashed.found.all()
        assert len(list(self.store.iterdir())) == 1
        return sorted(self.read)

    def swap(self, name):
        """Put another image of the same size and mtime in a file's place."""
        before = (self.root / name).stat()
        while (self.root / name).stat().st_ctime_ns == before.st_ctime_ns:
            self.draw(name, 200)
            os.utime(self.root / name, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def library(tmp_path, monkeypatch):
    return Library(tmp_path, monkeypatch)


def test_only_new_and_changed_files_are_read_and_a_quiet_night_writes_nothing(library):
    assert len(library.identify()) == 10
    stored = list(library.store.iterdir())
    assert library.identify() == [] and list(library.store.iterdir()) == stored
    library.swap("3.bmp")
    library.draw(os.fsdecode(b"caf\xe9.bmp"), 99)
    (library.root / "5.bmp").unlink()
    assert library.identify() == ["3.bmp", os.fsdecode(b"caf\xe9.bmp")]


def test_an_upgrade_reads_only_what_had_changed_and_then_notices_a_swap(library):
    class Format1(Document):
        files: dict[str, tuple[int, int, str, int, int]]

    files = {
        path.name: (path.stat().st_size, path.stat().st_mtime_ns, hash_bytes(path.read_bytes()), 30, 20)
        for path in library.root.iterdir()
    }
    Format1(files=files).write(library.store.with_suffix(".json"))
    library.draw("1.bmp", 77)
    os.utime(library.root / "1.bmp", (5, 5))
    assert library.identify() == ["1.bmp"]
    assert Hashes(library.hashes).identify(library.listing()).shapes.tolist() == [[30, 20]] * 10
    library.swap("2.bmp")
    assert library.identify() == ["2.bmp"]


def test_hashes_are_saved_as_hashing_goes(library, monkeypatch):
    monkeypatch.setattr(hashes, "_CHUNK", 4)
    monkeypatch.setattr(hashes, "SAVE_SECONDS", 0)
    saved = []
    names = [f"{number}.bmp" for number in range(10)]
    remembered = Hashes(library.hashes).remembered
    monkeypatch.setattr(hashes.stop, "check", lambda: saved.append(remembered("tree", library.root, names).found.sum()))
    library.identify()
    assert saved[-3:] == [0, 4, 8]


def test_a_doubted_hash_and_a_damaged_store_are_made_again(library):
    library.identify()
    marking = Hashes(library.hashes)
    marking.mark_for_rehash(hash_bytes((library.root / "4.bmp").read_bytes()))
    assert library.identify() == ["4.bmp"]
    Hashes(library.hashes).clear_rehash_markers()
    (stored,) = library.store.iterdir()
    stored.write_bytes(stored.read_bytes()[:-1] + bytes([stored.read_bytes()[-1] ^ 1]))
    assert len(library.identify()) == 10


def test_a_store_of_a_newer_format_is_refused_and_left_alone(library):
    library.identify()
    (stored,) = library.store.iterdir()
    stored.write_bytes(stored.read_bytes().replace(b'"format":"2"', b'"format":"9"'))
    with pytest.raises(InputError, match="has format 9"):
        library.identify()
    assert list(library.store.iterdir()) == [stored]


def test_empty_and_oversized_files_are_hashed_and_one_that_vanished_is_named(library, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(hashes, "_PIECE_BYTES", 64)
    (library.root / "empty.png").touch()
    library.identify()
    library.draw("gone.bmp", 50)
    listing = library.listing()
    (library.root / "gone.bmp").unlink()
    assert Hashes(library.hashes).identify(listing).found.tolist() == [True] * 11 + [False]
    assert listing.warnings == [f"{library.root}/gone.bmp is left out: No such file or directory"]
