"""A source of drawn images, for trying the tool offline. Each image shows some of eight things."""

import io
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from PIL import Image, ImageDraw
from pydantic import Field

from jtp_dist.runtime import stop
from jtp_dist.sources.base import Source
from jtp_dist.sources.listing import Entry, Listing
from jtp_dist.sources.walk import times_of
from jtp_dist.storage import files

# Each shape's colour and number of corners.
SHAPES = {
    "red_circle": ((225, 35, 35), 0),
    "green_triangle": ((30, 185, 55), 3),
    "blue_square": ((35, 65, 230), 4),
    "yellow_pentagon": ((245, 220, 25), 5),
    "pink_hexagon": ((240, 55, 215), 6),
    "cyan_octagon": ((25, 220, 230), 8),
}
TAGS = (*SHAPES, "stripes", "night")


class DemoSource(Source):
    kind: Literal["demo"] = "demo"
    count: int = Field(default=600, ge=1, le=100_000)

    def root(self, demo_folder: Path) -> Path:
        return demo_folder

    def read(self, root: Path, tag_names: Sequence[str], hashes_folder: Path | None = None) -> Listing:
        """Draw the images that `root` lacks, and list them all."""
        listing = Listing(root, complete=True)
        root.mkdir(parents=True, exist_ok=True)
        for number in range(self.count):
            rng = random.Random(number)
            tags = tuple(tag for tag in TAGS if rng.random() < 0.3)
            path = root / f"{number:06d}.png"
            if not path.exists():
                stop.check()
                files.write_bytes(path, draw(tags, rng))
            status = path.stat()
            listing.entries.append(Entry(path.name, status.st_size, times_of(status), tags))
        return listing


def draw(tags: tuple[str, ...], rng: random.Random) -> bytes:
    """Draw a small PNG that shows `tags`."""

    def jitter(colour: tuple[int, ...], by: int) -> tuple[int, ...]:
        return tuple(value + rng.randint(-by, by) for value in colour)

    width, height = rng.randint(96, 144), rng.randint(96, 144)
    image = Image.new("RGB", (width, height), jitter((35, 35, 45) if "night" in tags else (205, 205, 200), 8))
    pen = ImageDraw.Draw(image)
    cells = [(column * width / 3, row * height / 3) for row in range(3) for column in range(3)]
    rng.shuffle(cells)
    for _ in range(3):  # Grey clutter, which no tag is about.
        x, y = rng.uniform(0, width), rng.uniform(0, height)
        radius = rng.uniform(4, 12)
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), jitter((120, 120, 120), 6))
    for tag, (left, top) in zip(tags, cells, strict=False):
        if tag in SHAPES:
            colour, corners = SHAPES[tag]
            radius = min(width, height) / 6 * rng.uniform(1.0, 1.2) * (1.25 if corners == 3 else 1)
            circle = (left + width / 6, top + height / 6, radius)
            pen.regular_polygon(circle, corners or 32, rng.randrange(360), jitter(colour, 10))
        elif tag == "stripes":
            for y in range(0, height // 3, 8):
                pen.rectangle((left, top + y, left + width / 3, top + y + 7), "white" if y % 16 else "black")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
