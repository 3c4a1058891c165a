"""What the webdataset package would cost: its import, and its TarWriter against our shards' writer, in CPU time."""

import importlib
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import xxhash

from jtp_dist.features.samples import Sample, narrow
from jtp_dist.features.shards import ShardWriter
from jtp_dist.storage import tensorfile

SAMPLES = 100
ROUNDS = 5


def ours(folder: Path, sample: Sample) -> None:
    with ShardWriter(folder, sample.stored_bits) as writer:
        for number in range(SAMPLES):
            writer.add(f"{number:032x}", sample, blank=False)


def theirs(folder: Path, sample: Sample) -> None:
    """The same members, but no index and no fsync."""
    import webdataset

    with (folder / "shard.tar").open("wb") as file, webdataset.TarWriter(file, encoder=False) as writer:
        for number in range(SAMPLES):
            content = tensorfile.dumps(sample.arrays, {})
            note = xxhash.xxh3_64_hexdigest(content).encode()
            writer.write({"__key__": f"{number:032x}", "json": note, "safetensors": content})


def main() -> None:
    memory = psutil.Process().memory_info().rss
    began = time.process_time()
    importlib.import_module("webdataset")
    print(f"import: {time.process_time() - began:.1f} s, {(psutil.Process().memory_info().rss - memory) >> 20} MiB")
    generator = np.random.default_rng(0)
    full = Sample(tensorfile.to_bf16(generator.normal(size=(1024, 1152))), generator.random((1024, 32), np.float32))
    for bits in (16, 8):
        sample = narrow(full, bits)
        for write in (ours, theirs):
            seconds = []
            for _ in range(ROUNDS):
                with tempfile.TemporaryDirectory() as folder:
                    began = time.process_time()
                    write(Path(folder), sample)
                    seconds.append(time.process_time() - began)
            print(f"{bits} bits, {write.__name__}: {1000 * min(seconds) / SAMPLES:.1f} ms a sample")


if __name__ == "__main__":
    main()
