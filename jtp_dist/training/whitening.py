"""The whitening that all of a tag's solves share, from the library sample's vectors under the even query.

A tag's few hundred drawn images tell the vectors' covariance too poorly. The even vectors depend on no tag, so all tags
with the same sample share one whitening.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from jtp_dist.features.passes import Passes
from jtp_dist.library.image_table import raw_hashes
from jtp_dist.library.split import draw_order
from jtp_dist.model.pool import Pool
from jtp_dist.runtime import phases
from jtp_dist.runtime.compute import upload
from jtp_dist.storage.documents import digest
from jtp_dist.training.batches import SolveBatches
from jtp_dist.training.pooled import Queries, pooled_vectors
from jtp_dist.training.solve import whitening_matrix
from jtp_dist.training.task import TagTask

_IMAGES = 3072
_SHRINKAGE = 4.0


class Whitenings:
    """Keeps the last pack's matrices, which the next pack mostly needs too."""

    def __init__(self) -> None:
        self._kept: dict[str, Tensor] = {}

    @phases.timed("solves")
    def of(self, tasks: Sequence[TagTask], pool: Pool, passes: Passes, batches: SolveBatches) -> list[Tensor]:
        """Each tag's matrix [pooled, pooled], in the compute type."""
        samples = [_sample(task) for task in tasks]
        keys = [digest(str(pool.dtype), images) for images in samples]
        self._kept = {key: self._kept[key] for key in keys if key in self._kept}
        new = {key: images for key, images in zip(keys, samples, strict=True) if key not in self._kept}
        if new:
            rows = {image: row for row, image in enumerate({image: None for own in new.values() for image in own})}
            ((even,),) = pooled_vectors([Queries.of(list(rows), None, pool)], pool, passes)

            def matrix(images: list[str]) -> Tensor:
                own = even[upload(np.array([rows[image] for image in images]), pool.device)]
                return whitening_matrix(own.float(), _SHRINKAGE).to(pool.dtype).contiguous()

            sizes = [pool.base.sizes.pooled] * len(new)
            matrices = batches.map(lambda some: list(map(matrix, some)), list(new.values()), sizes, sizes[0])
            self._kept.update(zip(new, matrices, strict=True))
        return [self._kept[key] for key in keys]


def _sample(task: TagTask) -> list[str]:
    """The tag's first fair images in the order of the library sample, whatever their labels."""
    images = task.train_and_validation.where(task.fair).images
    return [images[number] for number in draw_order(raw_hashes(images), task.tag.seed).images[:_IMAGES]]
