"""Two labelled libraries, made from Debian's openclipart-png, each with a third that no training sees.

In `whole` a tag is the subject of the image. In `scenes` it is one small thing among six, as most booru tags are.
An image's labels are the folders that the Open Clip Art Library's contributors sorted it into.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyvips
from PIL import Image

from jtp_dist.errors import InputError
from jtp_dist.images import decoder
from jtp_dist.library.hashes import hash_file
from jtp_dist.runtime import stop
from jtp_dist.storage import files

CLIPART = Path("/usr/share/openclipart/png")

_PIXELS = range(32 * 32, 4_000_001)
_SIDE = 256
_MOST_STARS = 100  # The collection has over a thousand generated ones.
_SCENES = {"seen": 2000, "unseen": 1000}
_SCENE_SIDE = 224
_CELL = 74  # A scene is three cells by three, with a pixel between them.
_THING = 72
_PAPER = 250  # Lighter pixels are not part of a thing.


@dataclass(frozen=True)
class Library:
    name: str
    max_seqlen: int
    tags: tuple[str, ...]  # No default was chosen on these.
    other_tags: tuple[str, ...]  # The defaults were chosen on these.


LIBRARIES = (
    Library(
        "whole",
        128,
        ("mammals", "fruit", "geography", "plants", "tools", "arrows", "people", "office", "transportation", "food"),
        ("animals", "buildings", "music", "shapes", "stars", "games"),
    ),
    Library(
        "scenes",
        196,
        ("birds", "fruit", "vehicles", "music", "buildings", "arrows"),
        ("mammals", "tools", "plants", "office", "clothing"),
    ),
)


def build(folder: Path, clipart: Path = CLIPART) -> None:
    """Write `whole` and `scenes`, each a `seen` and an `unseen` folder of captioned images, unless they are there."""
    if all((folder / library.name).exists() for library in LIBRARIES):
        return
    if not clipart.is_dir():
        raise InputError(f"the clipart libraries need {clipart}. Install Debian's package openclipart-png.")
    with files.draft(folder) as draft:
        _write_scenes(draft / "scenes", _write_whole(draft / "whole", clipart))
        for library in LIBRARIES:
            files.remove(folder / library.name)
            (draft / library.name).rename(folder / library.name)


def _write_whole(folder: Path, clipart: Path) -> dict[Path, set[str]]:
    """Each distinct image, shrunk onto white. Returns the files' labels."""
    copies = defaultdict[str, list[Path]](list)
    for path in sorted(clipart.rglob("*.png")):
        height, width = decoder.measure(path.read_bytes())
        if height * width in _PIXELS:
            copies[hash_file(path)].append(path)
    images = [copies[image] for image in sorted(copies)]
    random.Random(1).shuffle(images)
    written: dict[Path, set[str]] = {}
    stars = 0
    number = -1
    for paths in images:
        stop.check()
        labels = {name for path in paths for name in path.parent.relative_to(clipart).parts}
        stars += "stars" in labels
        if "stars" in labels and stars > _MOST_STARS:
            continue
        number += 1
        try:
            image = pyvips.Image.thumbnail(str(paths[-1]), _SIDE, size="both").colourspace("srgb")
            image = image.flatten(background=[255, 255, 255]) if image.hasalpha() else image
            content = image.cast("uchar").pngsave_buffer(compression=1, keep="none")
        except pyvips.Error:  # A few of the collection's files are damaged.
            continue
        path = folder / ("seen" if number % 3 else "unseen") / f"{number}.png"
        _write_caption(path, labels)
        path.write_bytes(content)
        written[path] = labels
    return written


def _scenes(whole: list[Path]) -> Iterator[tuple[Path, dict[int, Path]]]:
    """Each scene's file, and its things by cell.

    An image recurs in about three scenes, as near-copies do in real libraries, but never in both thirds.
    """
    generator = random.Random(2)
    for third, count in _SCENES.items():
        stock = [path for path in whole if path.parent.name == third]
        for number in range(count):
            things = generator.sample(stock, 6)
            yield Path(third, f"{number}.png"), dict(zip(generator.sample(range(9), 6), things, strict=True))


def _write_scenes(folder: Path, whole: dict[Path, set[str]]) -> None:
    for name, things in _scenes(list(whole)):
        stop.check()
        scene = Image.new("RGB", (_SCENE_SIDE, _SCENE_SIDE), "white")
        for cell, path in things.items():
            thing = Image.open(path).convert("RGB")
            thing.thumbnail((_THING, _THING))
            row, column = divmod(cell, 3)
            left = column * (_CELL + 1) + (_CELL - thing.width) // 2
            scene.paste(thing, (left, row * (_CELL + 1) + (_CELL - thing.height) // 2))
        _write_caption(folder / name, set[str]().union(*(whole[path] for path in things.values())))
        scene.save(folder / name, compress_level=1)


def labels_of(image: Path) -> list[str]:
    return image.with_suffix(".txt").read_text().split(", ")


def label_sizes(folder: Path, library: Library) -> dict[Path, dict[str, int]]:
    """For each seen image and each of its labels, the pixels that the largest thing with that label covers."""
    whole = sorted((folder / "whole").glob("*/*.png"), key=lambda path: int(path.stem))
    seen = (path for path in whole if path.parent.name == "seen")
    pixels = {path: int((np.asarray(Image.open(path).convert("L")) < _PAPER).sum()) for path in seen}
    if library.name == "whole":
        things = {path: [path] for path in pixels}
    else:
        things = {
            folder / "scenes" / name: [*own.values()] for name, own in _scenes(whole) if name.parent.name == "seen"
        }
    return {
        image: {label: pixels[thing] for thing in sorted(own, key=pixels.__getitem__) for label in labels_of(thing)}
        for image, own in things.items()
    }


def _write_caption(path: Path, labels: set[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".txt").write_text(", ".join(sorted(labels)) or "misc")
