"""Find and delete what nothing needs: old releases, plans and runs, and dead parts of the cache."""

import logging
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from jtp_dist.errors import Damaged, InputError
from jtp_dist.features.shards import TAR, ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.maintenance.live_set import LiveSet, live_set_of
from jtp_dist.runtime import stop
from jtp_dist.storage import files
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import CacheUser, Workspace

log = logging.getLogger(__name__)

KEEP = 10
_LIVE_SHARE = 0.5  # A shard with less than this is rewritten.
_TAR_ENDING = 10240  # A tar is padded to a multiple of this.
_DRAFT_SECONDS = 3600  # An older draft belongs to a process that was killed.
_OURS = {  # Anything else in these folders is somebody's, and stays.
    "release": ("releases/*", r"\d{6,}"),
    "plan": ("plans/*", r"[0-9a-f]{16}"),
    "selection": ("selections/*", r"[0-9a-f]{16}\.json"),
    "run": ("runs/*/*", r"[0-9a-f]{16}"),
    "thumbnail": ("thumbnails/*", r"[0-9a-f]{32}\.webp"),
}


class Garbage(FrozenModel):
    kind: str
    path: Path
    bytes: int  # That deleting it frees.
    live: list[str] = []  # Of a shard: the images that move to a new one first.


def prune(workspace: Workspace, keep: int = KEEP, delete: bool = False) -> list[Garbage]:
    if not workspace.marker.exists():
        raise InputError(f"{workspace.root} is no workspace yet, so there is nothing to prune.")
    with ExitStack() as locks:
        if delete:
            locks.enter_context(files.locked(workspace.run_lock, f"the workspace {workspace.root}", wait=0))
        locks.enter_context(workspace.locked())
        locks.enter_context(workspace.cache_locked())
        needs = live_set_of(workspace, keep)
        garbage = [*_in_workspace(workspace, needs), *_in_cache(workspace, needs), *_drafts(workspace)]
        if delete:
            _delete(garbage)
    return garbage


def _in_workspace(workspace: Workspace, needs: LiveSet) -> Iterator[Garbage]:
    links = Counter[int]()
    for kind, (pattern, name) in _OURS.items():
        for path in sorted(workspace.root.glob(pattern)):
            if path not in needs.paths and re.fullmatch(name, path.name):
                yield Garbage(kind=kind, path=path, bytes=_freed(path, links))


def _in_cache(workspace: Workspace, own: LiveSet) -> Iterator[Garbage]:
    needed: dict[str, set[str]] = defaultdict(set)
    everyone = _users_of_cache(workspace, own)
    for key, images in (item for needs in everyone for item in needs.images.items()):
        needed[key] |= images
    for folder in sorted(workspace.cache.glob("*")) if everyone else ():
        if not re.fullmatch(r"[0-9a-f]{16}", folder.name):
            continue
        if folder.name not in needed:
            yield Garbage(kind="cache", path=folder, bytes=_freed(folder, Counter()))
            continue
        store, live = FeatureStore(folder), defaultdict[str, list[str]](list)
        for image in sorted(image for image in needed[folder.name] if image in store):
            live[store.shard_of(image)].append(image)
        for name in store.shards():
            size, used = (folder / name / TAR).stat().st_size, sum(_footprint(store, image) for image in live[name])
            if not live[name] or used < _LIVE_SHARE * (size - _TAR_ENDING):
                yield Garbage(kind="shard", path=folder / name, bytes=size - used, live=live[name])


def _footprint(store: FeatureStore, image: str) -> int:
    return store.slot(image).size + 2048  # With its note and the two tar headers.


def _users_of_cache(workspace: Workspace, own: LiveSet) -> list[LiveSet]:
    """Everyone's needs, or none if the cache must be left alone."""
    everyone = [own]
    for path in sorted((workspace.cache / "workspaces").glob("*.json")):
        other = Workspace((workspace.cache / CacheUser.read(path).workspace).resolve(), workspace.cache)
        if other.root == workspace.root.resolve():
            continue
        if not other.marker.exists():
            log.warning(
                "the cache is left alone: the workspace %s uses it too, and cannot be seen from here. "
                "If it is gone for good, delete %s",
                *(other.root, path),
            )
            return []
        everyone.append(live_set_of(other, keep=1))
        if everyone[-1].busy or files.is_locked(other.run_lock):
            log.warning("the cache is left alone: %s is using it now", other.root)
            return []
    if own.busy:
        log.warning("the cache is left alone: a part of a plan is using it now")
    return [] if own.busy else everyone


def _drafts(workspace: Workspace) -> Iterator[Garbage]:
    folders = {workspace.root: ("", "*/", "runs/*/*/", "plans/*/", "plans/*/parts/"), workspace.cache: ("", "*/")}
    drafts = {p for root, under in folders.items() for at in under for p in root.glob(f"{at}{files.DRAFT_PREFIX}*")}
    for path in sorted(drafts):
        newest = max(os.lstat(entry).st_mtime for entry in (path, *(() if path.is_symlink() else path.glob("*"))))
        if time.time() - newest > _DRAFT_SECONDS:
            yield Garbage(kind="draft", path=path, bytes=_freed(path, Counter()))


def _freed(path: Path, links: Counter[int]) -> int:
    """A file that releases share frees its bytes with its last link. `links` counts those met so far."""
    freed = 0
    for entry in path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]:
        status = entry.lstat()
        links[status.st_ino] += 1
        freed += status.st_size * (not entry.is_dir() and links[status.st_ino] == status.st_nlink)
    return freed


def _delete(garbage: list[Garbage]) -> None:
    """What needs no rewriting goes first, which makes room on a full disk."""
    stores: dict[Path, FeatureStore] = {}
    for item in sorted(garbage, key=lambda item: bool(item.live)):
        stop.check()
        if item.live:
            folder = item.path.parent
            _move_out(stores.get(folder) or stores.setdefault(folder, FeatureStore(folder)), item.live)
        if os.path.lexists(item.path):
            with files.draft(item.path.parent) as doomed:  # Renamed first, so that no half of it is ever seen.
                item.path.rename(doomed)
        if item.kind == "run" and not any(item.path.parent.iterdir()):
            item.path.parent.rmdir()


def _move_out(store: FeatureStore, images: list[str]) -> None:
    with ShardWriter(store.folder) as writer:
        for image in images:
            try:
                writer.add(image, store.read(image), store.slot(image).blank)
            except Damaged as error:
                log.warning("%s; the next run makes it again", error)
