import pytest
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.sources.labels import normalise
from jtp_dist.sources.text.lists import ListParser

COMMAS = ["wolf, deep snow", "cat, sofa", "owl, night sky"]
SPACES = ["wolf deep_snow", "cat red_sofa", "owl night_sky"]
LINES = ["wolf\ndeep snow", "cat\nsofa", "owl\nnight sky"]
REAL = [
    *("smile_:)", "sad_:("),
    *("steins;gate", ";)", ";d", ";_;", ":|", "|_|", "<|>_<|>", "||_||", ">:(", ":)", ":3", "(o)_(o)", "^_^", "..."),
    *("bow_(weapon)", "(9)", "c.c.", "dr._who", "d.va", "super_mario_bros._3", "16:9", "re:zero", "3_toes", "!?"),
    *("male/female", "the_lion_king", "a_hat_in_time", "fate/stay_night:_heaven's_feel", "k-on!", "tom_&_jerry"),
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
]


def parse(texts, named=(), **settings):
    parser = ListParser.detect({f"{n}.txt": text for n, text in enumerate(texts)}, named=named, **settings)
    return [parser.parse(text) for text in texts], parser.warnings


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
                "red fox, snow, A wolf stands in the field.",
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
    assert found[0].labels == ("bow_(weapon)", "bat_(animal)", ":3", "16:9", "猫", "fox:0")


def test_a_word_between_the_commas_of_a_sentence_is_unknown():
    (found,), _ = parse(["fox, snow. It has no cat, wolf, or owl."])
    assert found.labels == ("fox", "snow")
    assert "wolf" in found.unknown


def test_what_a_sentence_names_is_unknown():
    (found,), _ = parse(["snow, tree\nA fox runs after a flying squirrel and the red panda."])
    assert found.labels == ("snow", "tree")
    assert {"fox", "red_panda"} <= set(found.unknown) and "squirrel" not in found.unknown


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
    assert parse(["arctic fox"], ["arctic_fox"]) == ([(("arctic_fox",), ())], [])
    (found,), (warning,) = parse(["fox solo"], ["fox"])
    assert found.labels == ("fox", "solo") and "0.txt" in warning


@pytest.mark.parametrize(
    ("odd", "beside"),
    [
        ("red_fox solo", COMMAS),
        ("red_fox solo, tree", COMMAS),
        ("red fox, solo", SPACES),
        ("a\nb\nc\nred fox, solo", LINES),
    ],
)
def test_a_list_in_another_style_makes_no_negative(odd, beside):
    (found, *_), (warning,) = parse([odd, *beside])
    assert "red_fox" in found.unknown and "0.txt" in warning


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
    ],
)
def test_a_label_can_be_added_in_a_texts_own_style(text, beside, extended):
    parser = ListParser.detect(dict(enumerate([text, *beside])))
    end = parser.end_of_list(text)
    assert text[:end] + parser.separator_in(text) + "new" + text[end:] == extended
    assert parser.parse(extended).labels == (*parser.parse(text).labels, "new")


@given(st.text("ab_ ,\n():1.'A;|\\[&>\t!"), st.sampled_from(["commas", "spaces", "lines"]))
def test_the_quick_way_and_the_full_way_agree(text, style):
    parser = ListParser(style)
    assert parser.parse(text).labels == parser._parse_text(text).labels


@given(st.text("abc_(){}[]:;|,.1>/", min_size=1), st.sampled_from([", ", "\n"]))
def test_a_named_label_is_never_taken_apart(label, separator):
    label = f"x{label}y"
    (found, *_), _ = parse([separator.join(["fox", label, "snow"]), *(COMMAS if separator == ", " else LINES)], [label])
    assert found.labels == ("fox", normalise(label), "snow")
