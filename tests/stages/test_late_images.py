"""An image that did not fit in memory on one night, and does on a later one."""

from jtp_dist.images import decoder
from jtp_dist.library.hashes import hash_file
from jtp_dist.workspace.checkpoints import Checkpoint
from tests.support import statuses


def test_it_counts_as_a_new_image_once_it_is_cached(later_night, monkeypatch):
    job = later_night
    job.grow([1000], ["stripes"])
    large = job.pictures / "1000.png"

    def does_not_fit(*_):
        raise decoder.DoesNotFit("needs more memory than there is")

    with monkeypatch.context() as small_machine:
        small_machine.setattr(decoder, "decode", does_not_fit)
        job.run("--retrain", "--tags", "stripes")
        assert "stripes" not in job.why("--retrain")
    assert job.run("--tags", "stripes")["images"]["extracted"] == 1
    assert job.plan("--set", "defaults.retrain_after=0.5")["tags"]["stripes"]["waiting"] == 1
    job.change(defaults=job.settings["defaults"] | {"retrain_after": 0.01})
    assert job.run("--tags", "stripes")["tags"]["stripes"]["why"] == "+1 positive"
    head = Checkpoint.read(job.current / "checkpoints" / "stripes.safetensors")
    assert hash_file(large) in (head.split("train") + head.split("validation")).images
    assert statuses(job.run("--retrain", "--tags", "stripes"))["stripes"] == "unchanged"
