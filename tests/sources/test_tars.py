import gzip
import io
import os
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jtp_dist.errors import InputError
from jtp_dist.sources import tars
from jtp_dist.sources.reading import list_images, read_image, tar_of

MEMBERS = {"a.png": b"first", "a.txt": b"fox", "in/b.JPG": b"second" * 200, "c.webp": b"third"}


def tar_bytes(members, **options):
    """A member is its bytes, or a link's type and target."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                member.type, member.linkname = content
                content = b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def contents(path, hashes=None):
    return {str(found).rpartition(".tar/")[2]: read_image(found, hashes) for found in list_images(path, (), hashes)}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.dictionaries(
        st.text("aB0 é猫\udce9[%", min_size=1, max_size=130), st.binary(min_size=1, max_size=1100), min_size=1
    ),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from(["", "./", "/"]),
)
def test_every_image_is_listed_and_read_by_its_path(tmp_path_factory, members, format, lead):
    path = tmp_path_factory.mktemp("tars") / "0.tar"
    path.write_bytes(tar_bytes({f"{lead}{name}.png": content for name, content in members.items()}, format=format))
    assert contents(path) == {f"{name}.png": content for name, content in members.items()}


def test_links_are_followed_and_clutter_and_paths_out_of_the_tar_are_skipped(tmp_path, caplog):
    others = {
        "in": (tarfile.DIRTYPE, ""),
        "hard.png": (tarfile.LNKTYPE, "./a.png"),
        "in/soft.png": (tarfile.SYMTYPE, "../c.webp"),
        "broken.png": (tarfile.SYMTYPE, "nothing"),
        **dict.fromkeys(["._a.png", "__MACOSX/a.png", "../out.png", "clip.mp4"], b"no"),
    }
    (tmp_path / "0.tar").write_bytes(tar_bytes(MEMBERS | others, pax_headers={"comment": "as git writes"}))
    found = contents(tmp_path)
    assert sorted(found) == ["a.png", "c.webp", "hard.png", "in/b.JPG", "in/soft.png"]
    assert (found["hard.png"], found["in/soft.png"]) == (b"first", b"third")
    assert not caplog.records


def test_of_joined_tars_all_members_are_read_and_the_last_of_a_name_counts(tmp_path, caplog):
    (tmp_path / "0.tar").write_bytes(tar_bytes(MEMBERS) + tar_bytes({"a.png": b"newer", "d.png": b"fourth"}))
    found = contents(tmp_path)
    assert (len(found), found["a.png"], found["d.png"]) == (4, b"newer", b"fourth")
    assert not caplog.records


@pytest.mark.parametrize(
    ("damage", "whole"),
    [
        (lambda content: content[:2048], ["a.png"]),
        (lambda content: content[:2100], ["a.png"]),
        (lambda content: content[:3000], ["a.png"]),
        (lambda content: content[:2048] + b"x" * 512 + content[2560:], ["a.png", "c.webp"]),
        (lambda content: content[:2048] + bytes(2**21), ["a.png"]),
        (lambda content: content[:2048] + bytes(2**21) + content[4096:], ["a.png", "c.webp"]),
    ],
    ids=["between members", "in a header", "in an image", "a damaged header", "zeros at the end", "a hole"],
)
def test_a_cut_or_damaged_tar_gives_its_whole_members_and_a_warning(tmp_path, caplog, damage, whole):
    (tmp_path / "0.tar").write_bytes(damage(tar_bytes(MEMBERS)))
    assert contents(tmp_path) == {name: MEMBERS[name] for name in whole}
    assert "0.tar is cut short or damaged at byte 2,048" in caplog.text


def test_a_member_in_which_the_zeros_begin_is_left_out(tmp_path, caplog):
    (tmp_path / "0.tar").write_bytes(tar_bytes(MEMBERS)[:3000] + bytes(2**15))
    assert contents(tmp_path) == {"a.png": b"first"}
    assert "0.tar is cut short or damaged" in caplog.text


@pytest.mark.parametrize("blocks", range(20))
def test_padding_is_no_damage(tmp_path, caplog, blocks):
    (tmp_path / "0.tar").write_bytes(tar_bytes({"a.png": bytes(512 * blocks + 1)}) * 2)
    assert list(contents(tmp_path)) == ["a.png"] and not caplog.records


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("0.tar.gz", gzip.compress(tar_bytes(MEMBERS)), r"0\.tar\.gz is compressed.*Decompress"),
        ("0.tar", gzip.compress(tar_bytes(MEMBERS)), r"0\.tar is compressed"),
        ("0.tar", b"<html>Not found</html>", "is not a tar file"),
        ("0.tar", b"", "is not a tar file"),
        ("0.tar", tar_bytes({}), "holds no images"),
    ],
    ids=["gzip", "gzip by another name", "a web page", "empty", "without members"],
)
def test_what_cannot_be_read_in_place_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list_images(tmp_path)


def test_a_compressed_tar_may_stay_beside_its_plain_copy(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes(MEMBERS))
    (tmp_path / "0.tar.gz").write_bytes(gzip.compress(tar_bytes(MEMBERS)))
    assert len(list_images(tmp_path)) == 3


def test_a_folder_with_loose_images_stands_for_those_alone(tmp_path, caplog):
    tar = tmp_path / "backup.tar"
    tar.write_bytes(tar_bytes(MEMBERS))
    (tmp_path / "loose.png").write_bytes(b"loose")
    assert list_images(tmp_path) == [tmp_path / "loose.png"]
    assert "not read unless named: backup.tar" in caplog.text
    assert list_images(tar / "in/b.JPG") == [tar / "in/b.JPG"]
    assert (tar_of(tar / "in/b.JPG"), tar_of(tmp_path / "loose.png")) == (tar, None)
    with pytest.raises(InputError, match=r"backup\.tar/gone\.png does not exist"):
        list_images(tar / "gone.png")


def test_a_stored_index_serves_until_the_tar_changes_and_is_made_again_when_damaged(tmp_path, monkeypatch):
    path = tmp_path / "0.tar"
    hashes = tmp_path / "hashes"
    scans = []
    scan = tars._scan
    monkeypatch.setattr(tars, "_scan", lambda path: scans.append(path) or scan(path))

    def in_a_new_process():
        tars._open.cache_clear()
        return contents(path, hashes), len(scans)

    path.write_bytes(tar_bytes({"a.png": b"first", "b.png": b"other"}))
    assert in_a_new_process() == in_a_new_process() == ({"a.png": b"first", "b.png": b"other"}, 1)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(tar_bytes({"b.png": b"moved", "a.png": b"later"}))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert in_a_new_process() == ({"a.png": b"later", "b.png": b"moved"}, 2)
    (index,) = (hashes / "tars").iterdir()
    index.write_bytes(index.read_bytes().replace(b"a.png", b"A.png"))
    assert in_a_new_process() == ({"a.png": b"later", "b.png": b"moved"}, 3)
