"""Find and delete what is no longer needed: old releases, plans and runs, and unused parts of the cache."""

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
_LIVE_SHARE = 0.5  # A shard is rewritten when less than this share of its bytes is needed.
_TAR_PADDING = 10240  # A tar is padded to a multiple of this.
_DRAFT_SECONDS = 3600  # An older draft belongs to a process that was killed.
_OWN_ENTRIES = {  # Other names in these folders belong to the user, and stay.
    "release": ("releases/*", r"\d{6,}"),
    "plan": ("plans/*", r"[0-9a-f]{16}"),
    "selection": ("selections/*", r"[0-9a-f]{16}\.json"),
    "run": ("runs/*/*", r"[0-9a-f]{16}"),
    "thumbnail": ("thumbnails/*", r"[0-9a-f]{32}\.webp"),
}


class Garbage(FrozenModel):
    kind: str
    path: Path
    bytes: int  # The bytes that deleting the path frees.
    live: list[str] = []  # For a shard, the images that are first copied to a new shard.


def prune(workspace: Workspace, keep: int = KEEP, delete: bool = False) -> list[Garbage]:
    """List what can be deleted while keeping `keep` releases. With `delete`, also delete it."""
    if not workspace.marker.exists():
        raise InputError(f"{workspace.root} is not a workspace yet, so there is nothing to prune.")
    with ExitStack() as locks:
        if delete:
            locks.enter_context(files.locked(workspace.run_lock, f"the workspace {workspace.root}", wait=0))
        locks.enter_context(workspace.locked())
        locks.enter_context(workspace.cache_locked())
        live_set = live_set_of(workspace, keep)
        garbage = [*_in_workspace(workspace, live_set), *_in_cache(workspace, live_set), *_drafts(workspace)]
        if delete:
            _delete(garbage)
    return garbage


def _in_workspace(workspace: Workspace, live_set: LiveSet) -> Iterator[Garbage]:
    links = Counter[int]()
    for kind, (pattern, name) in _OWN_ENTRIES.items():
        for path in sorted(workspace.root.glob(pattern)):
            if path not in live_set.paths and re.fullmatch(name, path.name):
                yield Garbage(kind=kind, path=path, bytes=_bytes_freed(path, links))


def _in_cache(workspace: Workspace, own: LiveSet) -> Iterator[Garbage]:
    needed: dict[str, set[str]] = defaultdict(set)
    live_sets = _users_of_cache(workspace, own)
    for key, images in (item for live_set in live_sets for item in live_set.images.items()):
        needed[key] |= images
    for folder in sorted(workspace.cache.glob("*")) if live_sets else ():
        if not re.fullmatch(r"[0-9a-f]{16}", folder.name):
            continue
        if folder.name not in needed:
            yield Garbage(kind="cache", path=folder, bytes=_bytes_freed(folder, Counter()))
            continue
        store = FeatureStore(folder)
        live = defaultdict[str, list[str]](list)
        for image in sorted(image for image in needed[folder.name] if image in store):
            live[store.shard_of(image)].append(image)
        for name in store.shards():
            size = (folder / name / TAR).stat().st_size
            used = sum(_footprint(store, image) for image in live[name])
            if not live[name] or used < _LIVE_SHARE * (size - _TAR_PADDING):
                yield Garbage(kind="shard", path=folder / name, bytes=size - used, live=live[name])


def _footprint(store: FeatureStore, image: str) -> int:
    return store.slot(image).size + 2048  # The sample's JSON entry and two tar headers take the extra bytes.


def _users_of_cache(workspace: Workspace, own: LiveSet) -> list[LiveSet]:
    """Return the live set of every workspace that shares the cache, or [] if the cache must be left alone."""
    live_sets = [own]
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
        live_sets.append(live_set_of(other, keep=1))
        if live_sets[-1].busy or files.is_locked(other.run_lock):
            log.warning("the cache is left alone: %s is using it now", other.root)
            return []
    if own.busy:
        log.warning("the cache is left alone: a part of a plan is using it now")
    return [] if own.busy else live_sets


def _drafts(workspace: Workspace) -> Iterator[Garbage]:
    folders = {workspace.root: ("", "*/", "runs/*/*/", "plans/*/", "plans/*/parts/"), workspace.cache: ("", "*/")}
    drafts = {p for root, under in folders.items() for at in under for p in root.glob(f"{at}{files.DRAFT_PREFIX}*")}
    for path in sorted(drafts):
        newest = max(os.lstat(entry).st_mtime for entry in (path, *(() if path.is_symlink() else path.glob("*"))))
        if time.time() - newest > _DRAFT_SECONDS:
            yield Garbage(kind="draft", path=path, bytes=_bytes_freed(path, Counter()))


def _bytes_freed(path: Path, links: Counter[int]) -> int:
    """Count the bytes that deleting `path` frees. A hard-linked file counts at its last link, tracked in `links`."""
    freed = 0
    for entry in path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]:
        status = entry.lstat()
        links[status.st_ino] += 1
        freed += status.st_size * (not entry.is_dir() and links[status.st_ino] == status.st_nlink)
    return freed


def _delete(garbage: list[Garbage]) -> None:
    """Delete the garbage. Shards that need rewriting come last, so that a full disk has room for them."""
    stores: dict[Path, FeatureStore] = {}
    for item in sorted(garbage, key=lambda item: bool(item.live)):
        stop.check()
        if item.live:
            folder = item.path.parent
            _copy_to_new_shard(stores.get(folder) or stores.setdefault(folder, FeatureStore(folder)), item.live)
        if os.path.lexists(item.path):
            with files.draft(item.path.parent) as trash:  # Rename first, so that no reader sees half a folder.
                item.path.rename(trash)
        if item.kind == "run" and not any(item.path.parent.iterdir()):
            item.path.parent.rmdir()


def _copy_to_new_shard(store: FeatureStore, images: list[str]) -> None:
    with ShardWriter(store.folder) as writer:
        for image in images:
            try:
                writer.add(image, store.read(image), store.slot(image).blank)
            except Damaged as error:
                log.warning("%s; the next run makes it again", error)
