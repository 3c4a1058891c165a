"""Find and delete what is no longer needed: old releases, plans and runs, and unused parts of the cache."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from jtp_dist.errors import Damaged, InputError, explained
from jtp_dist.features.shards import INDEX, TAR, ShardWriter, SlotTable, read_sample
from jtp_dist.features.store import shard_names
from jtp_dist.library.image_table import hash_keys
from jtp_dist.maintenance.live_set import RUN_AGAIN, LiveSet, live_set_of, readable
from jtp_dist.manifest.settings import CacheSettings
from jtp_dist.runtime import machine, stop
from jtp_dist.sources.tars import stored_indexes
from jtp_dist.storage import files
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import CacheUser, Workspace
from jtp_dist.workspace.releases import StoredRelease

log = logging.getLogger(__name__)

KEEP = 10
_LIVE_SHARE = 0.5  # A shard is rewritten when less than this share of its bytes is needed.
_TAR_PADDING = 10240  # A tar is padded to a multiple of this.
_SAMPLE_OVERHEAD = 2048  # A sample's JSON member and two tar headers.
_MOST_REWRITERS = 8  # Each needs room for a new shard before it frees an old one.
_DRAFT_SECONDS = 3600  # Another machine's draft that is older belongs to a process that was killed.
_OWN_ENTRIES = {  # Other names in these folders belong to the user, and stay.
    "release": ("releases/*", r"\d{6,}"),
    "plan": ("plans/*", r"[0-9a-f]{16}"),
    "selection": ("selections/*", r"[0-9a-f]{16}\.(json|safetensors)"),
    "run": ("runs/*/*", r"[0-9a-f]{16}"),
    "thumbnail": ("thumbnails/*", r"[0-9a-f]{32}\.webp"),
    "vector folder": ("review/vectors/*", r"[0-9a-f]{16}"),
    "score file": ("review/scores/*", r"[^.].*\.safetensors"),
}


class Garbage(FrozenModel):
    kind: str
    path: Path
    bytes: int  # The bytes that deleting the path frees.
    live: list[str] = []  # For a shard, the images that are first copied to a new shard.
    bits: int | None = None  # The width of that shard.


def prune(
    workspace: Workspace, keep: int, delete: bool, pinned: Collection[int], cache: CacheSettings
) -> list[Garbage]:
    """List what can be deleted while keeping `keep` releases, the `pinned` ones, and features at `cache.bits`.

    Only `delete` writes anything.
    """
    if not workspace.marker.exists():
        raise InputError(
            f"{workspace.marker} is missing: the folder is not a workspace yet, or has lost that file. {RUN_AGAIN}."
        )
    with ExitStack() as locks:
        if delete:
            locks.enter_context(files.locked(workspace.run_lock, f"the workspace {workspace.root}", wait=0))
            locks.enter_context(workspace.locked())
            locks.enter_context(workspace.cache_locked())
        live_set = live_set_of(workspace, keep, pinned, cache.bits)
        live_set.sets_bits = "bits" in cache.model_fields_set
        for problem in live_set.problems:
            log.warning("%s", problem)
        if live_set.sets_bits and live_set.bits > cache.bits:
            log.warning(
                "the cache keeps %d bits, since the last plan, or one that is queued, has that width. "
                "To narrow it to cache.bits: %d, run `jtp-dist plan` once those have ended, and then prune again.",
                live_set.bits,
                cache.bits,
            )
        garbage = [*_in_workspace(workspace, live_set), *_in_cache(workspace, live_set)]
        garbage += [*_indexes(workspace), *_drafts(workspace)]
        if delete:
            _delete(garbage)
    return garbage


def _in_workspace(workspace: Workspace, live_set: LiveSet) -> Iterator[Garbage]:
    links = Counter[int]()
    for kind, (pattern, name) in _OWN_ENTRIES.items():
        for path in sorted(workspace.root.glob(pattern)):
            if kind not in live_set.spared and path not in live_set.paths and re.fullmatch(name, path.name):
                yield Garbage(kind=kind, path=path, bytes=_bytes_freed(path, links))


def _indexes(workspace: Workspace) -> Iterator[Garbage]:
    """The indexes of tars that are gone. If a whole source is, its disk may only be unmounted."""
    release = StoredRelease.current(workspace)
    absent = [source.root for source in (release.state.sources if release else ()) if _is_absent(source.root)]
    for index, tar in stored_indexes(workspace.hashes):
        if tar is None or not (os.path.lexists(tar) or any(map(tar.is_relative_to, absent))):
            yield Garbage(kind="index file", path=index, bytes=_bytes_freed(index, Counter()))


def _is_absent(source: Path) -> bool:
    return not source.is_file() and not files.names_in(source)


def _in_cache(workspace: Workspace, own: LiveSet) -> Iterator[Garbage]:
    keys = [name for name in files.names_in(workspace.cache) if re.fullmatch(r"[0-9a-f]{16}", name)]
    if not keys or "cache" in own.spared:
        return
    try:
        live_sets = [own, *_other_users(workspace)]
    except (InputError, OSError) as error:
        log.warning("the cache is left alone: %s", explained(error))
        return
    if own.busy:
        log.warning("the cache is left alone: a part of a plan is using it now")
        return
    for key in keys:
        folder = workspace.features(key)
        if users := sorted((user for user in live_sets if key in user.images), key=lambda user: user.bits):
            yield from _shards(folder, users)
        else:
            yield Garbage(kind="cache", path=folder, bytes=_bytes_freed(folder, Counter()))


def _shards(folder: Path, users: Sequence[LiveSet]) -> Iterator[Garbage]:
    """The shards that are mostly unused, and those that are wider than any of the `users` (widest last) needs.

    Narrowing cannot be undone, so each user of a shard must have set cache.bits: the default never asks for it.
    This reads the indexes itself, since a FeatureStore repairs them.
    """
    needed = {image: user.bits for user in users for image in user.images[folder.name]}
    at_default = [user for user in users if not user.sets_bits]
    shards = []
    for shard in (folder / name for name in shard_names(folder)):
        table, tar = readable(SlotTable.read, shard), readable(Path.stat, shard / TAR)
        if table and tar:
            shards.append((tar.st_mtime_ns, shard, tar.st_size, table.within(tar.st_size)))
        else:
            log.warning(
                "%s is lost or damaged, so its shard is kept. %s.", shard / (TAR if table else INDEX), RUN_AGAIN
            )
    shards.sort(key=lambda entry: -entry[0])  # Of an image's copies, the store reads the newest that is wide enough.
    live = defaultdict[Path, dict[str, int]](dict)
    for _, shard, _, table in shards:
        live[shard] |= {i: needed.pop(i) for i in table.images if i in needed and needed[i] <= table.bits}
    # An image without such a copy keeps its widest, in case cache.bits goes back down.
    for _, shard, _, table in sorted(shards, key=lambda entry: -entry[3].bits) if needed else ():
        live[shard] |= {i: table.bits for i in table.images if needed.pop(i, None)}
    spare_bytes = 0
    objecting: set[str] = set()
    for _, shard, size, table in shards:
        images = live[shard]
        bits = max(images.values(), default=table.bits)
        sizes = table.rows["size"][np.isin(table.rows["image"], hash_keys(list(images)))]
        if bits < table.bits and (some := [u for u in at_default if not u.images[folder.name].isdisjoint(images)]):
            objecting.update(str(user.root) for user in some)
            spare_bytes += int(sizes.sum()) * (table.bits - bits) // table.bits
            bits = table.bits
        used = int(sizes.sum()) * bits // table.bits + len(sizes) * _SAMPLE_OVERHEAD
        if not images or bits < table.bits or used < _LIVE_SHARE * (size - _TAR_PADDING):
            yield Garbage(kind="shard", path=shard, bytes=max(size - used, 0), live=sorted(images), bits=bits)
    if spare_bytes:
        log.warning(
            "%s has more bits than training reads, and keeps them because cache.bits is not set for %s. "
            "With `cache: {bits: 8}` and a new plan, prune would narrow it for good, which frees %.1f MiB and speeds "
            "up training.",
            folder,
            " and ".join(sorted(objecting)),
            spare_bytes / 2**20,
        )


def _other_users(workspace: Workspace) -> Iterator[LiveSet]:
    """The live sets of the other workspaces that share the cache. Raises InputError if one cannot be known."""
    names = {name for folder in workspace.cache_users for name in files.names_in(folder) if name.endswith(".json")}
    registered = False
    plan_again = "Run `jtp-dist plan` for every workspace that uses this cache"
    for name in sorted(names):
        copies = [folder / name for folder in workspace.cache_users if (folder / name).exists()]
        forget = f"If that workspace is gone for good, delete {' and '.join(map(str, copies))}"
        user = next(filter(None, (readable(CacheUser.read, path) for path in copies)), None)
        if user is None:
            raise InputError(f"{copies[0]}, which names a workspace, is damaged. {plan_again}. {forget}")
        other = Workspace((workspace.cache / user.workspace).resolve(), workspace.cache)
        if other.root == workspace.root.resolve():
            registered = True
            continue
        if not other.marker.exists():
            raise InputError(
                f"the workspace {other.root} uses it too, and cannot be seen from here. "
                f"Mount its disk, or run its manifest if it has lost {other.marker.name}. {forget}"
            )
        try:
            live_set = live_set_of(other, keep=1)
            if "cache" in live_set.spared:
                raise InputError(" ".join(live_set.problems))
        except InputError as error:
            raise InputError(f"the workspace {other.root} uses it too, and there {error}") from None
        if live_set.busy or files.is_locked(other.run_lock):
            raise InputError(f"{other.root} is using it now")
        yield live_set
    if not registered:
        raise InputError(f"{workspace.cache_users[0]} lacks this workspace, and so may lack others. {plan_again}.")


def _drafts(workspace: Workspace) -> Iterator[Garbage]:
    own = ("", "*/", "runs/*/*/", "plans/*/", "plans/*/parts/", "hashes/*/", "review/*/", "review/vectors/*/")
    folders = {workspace.root: own, workspace.cache: ("", "*/")}
    drafts = {p for root, under in folders.items() for at in under for p in root.glob(f"{at}{files.DRAFT_PREFIX}*")}
    for path in sorted(drafts):
        with suppress(FileNotFoundError):  # A running job has published it meanwhile.
            if files.is_abandoned(path, _DRAFT_SECONDS):
                yield Garbage(kind="draft", path=path, bytes=_bytes_freed(path, Counter()))


def _bytes_freed(path: Path, links: Counter[int]) -> int:
    """Count the bytes that deleting `path` frees. A hard-linked file counts at its last link, tracked in `links`."""
    freed = 0
    for entry in path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]:
        status = entry.lstat()
        links[status.st_ino] += 1
        if not entry.is_dir() and links[status.st_ino] == status.st_nlink:
            freed += status.st_size
    return freed


def _delete(garbage: list[Garbage]) -> None:
    """Delete the garbage. Shards that need rewriting come last, so that a full disk has room for them."""
    for item in (item for item in garbage if not item.live):
        stop.check()
        _remove(item.path)
        if item.kind == "run" and not any(item.path.parent.iterdir()):
            item.path.parent.rmdir()
    with ThreadPoolExecutor(min(machine.cores(), _MOST_REWRITERS)) as threads:
        list(threads.map(_rewrite, (item for item in garbage if item.live)))


def _remove(path: Path) -> None:
    if os.path.lexists(path):
        with files.draft(path.parent) as trash:  # Rename first, so that no reader sees half a folder.
            path.rename(trash)


def _rewrite(shard: Garbage) -> None:
    """Move the needed images to a new shard. The old one goes only once the new one is on the disk."""
    table = SlotTable.read(shard.path)
    rows = {image: row for row, image in enumerate(table.images)}
    with ShardWriter(shard.path.parent, shard.bits or table.bits) as writer:
        for image in sorted(shard.live, key=rows.__getitem__):
            stop.check()
            slot = table.slot(rows[image])
            try:
                writer.add(image, read_sample(shard.path, image, slot), slot.blank)
            except Damaged as error:
                log.warning("%s; the next run makes it again", error)
    _remove(shard.path)
