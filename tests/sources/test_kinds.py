import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jtp_dist.errors import InputError
from jtp_dist.manifest.load import load_manifest
from jtp_dist.sources import read_source
from jtp_dist.sources.captions import CaptionsSource
from jtp_dist.sources.folders import FoldersSource
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.table import TableSource
from jtp_dist.sources.tree import TreeSource
from jtp_dist.storage.decoding import encoding_warning

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"
GOOD = [path.parent.name for path in sorted(INPUTS.glob("*/expected.json")) if '"error"' not in path.read_text("utf-8")]


@pytest.mark.parametrize("case", GOOD)
def test_awkward_inputs_give_the_right_images(case, tmp_path):
    manifest = load_manifest(INPUTS / case / "tags.yaml")
    names = [tag.name for tag in manifest.tags]
    listing = read_source(manifest.sources[0], names, tmp_path)
    counts = {}
    for name in names:
        label, positive, negative = normalise(name), set(), set()
        for entry in (entry for entry in listing.entries if entry.labels is not None):
            if label in entry.labels or listing.exhaustive or label in entry.negative_for:
                (positive if label in entry.labels else negative).add((listing.root / entry.path).read_bytes())
        counts[name] = {"positive": len(positive - negative), "negative": len(negative - positive)}
    assert counts == json.loads((INPUTS / case / "expected.json").read_bytes())
    expected = [encoding_warning(INPUTS / case / "labels.csv", "cp1252")] if case == "table-spreadsheet" else []
    assert listing.warnings == expected


@pytest.mark.parametrize("folder", ["missing", "empty"])
def test_a_source_without_images_may_be_unmounted(write, folder):
    root = write("empty/Thumbs.db", content={"t.csv": "path,tags\na.png,fox\n"})
    sources = [kind(path=root / folder) for kind in (FoldersSource, TreeSource, CaptionsSource)]
    for source in [*sources, TableSource(path=root / "t.csv", images=root / folder), TableSource(path=root / "no.csv")]:
        with pytest.raises(InputError, match="unmounted"):
            read_source(source, ["fox"], root)


def test_each_folder_of_a_tree_is_a_label(write):
    root = write("a.png", "Animals/Red Fox/b.png", os.fsdecode(b"caf\xe9/\xff.png"))
    entries = read_source(TreeSource(path=root), [], root).entries
    assert [entry.labels for entry in entries] == [(), ("animals", "red_fox"), ("café",)]
    assert all((root / entry.path).exists() for entry in entries)


def test_names_read_the_same_in_an_ascii_locale(write):
    manifest = "model: builtin:demo\nsources: [{kind: folders, path: 絵}]\ntags: [猫]"
    root = write("絵/猫/positive/é.png", content={"m.yaml": manifest})
    script = (
        "import sys; from jtp_dist.sources import read_source; from jtp_dist.manifest.load import load_manifest\n"
        "m = load_manifest(sys.argv[1]); print(ascii(read_source(m.sources[0], [m.tags[0].name], None).entries))"
    )
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert b"labels=('\\u732b',)" in subprocess.check_output(
        [sys.executable, "-c", script, root / "m.yaml"], env=locale
    )
