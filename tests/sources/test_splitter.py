from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.listing import Listing, Style
from jtp_dist.sources.text.reader import LabelReader
from jtp_dist.sources.text.splitter import Splitter
from jtp_dist.sources.text.styles import guess

COMMAS = ["wolf, deep snow", "cat, sofa", "owl, night sky"]
SPACES = ["wolf deep_snow", "cat red_sofa", "owl night_sky"]
LINES = ["wolf\ndeep snow", "cat\nsofa", "owl\nnight sky"]
REAL = [
    *("smile_:)", "sad_:("),
    *("steins;gate", ";)", ";d", ";_;", ":|", "|_|", "<|>_<|>", "||_||", ">:(", ":)", ":3", "(o)_(o)", "^_^", "..."),
    *("bow_(weapon)", "(9)", "c.c.", "dr._who", "d.va", "super_mario_bros._3", "16:9", "re:zero", "3_toes", "!?"),
    *("male/female", "the_lion_king", "a_hat_in_time", "fate/stay_night:_heaven's_feel", "k-on!", "tom_&_jerry"),
    *("1:1", "100%_cotton", "web_2.0", "re:zero_kara_hajimeru_isekai_seikatsu_second_season"),
]
ONLY_IF_NAMED = [
    "hello,_world",
    "[oshi_no_ko]",
    "ac|dc",
    "yes;_no",
    "bros.",
    "a_fox_is_here.",
    "tags:_many",
    "(fox:1.2)",
    "ichigo_100%",
]


def parse(texts, named=(), **settings):
    listing = Listing(Path("set"))
    reader = LabelReader(listing, CaptionsSource(path="set", **settings), named)
    reader.add(dict(enumerate(texts)), "captions")
    found = [reader.labels(number) for number in range(len(texts))]
    reader.finish("set")
    return found, listing.warnings


@pytest.mark.parametrize(
    ("text", "beside"),
    [
        *(
            (text, COMMAS)
            for text in [
                "(red fox:1.2), snow",
                "((red fox)), [snow]",
                "{{red fox}}, {snow}",
                "(red fox, snow:0.9)",
                "( red fox : 1.3 ), ((snow:2))",
                "1.2::red fox::, 0.5::snow ::",
                "1.2::red fox, snow::",
                "<lora:foxes:0.8> red fox BREAK snow",
                "red fox, snow\nNegative prompt: blurry, wolf\nSteps: 20, Seed: 1",
                "red fox ||| snow",
                "red fox, |||snow",
                "red fox;;;snow",
                "red fox; snow;",
                "red fox，snow",
                "red&#32;fox,&nbsp;snow",
                "red fox, snow. The light is low, and a wolf is near.",
                "red fox, snow\nIm Schnee liegt ein Wolf, während es dunkel wird.",
                "red fox, snow\nВолк лежит в снегу!",
                "red fox, snow\n一只狼坐在雪地里。",
                "red fox: 0.95, snow:0.5, owl: 0.1",
                "red fox (0.95), snow (50%), owl (3%)",
                "red fox 0.95; snow 1.0; owl 1e-05",
                "red fox=1, snow=1, owl=0",
                "red fox: 0,95, snow: 0,8, owl: 0,1",
                "(0.953) red fox, (0.500) snow, (0.012) owl",
                "red fox,0.95\nsnow,0.8\nowl,0.1",
                "0.95\tred fox\n0.8\tsnow\n0.1\towl",
                "Tags: red fox: 0.9, snow: 0.8",
                "A quiet scene at dusk. red fox, snow",
                "red fox, snow\nA wolf stands in a wide field at dusk\nA painting of a small one far away",
                "a wolf stands in a wide field at dusk\nred fox, snow",
                "red fox. Flakes fall softly outside. snow",
                "Species: red fox\nGeneral tags: snow",
                "Animal: red fox\nWeather: snow",
                "Tags: red fox, snow",
                "['red fox' 'snow']",
                "['red fox'\n 'snow']",
                '["red fox", "snow", null]',
                "('red fox', 'snow')",
                "array(['red fox', 'snow'], dtype='<U7')",
                "[np.str_('red fox'), np.str_('snow')]",
                "{'species': ['red fox'], 'general': ['snow']}",
                "{red fox,snow}",
                '[["red fox", 0.9], ["snow", 0.5], ["owl", 0.1]]',
                '[{"name": "red fox", "score": 0.9}, {"name": "snow"}, {"name": "owl", "confidence": 0.1}]',
            ]
        ),
        ("(red_fox:1.2) ((snow))", SPACES),
        ("red_fox:0.9 snow:0.8 owl:0.1", SPACES),
        ("red_fox: 0.9 snow: 0.8 owl: 0.1", SPACES),
        ("red fox: 0.9\nsnow: 0.8\nowl: 0.1", ["wolf: 0.9\ncat: 0.7"]),
        ("red_fox snow\nA wolf stands in the field.", SPACES),
        ("species: red_fox\ngeneral: snow", SPACES),
        ("red fox, snow.", ["wolf, tree.", "cat, sofa."]),
        ("red fox|snow", ["wolf|tree", "cat"]),
        ("red fox | snow", ["wolf | deep_snow", "cat"]),
        ("red_fox;snow", ["wolf;deep snow", "cat"]),
        ("red fox > snow", ["animals > wolf, places > forest"]),
        (("red fox|snow",), [("animals|wolf", "places|forest")]),
        ("red fox,snow", ["my_style,fox,deep snow", "my_style,blue sky"]),
        ("red fox\nsnow", ["someone\nwolf\ntree, night", "someone\ncat\nsofa, lamp, rug"]),
    ],
)
def test_every_spelling_gives_the_same_labels(text, beside):
    (found, *others), warnings = parse([text, *beside])
    assert found.labels == ("red_fox", "snow")
    assert "wolf" in others[0].labels or "fox" in others[0].labels
    assert warnings == []


@pytest.mark.parametrize(("separator", "beside"), [(", ", COMMAS), (" ", SPACES), ("\n", LINES)])
@pytest.mark.parametrize("label", REAL + ONLY_IF_NAMED)
def test_real_labels_survive(label, separator, beside):
    named = [label] if label in ONLY_IF_NAMED else []
    spellings = [label] if separator == " " or not label[0].isalpha() else [label, label.replace("_", " ")]
    for spelt in spellings:
        found, warnings = parse([f"{spelt}{separator}red_fox", f"red_fox{separator}{spelt}", *beside], named)
        assert [each.labels for each in found[:2]] == [(label, "red_fox"), ("red_fox", label)]
        assert warnings == []


def test_a_named_label_survives_among_its_own_separators():
    found, _ = parse(["fox|:||snow", "ac|dc|snow", "wolf|tree"], [":|", "ac|dc"])
    assert [each.labels for each in found] == [("fox", ":|", "snow"), ("ac|dc", "snow"), ("wolf", "tree")]
    found, _ = parse(["male/female/fox"], ["male/female"], separator=["/"])
    assert found[0].labels == ("male/female", "fox")
    assert parse(["say hello, world peace"], ["hello,_world"])[0][0].labels == ("say_hello", "world_peace")


def test_one_real_label_does_not_make_its_mark_a_separator():
    found, _ = parse(["steins;gate", "steins;gate", "fox"])
    assert found[0].labels == ("steins;gate",)


def test_emphasis_keeps_a_labels_own_brackets():
    found, _ = parse([r"(bow \(weapon\):1.1), (bat (animal)), (:3:1.2), (16:9:1.2), (猫), (fox:0)"])
    assert found[0].labels == ("bow_(weapon)", "bat_(animal)", ":3", "16:9", "猫")
    assert found[0].unknown == ("(fox:0)",)


def test_a_word_between_the_commas_of_a_sentence_is_no_label():
    (found,), _ = parse(["fox, snow. It has no cat, wolf, or owl."])
    assert found == (("fox", "snow"), ("It has no cat, wolf, or owl.",), ())


def test_what_begins_with_a_named_label_is_no_sentence():
    assert "fox" in parse(["Fox, in the snow.", *COMMAS], ["fox"])[0][0].labels
    found, _ = parse(["fox, The legend of zelda, Link to the past", *COMMAS], ["the_legend_of_zelda"])
    assert found[0].labels == ("fox", "the_legend_of_zelda", "link_to_the_past")


def test_faces_are_neither_emphasis_nor_a_sentences_punctuation():
    assert parse(["[, fox, :]", *COMMAS])[0][0].labels == ("[", "fox", ":]")
    assert parse(["a :3 fox ...", *SPACES])[0][0].labels == ("a", ":3", "fox", "...")


def test_labels_may_follow_a_clause():
    assert parse(["A photo of a beast, fox, snow."], ["snow"])[0][0].labels[1:] == ("fox", "snow")


def test_a_separator_replaces_the_style():
    assert parse(["Paris, France/fox\nsnow"], separator=["/"])[0][0].labels == ("paris,_france", "fox", "snow")
    assert parse(["a/b, c"], separator=["/", ","])[0][0].labels == ("a", "b", "c")
    assert parse(["a/b c"], separator=["/"], style="spaces")[0][0].labels == ("a", "b", "c")
    assert parse([("a/b", "c d")], separator=["/"])[0][0].labels == ("a", "b", "c_d")


@pytest.mark.parametrize(
    ("texts", "first"),
    [
        (["arctic fox, snow", "red fox", "a,b"], ("arctic_fox", "snow")),
        (["arctic fox, snow,\nred fox, tree", "fox"], ("arctic_fox", "snow", "red_fox", "tree")),
        (["hello,_world 10,000_followers", "arctic_fox snow", "fox solo"], ("hello,_world", "10,000_followers")),
        (["arctic_fox snow\nred_fox tree"], ("arctic_fox", "snow", "red_fox", "tree")),
        (["someone\nbow_(weapon)\nsnow blue_sky"], ("someone", "bow_(weapon)", "snow", "blue_sky")),
        (
            ["Artist: me\nCharacter: krystal\nTags: fox, snow\nRating: safe"],
            ("me", "krystal", "fox", "snow", "rating:_safe"),
        ),
        (["red fox\n^_^\ntitle:one, two", "red fox"], ("red_fox", "^_^", "title:one,_two")),
    ],
)
def test_styles_are_told_apart(texts, first):
    found, warnings = parse(texts)
    assert (found[0].labels, warnings) == (first, [])


def test_the_manifest_decides_between_one_label_and_two():
    assert parse(["arctic fox"], ["arctic_fox"]) == ([(("arctic_fox",), (), ())], [])
    (found,), (warning,) = parse(["fox solo"], ["fox"])
    assert found.labels == ("fox", "solo") and '"fox solo" is read as several' in warning


@pytest.mark.parametrize(
    ("texts", "style"),
    [
        (["fox", "red_fox"], None),
        (["fox"] * 50 + ["fox|wolf", "No Finding|owl"], Style("commas", ("|",))),
        (["fox snow"] * 50 + ["wolf, tree"], Style("spaces")),
        (["a fox sitting on top of a log", "two wolves in the snow"], Style("commas")),
        (["Ein Fuchs liegt im Schnee.", "Der Wolf schläft"], Style("commas")),
        (["<lora:a:1> fox, snow", "<lora:b:1> wolf, tree"], Style("commas")),
        ([("fox", "deep snow")], Style("auto")),
    ],
)
def test_the_guess(texts, style):
    assert guess(texts)[0] == style


@pytest.mark.parametrize(
    ("text", "beside", "extended"),
    [
        ("fox,snow\r\n", COMMAS, "fox,snow,new\r\n"),
        ("fox", SPACES, "fox new"),
        ("fox", LINES, "fox\nnew"),
        ("fox | snow", ["a|b"], "fox | snow | new"),
        ("fox, snow. It is cold.", COMMAS, "fox, snow, new. It is cold."),
        ("fox, snow\nIt is cold.", COMMAS, "fox, snow, new\nIt is cold."),
        ("fox, snow.", ["a, tree."], "fox, snow, new."),
        ("snow, photo of red fox lying down", COMMAS, "snow, photo of red fox lying down\nnew"),
    ],
)
def test_a_label_can_be_added_in_a_texts_own_style(text, beside, extended):
    splitter = Splitter(guess([text, *beside])[0])
    at, needs_a_line = splitter.end_of_list(text)
    assert text[:at] + ("\n" if needs_a_line else splitter.separator_in(text)) + "new" + text[at:] == extended
    assert splitter.split(extended).labels == (*splitter.split(text).labels, "new")


@given(
    st.lists(st.sampled_from([*"ab_ ,\n():1.'A;|\\[&>\t!=%", "fox", "0.3", "a b c", ", ", "Tags:", "x_y"])).map(
        "".join
    ),
    st.sampled_from(["commas", "spaces", "lines"]),
    st.sampled_from([(), ("|",)]),
)
def test_any_text_is_split_and_its_end_lies_within_it(text, style, separators):
    splitter = Splitter(Style(style, separators), ["a,b"])
    assert all(label == normalise(label) for label in splitter.split(text).labels)
    at, _ = splitter.end_of_list(text) or (0, False)
    assert text[:at] == text[:at].rstrip() and at <= len(text)


@given(st.text("abc_(){}[]:;|,.1>/", min_size=1), st.sampled_from([", ", "\n"]))
def test_a_named_label_is_never_taken_apart(label, separator):
    label = f"x{label}y"
    (found, *_), _ = parse([separator.join(["fox", label, "snow"]), *(COMMAS if separator == ", " else LINES)], [label])
    assert found.labels == ("fox", normalise(label), "snow")
