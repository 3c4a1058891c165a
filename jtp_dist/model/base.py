"""A base file: what it is, how large, and which weights it holds. Nothing here needs torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.images.decoder import BACKGROUNDS, RESIZES
from jtp_dist.model.architecture import Architecture, Shapes, Sizes
from jtp_dist.model.bases import ARCHITECTURES
from jtp_dist.storage import files, tensorfile
from jtp_dist.storage.tensorfile import Extent

KEYS_AND_VALUES = "attn_pool.kv.weight"
PATCH_NUMBERS = 768

_WRAPPERS = ("module.", "backbone.", "_orig_mod.", "model.")


class BaseChanged(InputError):
    """The base's file was replaced during a run. This ends the run, and not only one tag."""


def unwrapped(name: str) -> str:
    """A tensor's name without the prefixes that DistributedDataParallel, torch.compile and the like leave."""
    while name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name


def built_in_tags(metadata: dict[str, str]) -> list[tuple[str, str, tuple[str, ...]]]:
    """Each built-in tag with its category and what it implies, from the lines `name` or `name category implied…`."""
    lines = (line.split() for line in metadata.get("classifier.labels", "").split("\n"))
    return [(name, rest[0] if rest else "general", tuple(rest[1:])) for name, *rest in filter(None, lines)]


def trunk_shapes(sizes: Sizes) -> Shapes:
    width = sizes.width
    weights: Shapes = {"embeds.proj": (width, PATCH_NUMBERS), "norm": (width,)}
    block: Shapes = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.fc1": (sizes.mlp, width),
        "mlp.fc2": (width, sizes.mlp),
    }
    weights |= {f"blocks.{number}.{name}": shape for number in range(sizes.blocks) for name, shape in block.items()}
    shapes: Shapes = {"embeds.pos_embed": (1, 16, 16, width)}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def pool_shapes(architecture: Architecture, sizes: Sizes) -> Shapes:
    outputs = architecture.built_in_outputs
    return {f"attn_pool.{name}": shape for name, shape in architecture.layer_shapes(sizes).items()} | {
        KEYS_AND_VALUES: (2 * sizes.pooled, sizes.width),
        "attn_pool.q": (sizes.attention_heads, sizes.tags, sizes.head_size),
        outputs.name: outputs.shape(sizes.tags, architecture.output_rows, sizes.pooled),
    }


@dataclass(frozen=True, kw_only=True)
class Base:
    path: Path
    stamp: tuple[int, int]  # The file's size and modification time when it was opened.
    architecture: Architecture
    title: str
    labels: tuple[str, ...]  # The built-in tags.
    implications: dict[str, tuple[str, ...]]  # For the built-in tags that imply others. JTP-3's file lists none.
    background: str
    resize: str
    trunk_heads: int
    sizes: Sizes
    extents: dict[str, Extent]  # By unwrapped name.
    address: str | None = None  # For a base from the Hub: its hf:// address, and the commit of this file.
    commit: str | None = None

    @property
    def head_shape(self) -> tuple[int, int]:
        """A head is its query in row 0, and then its output weights."""
        return 1 + self.architecture.output_rows, self.sizes.pooled

    def check_unchanged(self) -> None:
        """Weights are read when they are needed, and must still be the ones that the plan's keys were made from."""
        if _stamp(self.path) != self.stamp:
            raise BaseChanged(f"the base {self.path} changed during the run. Run the manifest again.")

    @classmethod
    def open(cls, path: Path) -> "Base":
        """Read and check the header. No weights are read."""
        try:
            return files.retried(lambda: cls._parse(path), path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            reason = error.strerror
        except ValueError as error:
            reason = str(error)
        raise InputError(f"model: cannot use {path}: {reason}. Give a complete JTP-3 or Hydra 3.5 base file.")

    @classmethod
    def _parse(cls, path: Path) -> "Base":
        with path.open("rb") as file:
            named, metadata = tensorfile.read_header(file, path.stat().st_size)
        extents = {unwrapped(name): extent for name, extent in named.items()}
        architecture = ARCHITECTURES[_choice(metadata, "modelspec.architecture", "absent", tuple(ARCHITECTURES))]
        if "classifier.label" in metadata:
            raise ValueError("it is an extension, not a base")
        sizes = _sizes(architecture, extents)
        wanted = trunk_shapes(sizes) | pool_shapes(architecture, sizes)
        if missing := [name for name in wanted if name not in extents]:
            raise ValueError(f"it lacks {', '.join(missing[:5])}{' and more' if missing[5:] else ''}")
        for name, shape in wanted.items():
            if extents[name].shape != shape:
                raise ValueError(f"{name} has the shape {extents[name].shape}, where {shape} fits the rest")
        if unknown := [name for name in extents if name.startswith("attn_pool.mid_blocks.") and name not in wanted]:
            raise ValueError(f"its pool has a layer that jtp_dist does not know, {unknown[0]}")
        built_in = built_in_tags(metadata)
        labels = tuple(name for name, _, _ in built_in)
        if len(labels) != sizes.tags:
            raise ValueError(f"classifier.labels names {len(labels)} tags, and the weights hold {sizes.tags}")
        trunk_heads = int(metadata.get("jtp_dist.trunk_heads", 16))
        if trunk_heads < 1 or sizes.width % trunk_heads:
            raise ValueError(f"{trunk_heads} attention heads (jtp_dist.trunk_heads) do not divide its width")
        if "modelspec.title" not in metadata:
            raise ValueError("it has no modelspec.title, by which the clients match an extension to it")
        return cls(
            path=path,
            stamp=_stamp(path),
            architecture=architecture,
            title=metadata["modelspec.title"],
            labels=labels,
            implications={name: implied for name, _, implied in built_in if implied},
            background=_choice(metadata, "classifier.background", "black", tuple(BACKGROUNDS)),
            resize=_choice(metadata, "classifier.resize", "lanczos", tuple(RESIZES)),
            trunk_heads=trunk_heads,
            sizes=sizes,
            extents={name: extents[name] for name in wanted},
        )

    def hash_weights(self) -> tuple[str, str]:
        """Hashes of what features depend on (the trunk and the keys), and of the whole pool."""
        trunk = {name: self.extents[name] for name in trunk_shapes(self.sizes)}
        pool = {name: extent for name, extent in self.extents.items() if name not in trunk}
        both = pool[KEYS_AND_VALUES]
        keys = Extent(
            both.dtype, (self.sizes.attention_heads, self.sizes.head_size), both.start, (both.start + both.end) // 2
        )
        return self._hash(trunk | {"keys": keys}), self._hash(pool)

    def _hash(self, extents: dict[str, Extent]) -> str:
        digest = hashlib.sha256()
        for name, extent in sorted(extents.items()):
            digest.update(f"{name} {extent.dtype} {extent.shape}".encode())
            digest.update(files.read_range(self.path, extent.start, extent.end - extent.start))
        return digest.hexdigest()[:32]


def _stamp(path: Path) -> tuple[int, int]:
    status = files.retried(path.stat, path)
    return status.st_size, status.st_mtime_ns


def _choice(metadata: dict[str, str], key: str, default: str, known: tuple[str, ...]) -> str:
    value = metadata.get(key, default)
    if value not in known:
        raise ValueError(f"its {key} is {value}, and jtp_dist knows {', '.join(known)}")
    return value


def _sizes(architecture: Architecture, extents: dict[str, Extent]) -> Sizes:
    def size(name: str, axis: int) -> int:
        if name not in extents or len(extents[name].shape) <= axis:
            raise ValueError(f"it lacks {name}")
        return extents[name].shape[axis]

    return Sizes(
        width=size("embeds.proj.weight", 0),
        mlp=size("blocks.0.mlp.fc1.weight", 0),
        blocks=1 + max(int(name.split(".")[1]) for name in extents if name.startswith("blocks.")),
        attention_heads=size("attn_pool.q", 0),
        tags=size("attn_pool.q", 1),
        head_size=size("attn_pool.q", 2),
        hidden=size(f"attn_pool.{architecture.last_feed_forward.down}.weight", 1),
    )
