import numpy as np
import pytest
import torch

from jtp_dist.errors import Damaged
from jtp_dist.features.loader import FeatureLoader
from jtp_dist.workspace.checkpoints import RESULT


def features(library, budget, read=None):
    patches = dict(zip(library.images, library.store.patches(library.images).tolist(), strict=True))
    return FeatureLoader(read or library.store.read, patches, library.scorer().layout("fp32"), budget, at_once=4)


@pytest.mark.parametrize(("budget", "resident"), [(2**30, True), (2**19, False), (1, False)])
def test_a_batch_holds_its_images_as_they_are_stored(library, budget, resident):
    held, order = features(library, budget), np.random.default_rng(0).integers(200, size=150)
    assert held.resident == resident
    found = [image.clone() for batch in held.batches(order) for image in batch.images()]
    for number, image in zip(order, found, strict=True):
        stored = library.store.read(library.images[number]).features
        assert torch.equal(image, torch.from_numpy(stored).view(torch.bfloat16).float())


def test_streamed_features_stay_within_the_budget(library):
    held, layout = features(library, 2**19), library.scorer().layout("fp32")
    buffers = {(len(b.ragged.x), b.ragged.x.data_ptr()) for b in held.batches(np.arange(200))}
    ((rows, _),) = buffers
    assert (rows - layout.longest) * layout.patch_bytes <= 2**19


def test_resident_features_are_read_once(library):
    reads = []
    held = features(library, 2**30, lambda image: reads.append(image) or library.store.read(image))
    assert len(list(held.batches(np.arange(400) % 200))) == 100
    assert reads == library.images


def test_an_error_in_the_streaming_thread_reaches_the_trainer(library):
    def read(image):
        if image == library.images[150]:
            raise Damaged("a shard is damaged")
        return library.store.read(image)

    with pytest.raises(Damaged):
        list(features(library, 1, read).batches(np.arange(200)))


def test_streamed_features_give_the_same_head_as_resident_ones(each_library, each_attention, tmp_path):
    states = []
    for budget, resident in ((2**30, True), (1, False)):
        trainer = each_library.trainer(budget)
        task = each_library.task(tmp_path / str(budget), count=192, batch=16, max_epochs=2)
        assert each_library.features(budget=budget).resident == resident
        assert trainer.train([task], lambda _: True) == {}
        states.append(task.saved(RESULT).arrays)
    np.testing.assert_equal(*states)
