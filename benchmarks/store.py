"""What the cache itself costs: opening it at a million images, and one image's bytes and CPU time at each width."""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from jtp_dist.bench.result import BenchOptions, Result
from jtp_dist.features.samples import FULL, WIDTHS, narrow
from jtp_dist.features.shards import TAR, Slot, SlotTable
from jtp_dist.features.store import FeatureStore
from jtp_dist.features.upload import download_sample, upload_sample
from jtp_dist.library.image_table import hex_hashes

_PER_SHARD = 215  # Images of the published size, in 512 MiB.
_PATCHES, _WIDTH, _HEADS = 1024, 1152, 32


def store(options: BenchOptions) -> Iterator[Result]:
    yield _opening(options, 1000 if options.quick else 1_000_000)
    cpu = torch.device("cpu")
    tensors = torch.randn(_PATCHES, _WIDTH).bfloat16(), torch.rand(_PATCHES, _HEADS)
    full = download_sample(*tensors, FULL)
    for bits in WIDTHS:
        sample = narrow(full, bits)
        extra = {
            "bytes": sum(array.nbytes for array in sample.arrays.values()),
            "narrow_ms": 1000 * min(_cpu_seconds(partial(narrow, full, bits)) for _ in range(9)),
            "decode_ms": 1000 * min(_cpu_seconds(partial(upload_sample, sample, cpu)) for _ in range(9)),
        }
        yield options.result(f"store at {bits} bits", sizes={"patches": _PATCHES, "width": _WIDTH}, extra=extra)


def _opening(options: BenchOptions, count: int) -> Result:
    """The indexes are real. The tars, which opening does not read, hold a byte for each image."""
    folder = options.folder / "store"
    images = hex_hashes(np.random.default_rng(0).integers(0, 256, (count, 16), np.uint8))
    for first in range(0, count, _PER_SHARD):
        shard = folder / images[first]
        slots = {i: Slot(at, 1, i[:16], _PATCHES, False) for at, i in enumerate(images[first : first + _PER_SHARD])}
        SlotTable.of(slots, FULL).write(shard)
        (shard / TAR).write_bytes(bytes(_PER_SHARD))
    extra = {"open_seconds": _cpu_seconds(partial(FeatureStore, folder))}
    tracemalloc.start()
    opened = FeatureStore(folder)
    extra["open_peak_MiB"] = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    extra["look_up_all_seconds"] = _cpu_seconds(partial(opened.missing, sorted(images)))
    return options.result("store", sizes={"images": count}, extra=extra)


def _cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began
