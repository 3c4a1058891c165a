import errno
import gzip
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from operator import attrgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jtp_dist.errors import InputError
from jtp_dist.library import corrections
from jtp_dist.library.corrections import Correction, Corrections, append, correction_for
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.library.path_index import PathIndex

A, B, C = "a" * 32, "b" * 32, "c" * 32


def table(tmp_path, content):
    path = tmp_path / "tags.corrections.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def answers(path, library=None, tags=("fox",), canonical=str):
    library = library or {"a.png": A, "b.png": B, "Café.png": C}
    index = PathIndex([(path.parent / "pictures", library, raw_hashes(library.values()))])
    return Corrections.read(path).answers(set(library.values()), index, tags, canonical)


def cells(path):
    return [row[:4] for row in Corrections.read(path).rows]


def test_a_missing_table_has_no_rows_and_an_empty_one_is_reported(tmp_path):
    missing = Corrections.read(tmp_path / "none.csv")
    empty = Corrections.read(table(tmp_path, "\ufeff\r\n"))
    assert (missing.rows, missing.warnings, empty.rows) == ([], [], [])
    assert "is empty" in empty.warnings[0]


def test_the_last_row_wins_whether_it_names_the_image_by_path_or_by_hash(tmp_path):
    rows = f"fox,pictures/a.png,1,\nfox,old.png,0,{A}\nfox,pictures/b.png,0,{B}\nfox,./pictures/b.png,skip,\n"
    assert answers(table(tmp_path, f"tag,path,label,image\n{rows}")).by_tag == {"fox": {A: "0", B: "skip"}}


def test_undo_withdraws_the_earlier_rows(tmp_path):
    rows = "fox,pictures/a.png,1\nfox,pictures/a.png,undo\nfox,lost.png,1\nfox,lost.png,undo\n"
    found = answers(table(tmp_path, f"tag,path,label\n{rows}"))
    assert (found.by_tag, found.gone, found.warnings) == ({}, [], [])


def test_a_row_follows_its_image_and_not_its_path(tmp_path):
    path = table(tmp_path, f"tag,path,label,image\nfox,pictures/a.png,1,{A}\n")
    assert answers(path, {"moved/z.png": A, "a.png": B}).by_tag == {"fox": {A: "1"}}
    replaced = answers(path, {"a.png": B})
    assert replaced.by_tag == {}
    assert [row.line for row in replaced.gone] == [2]
    assert "not that of the file now at pictures/a.png" in replaced.warnings[0]
    assert "pictures/a.png on line 2" in replaced.warnings[1]


def test_a_row_that_was_filled_down_never_hits_the_image_of_the_row_above(tmp_path):
    rows = f"fox,pictures/a.png,1,{A}\nfox,pictures/b.png,0,{A}\nfox,pictures/slip.png,0,{A}\n"
    path = table(tmp_path, f"tag,path,label,image\n{rows}")
    found = answers(path)
    assert (found.by_tag, [row.line for row in found.gone]) == ({"fox": {A: "1", B: "0"}}, [4])
    path.write_text(f"tag,path,label,image\n{rows.rpartition('fox')[0]}")
    moved = answers(path, {"z.png": A, "b.png": B})
    assert moved.by_tag == {"fox": {A: "1"}} and ":3: the image cell" in moved.warnings[0]


def test_an_image_that_was_answered_under_two_names_keeps_its_last_answer(tmp_path):
    path = table(tmp_path, f"tag,path,label,image\nfox,pictures/b.png,1,{A}\nfox,pictures/old.png,0,{A}\n")
    assert answers(path).by_tag == {"fox": {A: "0"}}


@pytest.mark.parametrize(
    "written",
    [
        "pictures\\cats\\Café.png",
        "Pictures/CATS/cafe\u0301.PNG",
        "{0}/pictures/cats/Café.png",
        "D:\\art\\pictures\\cats\\Café.png",
        "/Users/me/pictures/cats/Café.png",
        "file:///Users/me/pictures/cats/Caf%C3%A9.png",
        "cats/Café.png",
        "Café",
    ],
)
def test_paths_are_found_as_in_any_table(tmp_path, written):
    path = table(tmp_path, f"tag,path,label\nfox,{written.format(tmp_path)},1\n")
    assert answers(path, {"a.png": A, "cats/Café.png": C}).by_tag == {"fox": {C: "1"}}


@pytest.mark.parametrize("written", ["pictures/a.png", "{0}/pictures/a.png", "pictures/dogs/a.png", "other/a.png"])
def test_an_image_of_the_same_name_elsewhere_is_not_taken(tmp_path, written):
    found = answers(table(tmp_path, f"tag,path,label\nfox,{written.format(tmp_path)},1\n"), {"cats/a.png": A})
    assert (found.by_tag, len(found.gone)) == ({}, 1)


def test_a_path_that_fits_two_images_is_refused_unless_the_row_has_a_hash(tmp_path):
    library = {"a.png": A, "A.png": B}
    with pytest.raises(InputError, match=r":2: .* could be a\.png or A\.png"):
        answers(table(tmp_path, "tag,path,label\nfox,pictures/A.PNG,1\n"), library)
    assert answers(table(tmp_path, f"tag,path,label,image\nfox,A.PNG,1,{B}\n"), library).by_tag == {"fox": {B: "1"}}


def test_a_name_that_two_sources_have_is_refused(tmp_path):
    index = PathIndex((tmp_path / root, ["a.png"], raw_hashes([image])) for root, image in (("x", A), ("y", B)))
    with pytest.raises(InputError, match=r":3: .* could be in"):
        Corrections.read(table(tmp_path, "tag,path,label\nfox,y/a.png,1\nfox,a.png,1\n")).located(index)


@pytest.mark.parametrize(
    ("yes", "no", "encoding"),
    [
        ("WAHR", "FALSCH", "cp1252"),
        ("TOSI", "EPÄTOSI", "cp1252"),
        ("PRAWDA", "FAŁSZ", "cp1250"),
        ("ИСТИНА", "ЛОЖЬ", "cp1251"),
        ("DOĞRU", "YANLIŞ", "cp1254"),
        ("DOĞRU", "YANLIŞ", "utf-8-sig"),
        ("Oui", "non", "utf-16"),
        ("1,00", "0.0", "utf-8"),
    ],
)
def test_a_spreadsheets_own_words_for_yes_and_no_are_read(tmp_path, yes, no, encoding):
    path = table(tmp_path, f"tag;path;label\r\nfox;a.png;{yes}\r\nfox;b.png;{no}\r\n".encode(encoding))
    assert [row[2] for row in cells(path)] == ["1", "0"]


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_TAGS", "MAX_BYTES"])
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(corrections, limit, 2)
    with pytest.raises(InputError, match="the limit of"):
        Corrections.read(table(tmp_path, "tag,path,label\na,a.png,1\nb,a.png,1\nc,a.png,1\n"))


def test_a_row_is_for_the_tag_of_its_exact_name_or_else_of_its_label(tmp_path):
    rows = "".join(f"{tag},pictures/a.png,1\n" for tag in ("Fox", "Red Panda", "lupine", "new", "New"))
    tags = ["fox", "Fox", "red_panda", "wolf"]
    found = answers(table(tmp_path, f"tag,path,label\n{rows}"), None, tags, lambda x: x.replace("lupine", "wolf"))
    assert list(found.by_tag) == ["Fox", "red_panda", "wolf", "new"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("fox,a.png,maybe", ':2: the label "maybe" is unknown'),
        (",a.png,1", ":2: this row has no tag"),
        ("fox,,1", ":2: this row has no path"),
        ("<<<<<<< HEAD", ":2: git has marked a conflict"),
    ],
)
def test_a_faulty_row_is_named_and_the_table_is_left_alone(tmp_path, row, message):
    path = table(tmp_path, f"tag,path,label\n{row}\n")
    with pytest.raises(InputError, match=message):
        append(path, [Correction("fox", "b.png", "1", B)])
    assert path.read_text() == f"tag,path,label\n{row}\n"


def test_a_row_without_a_label_is_reported(tmp_path):
    read = Corrections.read(table(tmp_path, "tag,path,label\nfox,a.png,\n"))
    assert read.rows == [] and ":2: the label is empty" in read.warnings[0]


@pytest.mark.parametrize(
    ("stored", "expected", "encoding"),
    [
        ("tag,path,label\nfox,é.png,1", f"tag,path,label,image\nfox,é.png,1\n'=_=,b.png,0,{B}\n", "utf-8"),
        (
            "\ufeffMine\r\nLabel;Note;Image;Tag;Path\r\nTRUE;why;;fox;é.png\r\n",
            f"\ufeffMine\r\nLabel;Note;Image;Tag;Path\r\nTRUE;why;;fox;é.png\r\n0;;{B};'=_=;b.png\r\n",
            "utf-8",
        ),
        *(
            (
                "tag\tpath\tlabel\r\nfox\té.png\t1\r\n",
                f"tag\tpath\tlabel\timage\r\nfox\té.png\t1\r\n'=_=\tb.png\t0\t{B}\r\n",
                encoding,
            )
            for encoding in ("cp1252", "utf-16")
        ),
    ],
)
def test_rows_are_added_in_the_form_that_a_spreadsheet_saved(tmp_path, stored, expected, encoding):
    path = table(tmp_path, stored.encode(encoding))
    append(path, [Correction("=_=", "b.png", "0", B)])
    assert path.read_bytes() == expected.encode(encoding)
    assert cells(path) == [("fox", "é.png", "1", ""), ("=_=", "b.png", "0", B)]


@pytest.mark.parametrize(
    "stored",
    [
        b'{"tag": "fox", "path": "a.png", "label": 1}\n',
        gzip.compress(b"tag,path,label\nfox,a.png,1\n", mtime=0),
        "tag,path,label\nfox,é.png,1\n".encode("cp1252"),
    ],
    ids=["jsonl", "gzip", "cp1252"],
)
def test_a_form_that_cannot_take_the_row_is_read_but_never_rewritten(tmp_path, stored):
    path = table(tmp_path, stored)
    with pytest.raises(InputError, match="Save it as CSV in UTF-8"):
        append(path, [Correction("狐", "b.png", "0", B)])
    assert path.read_bytes() == stored and len(cells(path)) == 1


WORDS = st.text("a狐é'\"=+-@,;|<>_{[ ", min_size=1, max_size=6)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(WORDS.filter(str.strip), WORDS), min_size=1, max_size=3))
def test_any_tag_and_file_name_come_back_as_text(tmp_path_factory, named):
    path = tmp_path_factory.mktemp("table") / "corrections.csv"
    rows = [
        correction_for(path, "_".join(tag.split()), path.parent / f"{name}\n\udce9.png", A, "1") for tag, name in named
    ]
    for row in rows:
        append(path, [row])
    assert cells(path) == [row[:4] for row in rows]
    assert not any(line.lstrip('"').startswith(tuple("=+-@")) for line in path.read_text().splitlines())


def test_writers_side_by_side_lose_no_row(tmp_path):
    path = tmp_path / "corrections.csv"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: append(path, [Correction("fox", f"{n}.png", "1", A)]), range(12)))
    assert sorted(row[1] for row in cells(path)) == sorted(f"{n}.png" for n in range(12))


@pytest.mark.parametrize("header", ["tag,path,label", "tag,path,label,image"])
@pytest.mark.parametrize("keeps_it_open", [False, True])
def test_rows_that_a_person_appends_meanwhile_are_all_kept(tmp_path, header, keeps_it_open):
    path = table(tmp_path, f"{header}\n")
    answered = threading.Event()

    def by_hand():
        with path.open("ab", buffering=0) as held:
            for count in itertools.count(1):
                with nullcontext(held) if keeps_it_open else path.open("ab") as file:
                    file.write(f"wolf,{count}.png,1\n".encode())
                if answered.wait(0.001):
                    break
        return count

    with ThreadPoolExecutor(1) as threads:
        typed = threads.submit(by_hand)
        try:
            for number in range(20):
                append(path, [Correction("fox", f"{number}.png", "0", B)])
        finally:
            answered.set()
    rows = cells(path)
    assert [row for row in rows if row[0] == "fox"] == [("fox", f"{n}.png", "0", B) for n in range(20)]
    assert [row[1] for row in rows if row[0] == "wolf"] == [f"{n + 1}.png" for n in range(typed.result())]


@pytest.mark.parametrize("step", ["_rehearse", "added_rows.appending.append"])
def test_an_editors_save_during_a_write_is_kept_with_the_new_row(tmp_path, monkeypatch, step):
    path = table(tmp_path, "tag,path,label,image\n")
    saves = ["path;tag;label\na.png;wolf;1\n"]
    real = attrgetter(step)(corrections)

    def then_save(*arguments):
        result = real(*arguments)
        if saves:
            path.write_text(saves.pop())
        return result

    monkeypatch.setattr(f"{corrections.__name__}.{step}", then_save)
    append(path, [Correction("fox", "b.png", "0", B)])
    assert cells(path) == [("wolf", "a.png", "1", ""), ("fox", "b.png", "0", B)]


def test_a_full_disk_leaves_the_table_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = table(tmp_path, "tag,path,label\nfox,a.png,1\n")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError):
        append(path, [Correction("fox", "b.png", "0", B)])
    assert path.read_text() == "tag,path,label\nfox,a.png,1\n"


def test_a_linked_table_keeps_its_link_and_its_permissions(tmp_path):
    real = table(tmp_path, "tag,path,label\n")
    real.chmod(0o660)
    (link := tmp_path / "link.csv").symlink_to(real)
    append(link, [Correction("fox", "b.png", "0", B)])
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o660 and len(cells(real)) == 1
