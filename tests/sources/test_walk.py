import errno
import os

import pytest

from jtp_dist.errors import InputError, Stopped
from jtp_dist.runtime import stop
from jtp_dist.sources.walk import walk
from jtp_dist.storage import files


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def listed(root, tags=()):
    folders, skipped = walk(root, tags)
    return [folder.prefix + image.name for folder in folders for image in folder.images], skipped


def test_clutter_is_skipped_and_counted(tmp_path):
    touch(tmp_path, "b.JPG", "a.v2.png", "png", "._a.png", "Thumbs.db", "clip.WebM", ".git/a.png", "__MACOSX/a.png")
    touch(tmp_path, "_cache/a.png", "fox/positive/a.png", "fox/checkpoints/a.png", "w/workspace.json", "w/demo/a.png")
    os.mkfifo(tmp_path / "pipe.png")
    assert listed(tmp_path) == (
        ["a.v2.png", "b.JPG", "fox/positive/a.png"],
        {
            "system files": 3,
            "system folders": 2,
            "videos": 1,
            "other files": 1,
            "folders of the single-tag trainer": 2,
            "workspaces": 1,
        },
    )


def test_bins_snapshots_and_caches_are_skipped_and_names_like_theirs_are_not(tmp_path):
    system = ["#recycle", "@Recycle", "$RECYCLE.BIN", "Recycle Bin", "trashbox", "Network Trash Folder", ".Trash-1000"]
    system += ["#snapshot", "~snapshot", "@Recently-Snapshot", "@sharesnap", "@GMT-2026.01.02-03.04.05", "@eaDir"]
    own = ["#fox", "#thumbsup", "@_@", "@snapdragon", "@trashpanda", "snapshot", "trash"]
    touch(tmp_path, *(f"{name}/fox/a.png" for name in system + own), "previews/a.png", "previews/CACHEDIR.TAG")
    assert listed(tmp_path) == ([f"{name}/fox/a.png" for name in own], {"system folders": len(system) + 1})


def test_a_tag_that_looks_like_clutter_is_kept(tmp_path):
    touch(tmp_path, ".hack/a.png", "checkpoints/a.png", "x/checkpoints/a.png", "x/checkpoints/1.pt")
    assert listed(tmp_path, [".hack"])[0] == [".hack/a.png", "checkpoints/a.png"]


def test_links_are_followed_and_loops_end(tmp_path):
    root = tmp_path / "root"
    touch(tmp_path, "root/a/1.png", "neighbour/2.png")
    links = {"b": "a", "c.png": "a/1.png", "a/self": ".", "a/up": "../..", "gone.png": "nothing", "knot": "knot"}
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert listed(root) == (["c.png", "a/1.png", "b/1.png"], {"broken links": 2, "link loops": 4})


def test_a_folder_that_fails_is_tried_again_and_never_taken_for_empty(tmp_path, monkeypatch):
    touch(tmp_path, "a/1.png")
    scandir, faults = os.scandir, []

    def failing(path):
        if path.endswith("/a/") and faults:
            raise OSError(faults[0], os.strerror(faults.pop()), path)
        return scandir(path)

    monkeypatch.setattr(files, "RETRY_SECONDS", (0,))
    with monkeypatch.context() as patched:
        patched.setattr(os, "scandir", failing)
        faults[:] = [errno.EIO]
        assert listed(tmp_path)[0] == ["a/1.png"]
        for faults[:] in ([errno.EIO, errno.EIO], [errno.EACCES]):
            with pytest.raises(InputError, match="/a/ cannot be read"):
                walk(tmp_path)


def test_a_walk_can_be_stopped(tmp_path, monkeypatch):
    touch(tmp_path, "a.png")
    monkeypatch.setattr(stop, "_reason", "SIGTERM")
    with pytest.raises(Stopped):
        walk(tmp_path)
