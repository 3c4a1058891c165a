import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jtp_dist.errors import Damaged
from jtp_dist.features.shards import Sample, ShardWriter
from jtp_dist.features.store import FeatureStore


def write(folder, lengths):
    generator = np.random.default_rng(0)
    samples = {
        f"{number:032x}": Sample(generator.integers(0, 2**16, (n, 8), np.uint16), generator.random((n, 2), np.float32))
        for number, n in enumerate(lengths)
    }
    with ShardWriter(folder) as writer:
        for image, sample in samples.items():
            writer.add(image, sample, blank=False)
    return samples


def same(found, wanted):
    return np.array_equal(found.features, wanted.features) and np.array_equal(found.key_scale, wanted.key_scale)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=8), st.booleans())
def test_samples_come_back_as_written_with_or_without_the_index(lengths, lose_index):
    with tempfile.TemporaryDirectory() as name:
        samples = write(Path(name), lengths)
        if lose_index:
            next(Path(name).glob("*/index.json")).unlink()
        store = FeatureStore(Path(name))
        assert all(same(store.read(image), sample) for image, sample in samples.items())


@given(st.floats(0, 1, exclude_max=True), st.booleans(), st.booleans())
def test_damage_never_gives_a_wrong_sample(place, cut, lose_index):
    with tempfile.TemporaryDirectory() as name:
        samples = write(Path(name), [60, 3, 41, 70])
        tar = next(Path(name).glob("*/shard.tar"))
        content = bytearray(tar.read_bytes())
        content[at := int(place * len(content))] ^= 4
        tar.write_bytes(content[:at] if cut else content)
        if lose_index:
            tar.with_name("index.json").unlink()
        store = FeatureStore(Path(name))
        for image in (image for image in samples if image in store):
            try:
                assert same(store.read(image), samples[image])
            except Damaged:
                store.drop_damaged([image])
                assert image not in FeatureStore(Path(name))
