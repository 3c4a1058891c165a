"""The benchmarks run and check their answers. No timing is asserted."""

import json
import random
import subprocess
import sys

import pytest

from jtp_dist.bench import clipart, suite
from jtp_dist.errors import InputError, JtpDistError
from jtp_dist.model.pool import Pool
from jtp_dist.model.trunk import Trunk
from jtp_dist.sources.demo import draw
from tests.support import Job


def test_each_benchmark_reports_beside_its_baseline():
    names = ["job", "score", "step", "pack", "candidates", "extract", "decode"]
    results = suite.run(names, "auto", suite.BASES, quick=True)
    assert {(r.name.partition("-")[0], r.base) for r in results} == {(n, base) for n in names for base in suite.BASES}
    for result, line in zip(results, suite.table(results).splitlines()[1:], strict=False):
        document = json.loads(json.dumps(result.model_dump(), allow_nan=False))
        for key in ("ratio", "sizes", "device", "type", "threads", "peak_memory", "versions"):
            assert document[key]
        assert set(document["rate"]) == set(document["baseline_rate"]) == {"median", "low", "high"}
        assert line.split()[:3] == [result.name, result.base, f"{result.ratio:.2f}x"]


def test_memory_is_measured_in_a_process_of_its_own():
    (result,) = suite.run(["memory"], "auto", ["jtp3"], quick=True)
    assert result.extra["peak_MiB"] == [result.peak_memory >> 20] and result.peak_memory > result.sizes["budget"]


@pytest.mark.parametrize(
    ("name", "owner", "method"), [("step", Pool, "logits"), ("score", Pool, "read_out"), ("extract", Trunk, "__call__")]
)
def test_a_wrong_answer_gets_no_figure(name, owner, method, monkeypatch):
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: right(*arguments) * 1.2)
    with pytest.raises(JtpDistError, match="differs from the baseline"):
        suite.run([name], "auto", ["jtp3"], quick=True)


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r'unknown benchmark "steps".*step, pack'):
        suite.run(["steps"])


def test_the_names_are_known_without_torch():
    code = "import sys; from jtp_dist.bench.suite import NAMES; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_quality_compares_the_three_methods_on_a_job_of_ones_own(tmp_path):
    job = Job(tmp_path, 200, tags=["stripes"], defaults={"max_epochs": 3, "validation_samples": 10})
    (result,) = suite.run(["quality"], quick=True, manifest=job.manifest)
    assert min(result.extra["default_F1"], result.extra["regression_F1"]) > 0.9
    assert result.ratio == result.extra["default_mAP"] / result.extra["recipe_mAP"] > 1


def test_the_clipart_libraries_keep_their_unseen_pictures_apart(tmp_path, monkeypatch):
    for number in range(24):
        (folder := tmp_path / "png" / f"kind{number % 2}" / f"own{number}").mkdir(parents=True)
        (folder / "picture.png").write_bytes(draw(("stripes",), random.Random(number)))
    monkeypatch.setattr(clipart, "_SCENES", {"seen": 6, "unseen": 4})
    clipart.build(tmp_path / "out", tmp_path / "png")

    def pictures(library, third):
        captions = [path.read_text().split(", ") for path in (tmp_path / "out" / library / third).glob("*.txt")]
        return {label for caption in captions for label in caption if label.startswith("own")}

    assert (len(pictures("whole", "seen")), len(pictures("whole", "unseen"))) == (16, 8)
    for third in ("seen", "unseen"):
        assert set() < pictures("scenes", third) <= pictures("whole", third)
