"""From a manifest's `model` to a base file, and to the hashes that tell one base from another."""

from pathlib import Path

from pydantic import Field

from jtp_dist.data.images.decoder import Preprocessing
from jtp_dist.errors import InputError
from jtp_dist.model.base import Base
from jtp_dist.model.synthetic import demo_base
from jtp_dist.storage import files
from jtp_dist.storage.documents import Document, FrozenModel, digest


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

    @property
    def key(self) -> str:
        """A head works on every base with the same key."""
        return digest(self.model_dump(exclude={"title"}, by_alias=True))

    def preprocessing(self, max_seqlen: int) -> Preprocessing:
        return Preprocessing(max_seqlen, self.background, self.resize)


class _BaseHashes(Document):
    stamp: tuple[int, int, int]  # Size, and the times of the last write and of the last change of any kind.
    hashes: tuple[str, str]


def open_base(model: str, workspace: Path, refresh: bool = False) -> Base:
    """Without `refresh`, a downloaded base is used as it is, so that compute nodes need no network."""
    if model.startswith("hf://"):
        return Base.open(_download(model, refresh))
    if not model.startswith("builtin:"):
        return Base.open(Path(model))
    if model != "builtin:demo":
        raise InputError(f'model: there is no "{model}". The one built-in base is builtin:demo.')
    path, content = workspace / "demo-base.safetensors", demo_base()
    if not path.exists() or files.read_bytes(path) != content:
        files.write_bytes(path, content)
    return Base.open(path)


def identify(base: Base, hashes_folder: Path) -> BaseId:
    """Hash the base's weights, unless `hashes_folder` has their hashes and the file has not changed since."""
    status = base.path.stat()
    path = hashes_folder / f"base-{digest(base.path)}.json"
    stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    known = _BaseHashes.read_if_intact(path)
    if known is None or known.stamp != stamp:
        known = _BaseHashes(stamp=stamp, hashes=base.hash_weights())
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
    )


def _download(model: str, refresh: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        owner, repository, file = model.removeprefix("hf://").split("/", 2)
    except ValueError:
        raise InputError(f"model: {model} names no file. Write hf://OWNER/REPOSITORY/FILE.") from None
    name, _, revision = repository.partition("@")
    try:
        cached = None if refresh else try_to_load_from_cache(f"{owner}/{name}", file, revision=revision or None)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(f"{owner}/{name}", file, revision=revision or None))
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the system's.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"model: cannot download {model}: {reason} Check the name, or download the file and give its path."
        ) from None
