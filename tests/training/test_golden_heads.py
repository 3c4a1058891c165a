"""The default training gives the recorded heads, so that no change to it goes out under an old TRAINER_VERSION.

After a deliberate change, raise TRAINER_VERSION and record the new heads: JTP_DIST_RECORD=1 pytest <this file>.
A recording is never overwritten.
"""

import json
import os

import pytest
import torch

from jtp_dist.workspace.checkpoints import Checkpoint
from jtp_dist.workspace.keys import TRAINER_VERSION
from tests.support import FIXTURES, Job


def summary(path):
    """What a checkpoint shows of every candidate's training, and of the head that was chosen."""
    checkpoint = Checkpoint.read(path)
    candidates = checkpoint.record.candidates
    return {
        "starts": [candidate.start for candidate in candidates],
        "chosen": checkpoint.record.chosen,
        "losses": [round(epoch.loss, 5) for candidate in candidates for epoch in candidate.history],
        "logits": [round(logit, 4) for logit in checkpoint.split("validation").drawn.logits.tolist()],
    }


@pytest.mark.parametrize("defaults", [{}, {"candidates": [], "library_negatives": 0}], ids=["default", "plain"])
@pytest.mark.parametrize("base", ["jtp3", "hydra35"])
def test_the_default_training_changes_only_with_the_trainer_version(tmp_path, monkeypatch, base, defaults):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # Every CPU then computes in float32.
    model = str(FIXTURES / "reference" / base / "base.safetensors")
    job = Job(tmp_path, 0, model=model, tags=["stripes"], defaults=defaults)
    if defaults:  # The single-tag recipe is recorded once, on features as that trainer has them.
        job.change(cache={"max_seqlen": 64, "bits": 16})
    monkeypatch.setattr("jtp_dist.training.task._DRAWN", 150)  # So that so small a library is screened.
    for number in range(280):
        job.add(number, ["blue_square"] * (number % 3 == 0) + ["stripes"] * (number % 5 == 0))
    job.run("--device", "cpu")
    found = summary(job.current / "checkpoints" / "stripes.safetensors")
    version = "plain" if defaults else f"trainer-{TRAINER_VERSION}"
    recording = FIXTURES / "golden" / f"{version}-{base}.json"
    if os.environ.get("JTP_DIST_RECORD") and not recording.exists():
        recording.write_text(json.dumps(found) + "\n")
    wanted = json.loads(recording.read_text())
    assert (found["starts"], found["chosen"]) == (wanted["starts"], wanted["chosen"])
    # Another CPU sums in another order, which can move a cached feature or an exported weight by one step of bf16.
    assert found["losses"] == pytest.approx(wanted["losses"], rel=0.02, abs=0.002)
    assert found["logits"] == pytest.approx(wanted["logits"], rel=0.03, abs=0.03)
