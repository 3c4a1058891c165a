import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jtp_dist.errors import InputError
from jtp_dist.manifest.load import load_manifest

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"
HEAD = "model: builtin:demo\nsources: [{kind: folders, path: train}]\n"
IMAGE_PATHS = ["tags:\n  - {}\n  - z\n", "tags: [{}, z]\n", "tags:\n  - {{name: {}, lr: 1}}\n", "tags:\n  - name: {}\n"]


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, head=HEAD, **arguments):
        (tmp_path / "tags.yaml").write_text(head + text, encoding="utf-8")
        return load_manifest(tmp_path / "tags.yaml", overrides, **arguments)

    return load


@pytest.mark.parametrize("case", ["duplicate-key", "misspelt-key", "unquoted-tag"])
def test_a_bad_manifest_is_refused_with_its_line(case):
    folder = INPUTS / f"manifest-{case}"
    with pytest.raises(InputError, match=r"tags\.yaml:[67]: ") as error:
        load_manifest(folder / "tags.yaml")
    assert json.loads((folder / "expected.json").read_text())["error"] in str(error.value).partition(": ")[2]


@pytest.mark.parametrize("place", IMAGE_PATHS)
@pytest.mark.parametrize("name", ["0_0", "16:9", "69", "007", "no", "null", "~", "1e3", "2024-01-01", "^_^", "=", "<<"])
def test_bare_tags_stay_text(load, place, name):
    assert load(place.format(name)).tags[0].name == name


@pytest.mark.parametrize("place", IMAGE_PATHS)
def test_a_tag_that_yaml_cannot_take_is_never_misread(load, place):
    awkward = ">_< >3 > | |_| :3 :< d: *x *_* &x &_& ! !? !! #x @_@ ? ?x - [x] {x} 'tis %x `x “fox”"
    for name in [*awkward.split(), "a: b", "&x y", "! x"]:
        try:
            assert load(place.format(name)).tags[0].name == name
        except InputError as error:
            assert "quot" in str(error).partition(": ")[2], name


@given(st.text(st.characters(exclude_categories=["C", "Z"], exclude_characters="\\"), min_size=1))
def test_any_name_survives_a_yaml_writer(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(HEAD + yaml.safe_dump({"tags": [name]}, default_style='"'), encoding="utf-8")
    assert load_manifest(path).tags[0].name == name


@given(st.text("ab:-[]{},&*!|>'\"#?< \n\t1", max_size=30))
def test_any_text_is_loaded_or_refused_in_words(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "scribbled.yaml"
    path.write_text(f"{HEAD}tags: {text}")
    try:
        load_manifest(path)
    except InputError as error:
        assert str(error).startswith(f"{path}:")


def test_null_clears_a_setting_but_is_a_label(load):
    tag = load(
        "defaults: {grad_clip: 1, max_positives: 5, init_from_tag: wolf, ignore: [x]}\n"
        "tags:\n- name: a\n  grad_clip: null\n  max_positives:\n  init_from_tag: ~\n  ignore:\n  positive: null\n"
        "  implies: [null, no]\n  lr: 1e-4\n"
    ).tags[0]
    assert (tag.grad_clip, tag.max_positives, tag.init_from_tag, tag.ignore) == (None, None, None, ())
    assert (tag.positive, tag.implies, tag.lr) == (("null",), ("no", "null"), 1e-4)


def test_a_tag_knows_which_keys_were_written(load):
    a, b = load(
        "defaults: {lr: 1e-3, init_from_tag: wolf, candidates: [{solve: true}, {}]}\n"
        "tags: [a, {name: b, lr: 2e-3, init_from_rank: 1}]"
    ).tags
    assert a.model_fields_set == {"name", "lr", "init_from_tag", "candidates"}
    assert (a.lr, b.lr, b.init_from_tag, b.init_from_rank) == (1e-3, 2e-3, None, 1)
    assert [candidate.model_fields_set for candidate in b.candidates] == [{"solve"}, set()]


def test_anchors_and_merge_keys_work(load):
    tags = load(
        "x-slow: &slow {lr: 1e-5, batch: 32}\nx-fast: &fast {lr: 1, seed: 1}\n"
        "tags:\n- {name: a, batch: 8, <<: *slow}\n- {name: b, <<: [*fast, *slow]}\n"
    ).tags
    assert [(tag.lr, tag.batch) for tag in tags] == [(1e-5, 8), (1, 32)]


def test_an_anchor_can_be_redefined_and_empty_documents_are_ignored(load):
    assert load("x-a: &lr 1\nx-b: &lr 2\ntags: [{name: a, lr: *lr}]\n---\n").tags[0].lr == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tags:\n- {name: a, max_epoch: 3}", ':4: unknown key "max_epoch"; did you mean "max_epochs"?'),
        ("tags: [a]\ntags: [b]", r':4: duplicate key "tags", first given at .*:3\.'),
        ("tags:\n- a_b\n- c\n- {name: a b}", r':6: duplicate tag "a_b", first given at .*:4\.'),
        ("tags:\n- caf\xe9\n- cafe\u0301", ":5: duplicate tag"),
        ("tags: [a]\ndefaults:\n  lr: 0,1", ':5: lr cannot be "0,1": it should be a valid number'),
        ("tags: [a]\ndefaults:\n  lr: nan", ":5: lr cannot be"),
        ("tags: [a]\ndefaults:\n  lr:", ":5: lr needs a value"),
        ("tags: [a]\ncache:\n  max_seqlen: 9999", ":5: max_seqlen cannot be .* 2048"),
        ("tags: [a]\nlr: 1", ':4: .* under "defaults"'),
        ("tags:\n- name: a\n  candidates:\n  - {batch: 4}", ":6: .*candidates share it"),
        ("tags:\n- {name: a, init_from_tag: b, init_from_rank: 1}", ":4: .*exclude each other"),
        ("tags:\n- {name: a, lr:1}", ":4: .*space after the colon"),
        ("tags:\n- name: a\n  ignore: b, c", r":5: ignore: write \[b, c\]"),
        ("tags:\n- a\n  - b", ":4: .*indented"),
        ("tags:\n\t- a", ":4: .*tab"),
        ("tags:\n- 'a\n- b\n", ":4: "),
        ("tags: a", ":3: tags must be a list"),
        ("tags: []", ':3: "tags" is missing or empty'),
        ("tags: [a]\n---\ntags: [b]", ":5: a second YAML document"),
        ("tags: [a]\naliases: ${JTP_DIST_UNSET}/a.csv", ":4: .*JTP_DIST_UNSET is not set"),
        ("tags: [a]\naliases: C:\\a.csv", ":4: .*Windows drive"),
    ],
)
def test_a_fault_is_named_with_its_line(load, text, message):
    with pytest.raises(InputError, match=r"tags\.yaml" + message):
        load(text)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{kind: folder, path: a}", 'did you mean "folders"'),
        ("{path: a}", 'needs a "kind"'),
        ("{kind: tree}", '"path" is missing'),
        ("{kind: table, path: a, columns: {tag: b}}", 'did you mean "tags"'),
        ("{kind: captions, path: a, encoding: gkb}", 'encoding: "gkb" is not a known encoding'),
        ("{kind: table, path: a, encoding: zip}", 'encoding: "zip" is not a known encoding'),
    ],
)
def test_a_bad_source_is_named(load, source, message):
    with pytest.raises(InputError, match=f":2: .*{message}"):
        load("tags: [a]", head=f"model: builtin:demo\nsources: [{source}]\n")


def test_names_that_differ_in_case_are_two_tags(load):
    assert [tag.name for tag in load("tags: [Fox, fox]").tags] == ["Fox", "fox"]


def test_paths_are_relative_to_the_manifest(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("DATA", "/data")
    manifest = load(
        "cache: {path: ~/cache}\naliases: tables\\a.csv\n"
        "tags: [{name: a, candidates: [{init_from_file: ../a.safetensors}]}]",
        head="model: base.safetensors\nsources: [{kind: table, path: ${DATA}/posts.csv, images: originals}]\n",
    )
    assert manifest.model == str(tmp_path / "base.safetensors")
    assert manifest.workspace == tmp_path / "tags.workspace"
    assert (manifest.sources[0].path, manifest.sources[0].images) == (Path("/data/posts.csv"), tmp_path / "originals")
    assert (manifest.cache.path, manifest.aliases) == (Path("/home/someone/cache"), tmp_path / "tables/a.csv")
    assert manifest.tags[0].candidates[0].init_from_file == tmp_path.parent / "a.safetensors"


def test_overrides_reach_any_key(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    manifest = load(
        "tags: [fox, a.b, =_=, 0, {name: wolf, lr: 5}]",
        *("defaults.lr=3e-4", "defaults.candidates=[]", "cache.max_seqlen=256", "sources.0.path=x"),
        *("tags.a.b.lr=1", "tags.=_=.lr=2", "tags.0.lr=3"),
        workspace="w",
    )
    assert [tag.lr for tag in manifest.tags] == [3e-4, 1, 2, 3, 5]
    assert (manifest.tags[0].candidates, manifest.cache.max_seqlen) == ((), 256)
    assert (manifest.sources[0].path, manifest.workspace) == (tmp_path / "here/x", tmp_path / "here/w")
    assert [tag.name for tag in load("tags: [fox]", "tags=[no,69]").tags] == ["no", "69"]


def test_an_override_leaves_other_users_of_an_anchor_alone(load):
    text = "tags: [{name: a, candidates: &c [{lr: 1}]}, {name: b, candidates: *c}]"
    assert [tag.candidates[0].lr for tag in load(text, "tags.a.candidates.0.lr=2").tags] == [2, 1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("defaults.max_epoch=1", 'did you mean "max_epochs"'),
        ("defaults.lr=fast", 'cannot be "fast"'),
        ("tags.foxx.lr=1", 'did you mean "fox"'),
        ("sources.1.path=x", "no entry"),
        ("model.x=1", "single value"),
        ("defaults.lr", "KEY=VALUE"),
    ],
)
def test_a_bad_override_is_blamed_and_not_the_file(load, override, message):
    with pytest.raises(InputError, match=f"^--set {override}: .*{message}"):
        load("tags: [fox]", override)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_manifest_from_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "m.yaml").write_text(f"{HEAD}tags:\n  - café\n", encoding=encoding, newline="\r\n")
    assert load_manifest(tmp_path / "m.yaml").tags[0].name == "café"


CLEAN = "defaults:\n  seed: 5 # mine\ntags:\n  - fox # red\n  - 'a: b'\n  - {name: owl, implies: [bird, animal]}\n"


@pytest.mark.parametrize("space", "\xa0\u2009\u202f\u3000")
def test_any_space_may_stand_for_a_plain_one(load, space):
    assert load(CLEAN.replace(" ", space).replace(f"a:{space}b", "a: b")) == load(CLEAN)


@pytest.mark.parametrize("mark", "\u200b\u202a\u2060\ufeff\xad")
def test_a_widthless_character_anywhere_changes_nothing_or_is_named(load, mark):
    clean = load(CLEAN)
    for at in range(len(CLEAN) + 1):
        if CLEAN.index("a: b") < at < CLEAN.index("b'") + 1:  # Within a quoted tag it is taken as meant.
            continue
        try:
            assert load(CLEAN[:at] + mark + CLEAN[at:]) == clean
        except InputError as error:
            assert f"<U+{ord(mark):04X} " in str(error), at


def test_invisible_characters_that_belong_to_a_name_stay(load, tmp_path):
    (tmp_path / "写真\u3000集").mkdir()
    (tmp_path / "my tags.csv").touch()
    head = "model: builtin:demo\nsources: [{kind: folders, path: 写真\u3000集}]\n"
    manifest = load("aliases: '\u202amy\xa0tags.csv'\ntags: [🐻\u200d❄, red\xa0panda]\n", head=head)
    assert (manifest.sources[0].path.name, manifest.aliases.name) == ("写真\u3000集", "my tags.csv")
    assert [tag.name for tag in manifest.tags] == ["🐻\u200d❄", "red_panda"]
