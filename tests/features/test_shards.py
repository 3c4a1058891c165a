import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jtp_dist.errors import Damaged
from jtp_dist.features import shards
from jtp_dist.features.samples import Sample, narrow
from jtp_dist.features.shards import ShardWriter
from jtp_dist.features.store import FeatureStore
from jtp_dist.storage import files, tensorfile

WIDTHS = st.sampled_from([16, 8, 4])


def name_of(number):
    return f"{number << 120:032x}"  # NumPy's strings drop the zero bytes at their end.


def random_sample(patches):
    generator = np.random.default_rng(patches)
    return Sample(tensorfile.to_bf16(generator.normal(size=(patches, 8))), generator.random((patches, 2), np.float32))


def write(folder, lengths, bits=16):
    samples = {name_of(number): random_sample(patches) for number, patches in enumerate(lengths)}
    with ShardWriter(folder, bits) as writer:
        for image, sample in samples.items():
            writer.add(image, sample, blank=len(sample.features) == 1)
    return {image: narrow(sample, bits) for image, sample in samples.items()}


def same(found, wanted):
    return all(np.array_equal(found.arrays[name], array) for name, array in wanted.arrays.items())


@settings(max_examples=20)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=8), st.booleans(), WIDTHS)
def test_samples_come_back_as_written_with_or_without_the_index(lengths, lose_index, bits):
    with tempfile.TemporaryDirectory() as name:
        samples = write(Path(name), lengths, bits)
        if lose_index:
            next(Path(name).glob(f"*/{shards.INDEX}")).unlink()
        store = FeatureStore(Path(name), bits=bits)
        assert all(same(store.read(image), sample) for image, sample in samples.items())


@given(st.floats(0, 1, exclude_max=True), st.booleans(), st.booleans(), WIDTHS)
def test_damage_never_gives_a_wrong_sample(place, cut, lose_index, bits):
    with tempfile.TemporaryDirectory() as name:
        samples = write(Path(name), [60, 3, 41, 70], bits)
        tar = next(Path(name).glob("*/shard.tar"))
        content = bytearray(tar.read_bytes())
        content[at := int(place * len(content))] ^= 4
        tar.write_bytes(content[:at] if cut else content)
        if lose_index:
            tar.with_name(shards.INDEX).unlink()
        store = FeatureStore(Path(name), bits=bits)
        for image in (image for image in samples if image in store):
            try:
                assert same(store.read(image), samples[image])
            except Damaged:
                store.drop_damaged([image])
                assert image not in FeatureStore(Path(name), bits=bits)


def test_the_store_has_what_is_wide_enough_and_reads_the_newest_copy(tmp_path):
    for age, (lengths, bits) in enumerate([([5], 4), ([6, 1], 16), ([7, 7, 7], 8)]):
        before = set(tmp_path.glob("*/shard.tar"))
        write(tmp_path, lengths, bits)
        (tar,) = set(tmp_path.glob("*/shard.tar")) - before
        os.utime(tar, (100 - age, 100 - age))
    images = [name_of(number) for number in range(4)]
    for bits, patches in ((4, [5, 1, 7, 0]), (8, [6, 1, 7, 0]), (16, [6, 1, 0, 0])):
        store = FeatureStore(tmp_path, bits=bits)
        assert store.patches(images).tolist() == patches
        assert [len(store.read(image).features) if image in store else 0 for image in images] == patches
        assert store.missing(images) == images[patches.index(0) :]
        assert store.blank(images).tolist() == [False, True, False, False]
        assert store.read(images[1]).bits == bits


def test_an_index_of_format_1_is_parsed_once(tmp_path, monkeypatch, caplog):
    write(tmp_path, [3, 4])
    (shard,) = tmp_path.iterdir()
    table = shards.SlotTable.read(shard)
    shards._JsonIndex(images={name_of(1): table.slot(1)}).write(shard / "index.json")
    (shard / shards.INDEX).unlink()
    assert FeatureStore(tmp_path).missing([name_of(0), name_of(1)]) == [name_of(0)]
    monkeypatch.delattr(shards, "_JsonIndex")
    assert FeatureStore(tmp_path).patches([name_of(0), name_of(1)]).tolist() == [0, 4]
    assert not caplog.records


def test_a_read_only_store_passes_over_damage_and_changes_nothing(tmp_path, caplog):
    for _ in range(3):
        write(tmp_path, [3, 4])
    for shard, name in zip(tmp_path.iterdir(), ("shard.tar", shards.INDEX), strict=False):
        (shard / name).unlink()
    before = sorted(tmp_path.rglob("*"))
    assert len(FeatureStore(tmp_path, read_only=True).read(name_of(1)).features) == 4
    assert (sorted(tmp_path.rglob("*")), caplog.records) == (before, [])


def test_samples_are_taken_while_a_full_shard_is_flushed(tmp_path, monkeypatch):
    taken = threading.Event()
    waited = []
    monkeypatch.setattr(shards, "MAX_BYTES", 20_000)
    monkeypatch.setattr(files, "sync", lambda _: waited.append(taken.wait(30)))
    with ShardWriter(tmp_path) as writer:
        writer.add(name_of(0), random_sample(1000), blank=False)
        writer.add(name_of(1), random_sample(3), blank=False)
        assert writer.published == FeatureStore(tmp_path).shards() == []
        taken.set()
    assert all(waited) and writer.published == [name_of(0), name_of(1)]
    assert len(FeatureStore(tmp_path).shards()) == 2


def test_a_flush_that_fails_is_raised_and_leaves_no_draft(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(shards, "MAX_BYTES", 1)
    monkeypatch.setattr(files, "sync", fail)
    with pytest.raises(OSError, match="Input/output"):
        write(tmp_path, [3, 4, 5])
    assert list(tmp_path.iterdir()) == []
