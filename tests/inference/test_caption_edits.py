from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.inference.captions.edit import Habits, add_tags, is_annotation
from jtp_dist.library.written.text import CaptionText
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.sidecars import MAX_BYTES

TAGS = ["arctic_fox", "ann_(artist)", "^_^"]
PLAIN = "arctic_fox, ann_(artist), ^_^"


def edited(content, tags=TAGS, library=(b"snow, tree",), **settings):
    sample = {f"{number}.txt": caption for number, caption in enumerate(library)}
    habits = Habits.of(sample, CaptionsSource(path=Path("/pictures"), **settings), tags)
    edit = add_tags(content, "a.txt", tags, habits)
    assert add_tags(edit.content, "a.txt", tags, habits).content == edit.content
    return edit


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", PLAIN),
        ("solo", f"solo, {PLAIN}"),
        ("solo, snow\r\n", f"solo, snow, {PLAIN}\r\n"),
        ("solo, snow, ", f"solo, snow, {PLAIN}, "),
        ("solo,snow", "solo,snow,arctic_fox,ann_(artist),^_^"),
        ("solo blue_sky\n", "solo blue_sky arctic_fox ann_(artist) ^_^\n"),
        ("solo\r\nblue sky\r\n", "solo\r\nblue sky\r\narctic fox\r\nann (artist)\r\n^_^\r\n"),
        (r"blue sky, bo \(artist\)", r"blue sky, bo \(artist\), arctic fox, ann \(artist\), ^_^"),
        ("(Arctic Fox:1.2), artist:ann (artist)", "(Arctic Fox:1.2), artist:ann (artist), ^_^"),
        ("solo, snow\nThe fox is in a field.", f"solo, snow, {PLAIN}\nThe fox is in a field."),
        ("The fox is in a field.\n", f"The fox is in a field.\n{PLAIN}\n"),
        ("狐，雪", "狐，雪，arctic_fox，ann_(artist)，^_^"),
    ],
)
def test_a_caption_keeps_its_own_style(before, after):
    edit = edited(before.encode())
    assert edit.content.decode() == after
    assert CaptionText(edit.content, edit.separator, None).without(edit.added).content.decode() == before


@pytest.mark.parametrize(
    ("library", "settings", "before", "after"),
    [
        ([b"solo blue_sky\r\n"], {}, b"", b"arctic_fox ann_(artist) ^_^\r\n"),
        ([b"solo blue_sky"], {}, b"solo", b"solo arctic_fox ann_(artist) ^_^"),
        ([b"solo blue_sky"], {}, b"solo, snow", f"solo, snow, {PLAIN}".encode()),
        ([rb"blue sky, bo \(artist\)"], {}, b"solo", rb"solo, arctic fox, ann \(artist\), ^_^"),
        ([b"solo, snow.", b"tree, sky."], {}, b"solo, snow.", f"solo, snow, {PLAIN}.".encode()),
        ([], {"style": "lines"}, b"one, two", b"one, two\narctic fox\nann (artist)\n^_^"),
        ([], {"separator": "|"}, b"solo | snow", b"solo | snow | arctic_fox | ann_(artist) | ^_^"),
    ],
)
def test_what_a_caption_does_not_show_comes_from_its_library(library, settings, before, after):
    assert edited(before, library=library, **settings).content == after


@pytest.mark.parametrize(
    ("mark", "encoding", "old", "tag", "setting"),
    [
        ("\ufeff", "utf-8", "solo, snow", "café", None),
        ("\ufeff", "utf-16-le", "solo, snow", "狐", None),
        ("\ufeff", "utf-16-be", "solo, snow", "狐", None),
        ("", "cp1252", "solo, café", "piñata", None),
        ("", "gbk", "狐狸, 雪地", "森林", "gbk"),
        ("", "gbk", "solo, snow", "森林", "gbk"),
    ],
)
def test_a_caption_keeps_its_encoding(mark, encoding, old, tag, setting):
    edit = edited(f"{mark}{old}\r\n".encode(encoding), [tag], encoding=setting)
    assert edit.content == f"{mark}{old}, {tag}\r\n".encode(encoding)
    assert CaptionText(edit.content, ", ", setting).without([tag]).content == f"{mark}{old}\r\n".encode(encoding)


def test_a_tag_that_would_not_be_read_back_is_left_out():
    edit = edited("solo, café".encode("cp1252"), ["狐", "fox"])
    assert (edit.content, edit.unfit) == ("solo, café, fox".encode("cp1252"), ["狐"])
    assert edited(b'["solo", "snow"]', ["fox"]).content == b'["solo", "snow"]'


@pytest.mark.parametrize("tagged_before", [[], [b"A photo of a tree in a field.\ntree"]])
def test_a_library_of_sentences_gets_a_line_of_tags(tagged_before):
    sentence = b"A photo of a fox in the snow."
    assert edited(sentence, library=[sentence, *tagged_before]).content == sentence + f"\n{PLAIN}".encode()


@pytest.mark.parametrize("library", [[b"snow, tree"], [b"solo, snow.", b"tree, sky."], None])
@pytest.mark.parametrize(
    "prose",
    [
        "Ein Fuchs sitzt im Schnee.",
        "Ein Fuchs, der schläft.",
        "Ein Fuchs sitzt im Schnee",
        "Лиса сидит в снегу!",
        "一只狐狸坐在雪地里。",
        "下雪了，一只狐狸坐在雪地里",
    ],
)
def test_prose_in_any_language_gets_the_tags_on_a_line_of_their_own(prose, library):
    first = edited(prose.encode(), ["fox"], library or [prose.encode()])
    assert first.content.decode() == f"{prose}\nfox"
    second = edited(first.content, ["wolf"], library or [prose.encode()])
    assert second.content.decode() == f"{prose}\nfox{second.separator}wolf"


def test_a_caption_never_grows_past_what_a_source_reads():
    full = b"solo, " + b"x" * (MAX_BYTES - 12)
    edit = edited(full, ["arctic_fox", "fox"])
    assert (edit.content, edit.unfit) == (full + b", fox", ["arctic_fox"])


@pytest.mark.parametrize(
    ("separator", "caption", "rest"),
    [
        (", ", "Fox, snow", "snow"),
        (", ", "snow, (fox:1.2), tree", "snow, tree"),
        (", ", "(fox, snow:1.2), tree", "(snow:1.2), tree"),
        (", ", "(snow, fox), tree", "(snow), tree"),
        (", ", "snow, species:fox.", "snow."),
        (", ", "arctic fox, fox tail, ann (fox)", "arctic fox, fox tail, ann (fox)"),
        (", ", "blue_sky fox solo", "blue_sky solo"),
        (" ", "solo fox snow\n", "solo snow\n"),
        (" ", "solo, arctic fox", "solo, arctic fox"),
        ("\n", "snow\r\nfox\r\ntree", "snow\r\ntree"),
        ("\n", "fox\nsnow", "snow"),
        (" / ", "snow / fox / tree", "snow / tree"),
    ],
)
def test_our_tag_is_cut_out_of_a_caption_that_was_rearranged(separator, caption, rest):
    assert CaptionText(caption.encode(), separator, None).without(["fox"]).content.decode() == rest


def test_only_rows_of_numbers_are_annotations():
    assert is_annotation(b"\xef\xbb\xbf0 0.5 0.5 0.2 1e-05\r\n\r\n12,30,-1,44\r\n")
    assert not any(map(is_annotation, [b"", b"2024", b"2023, 2024", b"1girl 2boys 3d 4k", b"0 1 2 3\nfox"]))


@given(
    st.lists(
        st.sampled_from(["fox", "Blue Sky", "a_b", "é", ",", ", ", " ", "\n", "\r\n", ".", "(", ":1.2)", "|", ";"])
    ),
    st.sampled_from([b"snow, tree", b"solo blue_sky", b"snow\ntree"]),
    st.lists(st.sampled_from([*TAGS, "fox", ">_<", "16:9", "c.c.", ";)", "a,b"]), unique=True),
)
def test_any_caption_only_gains_bytes_in_one_place_and_only_once(pieces, habit, tags):
    before = "".join(pieces).encode()
    after = edited(before, tags, [habit]).content
    gained = len(after) - len(before)
    assert any(after[:at] + after[at + gained :] == before for at in range(len(before) + 1))
