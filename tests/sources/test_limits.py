"""Input past a limit is refused in words, by a process that has little memory and little time."""

import gzip
import io
import itertools
import subprocess
import sys

import numpy as np
import pyarrow.parquet
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")

HEAD = "model: builtin:demo\nsources: [{kind: table, path: t.csv}]\n"
CAPPED = """
import resource, sys
from jtp_dist.sources import read_source
from jtp_dist.errors import InputError
from jtp_dist.manifest.load import load_manifest

in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + int(sys.argv[1]) * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
try:
    listing = read_source(load_manifest("m.yaml").sources[0], ["fox"], None)
    print(len(listing.entries), dict(listing.skipped), listing.warnings, "torch" in sys.modules)
except InputError as error:
    print(error)
"""


def run(folder, files, megabytes=256):
    for name, content in ({"m.yaml": HEAD + "tags: [fox]", "7.png": ""} | files).items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return subprocess.check_output([sys.executable, "-c", CAPPED, str(megabytes)], cwd=folder, text=True)


def gigabyte(of):
    return gzip.compress(of * (2**20 // len(of))) * 1024


def parquet(rows, length):
    """A table whose rows are all the same, with a cell of so many characters."""
    same = np.zeros(rows, np.int8)
    table = pyarrow.table({"id": same, "tags": pyarrow.DictionaryArray.from_arrays(same, ["a" * length])})
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, store_schema=False, dictionary_pagesize_limit=2**30)
    return file.getvalue()


def aliases(step):
    return "x-0: &a0 {a: b}\n" + "".join(f"x-{n + 1}: &a{n + 1} {step.replace('N', str(n))}\n" for n in range(60))


CASES = {
    "manifest size": ("m.yaml", lambda: gigabyte(b"#"), "limit of 8 MiB"),
    "nesting": ("m.yaml", lambda: "tags: " + "[" * 1_000_000, "nested over 20"),
    "aliases": ("m.yaml", lambda: aliases("[*aN, *aN]"), "500,000 values"),
    "merge keys": ("m.yaml", lambda: aliases("{<<: [*aN, *aN]}"), "500,000 values"),
    "alias of itself": ("m.yaml", lambda: "tags: &a [*a]", "no anchor above"),
    "defaults": ("m.yaml", lambda: f"{HEAD}defaults: {{ignore: [{'a,' * 4000}]}}\ntags: [{'a,' * 4000}]", "10,000,000"),
    "line": ("t.csv", lambda: gigabyte(b"a"), "a line of over"),
    "open quote": ("t.csv", lambda: gzip.compress(b'id,tags\n7,"') + gigabyte(b"a" * 63 + b"\n"), "never closes"),
    "columns": ("t.csv", lambda: "id,tags\n7" + "," * 200_000, "200,001 cells"),
    "json nesting": ("t.csv", lambda: '{"id": 7, "tags": ' + "[" * 100_000, "too deep"),
    "repeated row": ("t.csv", lambda: gzip.compress(b"id,tags\n") + gigabyte(b"8,a\n"), "4 rows for each of its"),
    "rows of an image": ("t.csv", lambda: "id,tags\n" + "7,fox\n" * 200_000, "over 100,000 rows name this image"),
    "cell": ("t.csv", lambda: "id,tags\n7," + "a" * 2**21, "over 1,048,576 characters"),
    "json line": ("t.jsonl", lambda: gzip.compress(b'{"id": 7, "tags": "') + gigabyte(b"a"), "a line of over"),
    "json document": ("t.json.gz", lambda: gzip.compress(b"[\n") + gigabyte(b" "), "100 times its size"),
    "parquet cell": ("t.parquet", lambda: parquet(1, 100 * 2**20), "16 KiB for the average cell"),
    "parquet cell in many": ("t.parquet", lambda: parquet(10_000, 2**25), "a cell of 33,554,432 bytes"),
    "parquet dictionary": ("t.parquet", lambda: parquet(10_000, 2**23), "100 times its size"),
    "parquet rows": ("t.parquet", lambda: parquet(3_000_000, 1), "4 rows for each of its"),
}


@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused(tmp_path, case):
    name, content, message = CASES[case]
    manifest = HEAD.replace("t.csv", name) + "tags: [fox]"
    # pyarrow reserves far more address space than it uses.
    assert message in run(tmp_path, {"m.yaml": manifest} | {name: content()}, 2048 if "parquet" in case else 256)


def test_a_huge_caption_is_left_unread(tmp_path):
    manifest = "model: builtin:demo\nsources: [{kind: captions, path: .}]\ntags: [fox]"
    assert "limit of 1 MiB" in run(tmp_path, {"m.yaml": manifest, "7.txt": gigabyte(b"a")})


def test_a_maze_of_links_is_refused(tmp_path):
    for one, other in itertools.permutations("abcdefghijkl", 2):
        (tmp_path / one).mkdir(exist_ok=True)
        (tmp_path / one / other).symlink_to(f"../{other}")
    assert "over 10,000 paths" in run(tmp_path, {"t.csv": "id,tags\n7,fox"})


def test_rows_without_an_image_take_no_memory(tmp_path):
    rows = "".join(f"{n},{n:032x},fox tag_{n},{n + 1}\n" for n in range(300_000))
    output = run(tmp_path, {"t.csv": "id,md5,tag_string,parent_id\n" + rows}, megabytes=16)
    assert output == "1 {'other files': 2, 'rows without an image': 299999} [] False\n"
