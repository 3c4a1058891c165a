import gzip
import io
import json
import tarfile

import pytest
import yaml

from jtp_dist.errors import InputError
from jtp_dist.images import decoder
from jtp_dist.library.hashes import hash_bytes
from jtp_dist.release.html.thumbnails import thumbnails_of
from jtp_dist.sources import read_source, tars
from jtp_dist.sources.webdataset import WebDatasetSource
from jtp_dist.workspace.paths import Workspace
from tests.support import Job, cli, statuses


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def labels_in(path, **settings):
    listing = read_source(WebDatasetSource(path=path, **settings), ["fox"], path)
    return {entry.path: entry.labels for entry in listing.entries}, listing


def test_members_label_their_images_in_every_shard(tmp_path):
    first = {"1.jpg": "1", "1.txt": "red fox, snow", "2.png": "2", "2.json": json.dumps({"tags": ["cat"]})}
    write_tar(tmp_path / "0.tar", first | {"3.webp": "3", "4.mp4": "", "README.md": ""})
    write_tar(tmp_path / "more/1.TAR", {"./a/1.jpg": "4", "./a/1.txt": "狐, 雪".encode("gbk")})
    (tmp_path / "preview.png").touch()
    labels, listing = labels_in(tmp_path, encoding="gbk")
    assert labels == {
        "0.tar/1.jpg": ("red_fox", "snow"),
        "0.tar/2.png": ("cat",),
        "0.tar/3.webp": None,
        "more/1.TAR/a/1.jpg": ("狐", "雪"),
    }
    assert {("images outside tars", "preview.png"), ("videos", "0.tar/4.mp4")} < set(listing.skipped.named())
    assert listing.skipped["other files"] == 1
    assert labels_in(tmp_path / "0.tar")[0].keys() == {"0.tar/1.jpg", "0.tar/2.png", "0.tar/3.webp"}


def test_a_samples_key_ends_at_the_first_dot_unless_images_share_it(tmp_path):
    members = {"1.image.jpg": "1", "1.txt": "fox", "2.jpg": "2", "2.caption.txt": "cat"}
    members |= {"3.left.jpg": "3", "3.right.jpg": "4", "3.txt": "dog", "v1.5.jpg": "5", "v1.6.txt": "owl"}
    write_tar(tmp_path / "0.tar", members)
    labelled = {path: labels for path, labels in labels_in(tmp_path)[0].items() if labels}
    assert labelled == {"0.tar/1.image.jpg": ("fox",), "0.tar/2.jpg": ("cat",)}


def test_gzipped_members_are_read_up_to_the_limit(tmp_path):
    members = {"1.jpg": "1", "1.json.gz": gzip.compress(b'{"tags": ["fox"]}'), "2.image.jpg": "2"}
    members |= {"2.txt.gz": gzip.compress(b"cat"), "3.jpg": "3", "3.txt.gz": gzip.compress(b"a" * 2**21)}
    write_tar(tmp_path / "0.tar", members)
    labels, listing = labels_in(tmp_path)
    assert list(labels.values()) == [("fox",), ("cat",), None]
    assert "limit of 1 MiB" in listing.warnings[0] and not listing.skipped


def test_a_class_is_its_number_or_its_name_in_the_list_beside_the_shards(tmp_path):
    shards = tmp_path / "train"
    members = {"1.jpg": "1", "1.cls": "1\n", "2.image.jpg": "2", "2.cls": "0", "3.jpg": "3", "3.cls": "-1"}
    write_tar(shards / "0.tar", members)
    assert list(labels_in(shards)[0].values()) == [("1",), ("0",), None]
    (tmp_path / "classnames.txt").write_text("wolf\nred fox\n")
    write_tar(shards / "0.tar", members | {"1.txt": "snow, tree"})
    labels, listing = labels_in(shards)
    assert (list(labels.values()), listing.skipped) == ([("snow", "tree", "red_fox"), ("wolf",), None], {})
    (tmp_path / "classnames.txt").write_text("wolf\n")
    with pytest.raises(InputError, match=r"1\.cls, with the names in .*classnames\.txt: class 1 has no name"):
        labels_in(shards)


def test_a_text_past_the_limit_costs_only_its_own_labels(tmp_path):
    write_tar(tmp_path / "0.tar", {"1.jpg": "1", "1.txt": "fox, " * 2**18, "2.jpg": "2", "2.txt": "cat, fox"})
    labels, listing = labels_in(tmp_path)
    assert list(labels.values()) == [None, ("cat", "fox")]
    assert "0.tar/1.txt is larger than the limit of 1 MiB" in listing.warnings[0]


@pytest.mark.parametrize("rows", ["id,tags\n101,fox\n102,cat\n", "path,tags\n101.jpg,fox\n1.tar/102.png,cat\n"])
def test_a_table_labels_images_in_tars_and_init_finds_it(tmp_path, rows):
    write_tar(tmp_path / "images/0.tar", {"101.jpg": "1"})
    write_tar(tmp_path / "images/1.tar", {"102.png": "2"})
    (tmp_path / "images/0.json").write_text(json.dumps({"filesize": 10240, "files": {"101.jpg": {"offset": 512}}}))
    with pytest.raises(InputError, match='Set "table"'):
        labels_in(tmp_path / "images")
    table = tmp_path / "images/posts.csv"
    table.write_text(rows)
    assert labels_in(tmp_path / "images", table=table)[0] == {"0.tar/101.jpg": ("fox",), "1.tar/102.png": ("cat",)}
    manifest = yaml.safe_load(cli("init", tmp_path / "images", "--model", "builtin:demo").stdout)
    assert manifest["sources"] == [{"kind": "webdataset", "path": str(table.parent), "table": str(table)}]


def test_init_refuses_compressed_shards_and_passes_over_a_stray_tar(tmp_path):
    (tmp_path / "0.tar.gz").write_bytes(gzip.compress(bytes(1024)))
    result = cli("init", tmp_path, "--model", "builtin:demo")
    assert result.status == 2 and "0.tar.gz is compressed" in result.stderr
    (tmp_path / "a.png").touch()
    (tmp_path / "a.txt").write_text("fox, snow")
    result = cli("init", tmp_path, "--model", "builtin:demo")
    assert "kind: captions" in result.stdout and "Not used: 1 tar(s)" in result.stdout


@pytest.mark.slow
def test_every_command_reads_shards_in_place_and_scans_each_once(tmp_path, monkeypatch):
    job = Job(tmp_path, pictures=48, tags=["red_circle"], sources=[{"kind": "webdataset", "path": "shards"}])
    job.change(defaults=job.settings["defaults"] | {"validation_samples": 3, "max_epochs": 1})
    loose = sorted(job.pictures.iterdir())
    shards = tmp_path / "shards"
    for number in range(2):
        write_tar(shards / f"{number}.tar", {path.name: path.read_bytes() for path in loose[48 * number :][:48]})
    assert "{kind: webdataset, path: " in cli("init", shards, "--model", "builtin:demo").stdout
    report = job.run()
    assert (report["images"]["extracted"], report["images"]["rejected"], report["images"]["lacking"]) == (48, [], [])

    def succeeds(*words):
        tars._open.cache_clear()  # As in a new process.
        result = job.cli(*words)
        assert result.status == 0 and "could not be read" not in result.stdout + result.stderr, result.stderr
        return result

    monkeypatch.setattr(tars, "_scan", lambda path: pytest.fail(f"{path} was scanned again"))
    with monkeypatch.context() as patched:
        patched.setattr(tars.Tar, "extent", lambda tar, member: pytest.fail(f"{member} was read again"))
        assert statuses(succeeds("run", "--json").json) == {"red_circle": "unchanged"}
    for words in (["verify"], ["evaluate", "--seqlen", 80], ["scan"], ["run", "--rebuild-cache"]):
        succeeds(*words)
    image = hash_bytes(loose[0].read_bytes())
    made = thumbnails_of({image: f"{shards}/0.tar/0000.png"}, Workspace(job.workspace, job.workspace / "cache"))
    assert made == {image: decoder.thumbnail(loose[0].read_bytes())}
    in_tars, beside = (succeeds("predict", folder).stdout.splitlines()[1:] for folder in (shards, job.pictures))
    assert in_tars[0].startswith(f"{shards}/0.tar/0000.png,") and len(in_tars) == 48
    probabilities = [[float(row.split(",")[2]) for row in rows] for rows in (in_tars, beside)]
    assert probabilities[0] == pytest.approx(probabilities[1], abs=0.01)
    assert sorted(path.name for path in shards.iterdir()) == ["0.tar", "1.tar"]
