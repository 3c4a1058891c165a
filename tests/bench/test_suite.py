"""The benchmarks run and check their answers. No timing is asserted."""

import json
import subprocess
import sys

import pytest

from jtp_dist.bench import suite
from jtp_dist.errors import InputError, JtpDistError
from jtp_dist.model.pool import Pool
from jtp_dist.model.trunk import Trunk


def test_each_benchmark_reports_beside_its_baseline():
    names = ["job", "job-scale", "score", "step", "pack", "candidates", "extract", "decode"]
    results = suite.run(names, "auto", suite.BASES, quick=True)
    assert {(r.name.partition("-")[0], r.base) for r in results} == {
        (n.partition("-")[0], base) for n in names for base in suite.BASES
    }
    for result, line in zip(results, suite.table(results).splitlines()[1:], strict=False):
        document = json.loads(json.dumps(result.model_dump(), allow_nan=False))
        for key in ("ratio", "sizes", "device", "type", "threads", "peak_memory", "versions"):
            assert document[key]
        assert set(document["rate"]) == set(document["baseline_rate"]) == {"median", "low", "high"}
        assert line.split()[:3] == [result.name, result.base, f"{result.ratio:.2f}x"]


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
