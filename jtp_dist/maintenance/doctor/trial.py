"""The job that doctor examines when it is given no manifest."""

from pathlib import Path

import numpy as np
from PIL import Image

from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.model.architecture import Sizes
from jtp_dist.model.bases import hydra35
from jtp_dist.model.synthetic import random_base
from jtp_dist.sources.tree import TreeSource

# Hydra 3.5's, which asks more of decoding and of the pool than JTP-3. The blocks are all alike, so one stands for all.
SIZES = Sizes(width=1152, blocks=1, mlp=4304, attention_heads=32, head_size=64, hidden=5120, tags=4)
PUBLISHED_BLOCKS = 27
IMAGE_SIZE = (2304, 1728)  # 4 megapixels.


def trial_manifest(folder: Path) -> Manifest:
    """Write a random base, a JPEG and a PNG into `folder`."""
    base = folder / "base.safetensors"
    base.write_bytes(random_base(hydra35.ARCHITECTURE, SIZES, "random weights at Hydra 3.5's sizes"))
    images = folder / "images" / "trial"
    images.mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 256, (IMAGE_SIZE[1] // 16, IMAGE_SIZE[0] // 16, 3), np.uint8)
    image = Image.fromarray(noise).resize(IMAGE_SIZE)
    image.save(images / "0.jpg", quality=90)
    image.save(images / "1.png", compress_level=1)
    source = TreeSource.model_validate({"path": images.parent})
    return Manifest(model=str(base), workspace=folder / "workspace", sources=(source,), tags=(Tag(name="trial"),))
