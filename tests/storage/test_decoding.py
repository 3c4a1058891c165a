import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.errors import InputError
from jtp_dist.storage import decoding

READERS = [
    lambda path: decoding.read_text(path, 2**20).text,
    lambda path: "".join(decoding.read_lines(path)),
]


@pytest.mark.parametrize("read", READERS)
@given(
    lines=st.lists(st.text("abc ,éß€’", min_size=1).map("fox {}".format), min_size=1),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_text_reads_the_same_however_it_was_saved(tmp_path_factory, read, lines, encoding, newline, pack):
    path = tmp_path_factory.getbasetemp() / "saved"
    lines = [" ".join(line) for line in lines]  # Windows-1252 letters side by side can be valid UTF-8.
    path.write_bytes(pack(newline.join(lines).encode(encoding)))
    assert read(path) == "\n".join(lines)


@pytest.mark.parametrize("read", READERS)
def test_windows_1252_may_show_late_in_a_file(tmp_path, read):
    (tmp_path / "a").write_bytes("猫\n".encode() * 50_000 + b"caf\xe9")
    assert read(tmp_path / "a") == "猫\n" * 50_000 + "café"


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("ascii_lines", [0, 100_000])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("猫、犬", "shift_jis"),
        ("狐狸, 雪地\n猫", "gbk"),  # The last line alone is valid UTF-8.
        ("лиса, снег, зима", "cp1251"),
        ("여우, 고양이", "cp949"),
        ("fox, café\n", "cp1252"),
        ("fox, naïve, niño", "cp1252"),
    ],
)
def test_a_code_page_is_detected_wherever_it_first_shows(tmp_path, read, ascii_lines, text, encoding):
    text = "fox, snow\n" * ascii_lines + text
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read(tmp_path / "a") == text


@pytest.mark.parametrize("read", READERS)
@given(
    text=st.sampled_from(["BM", "ID3", "# coding: cp1251\nя", "\x1b$B"])
    | st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))
)
def test_valid_utf_8_is_never_taken_for_anything_else(tmp_path_factory, read, text):
    path = tmp_path_factory.getbasetemp() / "valid"
    path.write_bytes(text.encode())
    assert read(path) == text


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"fox\n" * 100, mtime=0)[:-9], "unfinished gzip"),
        (b"PK\x03\x04rest", "export the sheet as CSV"),
        (b"fox \x81\xff\x98", "save the text as UTF-8"),
        (bytes(100), "not text"),
        (b"fox, snow\0", "zero bytes"),
        ("arctic fox, café, sn\0ow\n".encode(), "zero bytes"),
        ("arctic fox, café, sno\0w,\n".encode(), "zero bytes"),
    ],
)
def test_what_is_not_text_is_refused_with_the_cause(tmp_path, read, content, cause):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a")


def test_a_zero_byte_deep_in_a_table_does_not_make_it_binary(tmp_path):
    text = "fox, snow\n" * 20_000 + "café\0\n"
    (tmp_path / "a").write_bytes(text.encode())
    assert "".join(decoding.read_lines(tmp_path / "a")) == text


@pytest.mark.parametrize(
    ("words", "encoding"), [("лиса волк", "cp1251"), ("кот пёс", "cp1251"), ("여우 늑대", "cp949")]
)
def test_paths_do_not_drown_out_the_few_words_of_a_short_table(words, encoding):
    text = "path,tags\n" + "".join(f'images/{number}.png,"{word}"\n' for number, word in enumerate(words.split() * 2))
    assert decoding.decode(text.encode(encoding), "t.csv").text == text
