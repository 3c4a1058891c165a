"""From a manifest's `model` to a base file, and to the hashes that tell one base from another."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from jtp_dist.errors import InputError
from jtp_dist.images.decoder import Preprocessing
from jtp_dist.model.base import Base, built_in_tags
from jtp_dist.model.synthetic import demo_base
from jtp_dist.storage import files, tensorfile
from jtp_dist.storage.documents import Document, FrozenModel, digest

if TYPE_CHECKING:
    from jtp_dist.model.hub import HubFile

log = logging.getLogger(__name__)

HASHES = "hashes"  # The workspace's folder of remembered hashes.


class BaseId(FrozenModel):
    """What a plan and a release know of their base."""

    title: str
    architecture: str
    attention_heads: int = Field(alias="heads")
    trunk: str  # The hash of the weights that features depend on.
    pool: str  # The hash of the pool's weights.
    trunk_heads: int
    background: str
    resize: str
    address: str | None = None  # For a base from the Hub: the manifest's address, and the commit that it led to.
    commit: str | None = None
    sha256: str | None = None  # Of the whole file. Earlier versions did not record it.

    @property
    def key(self) -> str:
        """A head works on every base with the same key."""
        return digest(self.model_dump(exclude={"title", "address", "commit", "sha256"}, by_alias=True))

    def preprocessing(self, max_seqlen: int) -> Preprocessing:
        return Preprocessing(max_seqlen, self.background, self.resize)


class _BaseHashes(Document):
    stamp: tuple[int, int, int]  # Size, and the times of the last write and of the last change of any kind.
    hashes: tuple[str, str]
    sha256: str | None = None


def open_base(model: str, workspace: Path, recorded: BaseId | None = None) -> Base:
    """Open the base at the commit that a plan or a release `recorded`. A cached base needs no network."""
    if model.startswith("hf://"):
        file = _hub_file(model)
        return _open_from_hub(file, _recorded_copy(file, workspace, recorded) or file.cached() or file.download())
    if not model.startswith("builtin:"):
        return Base.open(Path(model))
    path, content = workspace / "demo-base.safetensors", _built_in_base(model)
    if not path.exists() or files.read_bytes(path) != content:
        files.write_bytes(path, content)
    return Base.open(path)


def choose_base(model: str, workspace: Path, last: BaseId | None) -> Base:
    """Open the base for a new plan. It stays at the `last` one's commit, unless `model` names another revision."""
    if not model.startswith("hf://"):
        return open_base(model, workspace)
    file = _hub_file(model)
    if file.is_pinned:
        return _open_from_hub(file, file.download())
    moved = last and last.address and file.revision not in (None, _hub_file(last.address).revision)
    if not moved and (path := _recorded_copy(file, workspace, last)):
        _mention_newer(file, file.commit_of(path))
        return _open_from_hub(file, path)
    base = _open_from_hub(file, _newest_copy(file))
    if last and not last.commit and identify(base, workspace / HASHES).key != last.key:
        change = f'{file} is not the base "{last.title}" that this workspace has used'
        if base.title == last.title:
            raise InputError(
                f"model: {change}, although it has that title, so clients would load the new heads onto the old file. "
                f"Give the old file's path or commit. To move on purpose, set model: {file.at(base.commit)}"
            )
        log.warning('%s, but "%s"', change, base.title)
    return base


def inspect_base(model: str) -> tuple[str, frozenset[str], list[str]]:
    """Return `model` pinned to a commit, its built-in tags, and what could not be found out. No weights are fetched."""
    unknown = "The base's built-in tags could not be read, so the tags below may include some:"
    if model.startswith("builtin:"):
        return model, _names(tensorfile.loads(_built_in_base(model))[1]), []
    file = _hub_file(model) if model.startswith("hf://") else None
    notes = []
    try:
        if file is None:
            return model, frozenset(Base.open(Path(model)).labels), []
        if not file.is_pinned:
            try:
                file = file.at(file.latest()[0])
            except InputError as error:
                if (cached := file.cached()) is None:
                    notes.append("The base is not pinned to a commit. The first run will choose one.")
                    raise
                notes.append(f"The base is pinned to its cached commit, since the Hub gave none: {error}.")
                file = file.at(file.commit_of(cached))
            model = str(file)
        if cached := file.cached():
            return model, frozenset(Base.open(cached).labels), notes
        if names := _names(file.metadata()):
            return model, names, notes
        raise InputError("its header has no classifier.labels")
    except InputError as error:
        return model, frozenset(), [*notes, f"{unknown} {str(error).rstrip('.')}."]


def identify(base: Base, hashes_folder: Path) -> BaseId:
    """Hash the base's weights, unless `hashes_folder` has their hashes and the file has not changed since."""
    status = base.path.stat()
    path = hashes_folder / f"base-{digest(base.path)}.json"
    stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    known = _BaseHashes.read_if_intact(path)
    if known is None or known.stamp != stamp or known.sha256 is None:
        known = _BaseHashes(stamp=stamp, hashes=base.hash_weights(), sha256=files.sha256(base.path))
        known.write(path)
    return BaseId(
        title=base.title,
        architecture=base.architecture.name,
        attention_heads=base.sizes.attention_heads,
        trunk=known.hashes[0],
        pool=known.hashes[1],
        trunk_heads=base.trunk_heads,
        background=base.background,
        resize=base.resize,
        address=base.address,
        commit=base.commit,
        sha256=known.sha256,
    )


def _names(metadata: dict[str, str]) -> frozenset[str]:
    return frozenset(name for name, _, _ in built_in_tags(metadata))


def _built_in_base(model: str) -> bytes:
    if model != "builtin:demo":
        raise InputError(f'model: there is no "{model}". The one built-in base is builtin:demo.')
    return demo_base()


def _hub_file(address: str) -> "HubFile":
    from jtp_dist.model.hub import HubFile

    return HubFile.parse(address)


def _open_from_hub(file: "HubFile", path: Path) -> Base:
    return replace(Base.open(path), address=str(file), commit=file.commit_of(path))


def _recorded_copy(file: "HubFile", workspace: Path, recorded: BaseId | None) -> Path | None:
    """The file at the recorded commit. Format 1 recorded none, so there the weights' hashes pick a cached copy."""
    if recorded is None:
        return None
    if recorded.address:
        is_same_file = _hub_file(recorded.address).at(None) == file.at(None)
        return file.at(recorded.commit).download() if is_same_file else None
    for path in file.cached_copies():
        with suppress(InputError):  # Another commit's file need not be a base that we can read.
            if identify(Base.open(path), workspace / HASHES).key == recorded.key:
                return path
    return None


def _newest_copy(file: "HubFile") -> Path:
    if cached := file.cached():
        try:
            file.latest()
        except InputError as error:
            log.warning(
                "using the cached %s, since the Hub does not give it: %s", file.at(file.commit_of(cached)), error
            )
            return cached
    return file.download()


def _mention_newer(file: "HubFile", commit: str) -> None:
    stays = f"the base stays at {file.at(commit)}"
    try:
        newest, content = file.latest()
        if newest != commit and content != file.at(commit).latest()[1]:
            log.warning("%s, and a newer one exists. To train on that, set model: %s", stays, file.at(newest))
    except InputError as error:
        log.warning("%s, and the Hub does not tell of a newer one: %s. Set that model to stop asking", stays, error)
