import csv
import json
import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.export import as_square
from jtp_dist.images.decoder import Preprocessing, decode
from jtp_dist.images.grid import grid
from jtp_dist.inference.export import check, merged
from jtp_dist.inference.export.onnx import network
from jtp_dist.inference.export.onnx.graph import Graph, Value
from jtp_dist.inference.export.onnx.pixels import from_square
from jtp_dist.model.base import Base
from jtp_dist.runtime import compute
from jtp_dist.sources.demo import draw
from jtp_dist.storage import spreadsheet
from tests.inference.bases import BUILT_IN, ODD_TAG, OURS, trained_job
from tests.support import TAGS

LABELS = [*BUILT_IN, "stripes", ODD_TAG]
SIZES = {"wide": (900, 120), "tall": (100, 700), "small": (40, 36), "tiny": (9, 9), "one_column": (16, 200)}


@pytest.fixture(scope="module", params=["jtp3", "hydra35"])
def trained(request, tmp_path_factory):
    return trained_job(request.param, tmp_path_factory.getbasetemp(), True)


def session_of(job, out, *words):
    result = job.cli("export", out, *words, "--json")
    assert result.status == 0, result.stderr
    onnx.checker.check_model(result.json["onnx"])
    (scan,) = onnx.load(result.json["onnx"]).graph.node
    nodes = onnx.helper.get_node_attr_value(scan, "body").node
    assert len({node.name for node in nodes}) == len(nodes)  # Older runtimes need that.
    return onnxruntime.InferenceSession(result.json["onnx"], providers=["CPUExecutionProvider"])


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def image(path, size):
    path.write_bytes(draw(TAGS, random.Random(path.name)))
    with Image.open(path) as drawn:
        drawn.convert("RGB").resize(size).save(path)
    return path


def test_the_graph_agrees_with_predict_on_wide_tall_and_small_images(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_TAGS_AT_ONCE", 3)
    monkeypatch.setattr(compute, "choose_dtype", lambda *_: torch.float32)
    session = session_of(trained, tmp_path / "out", "--onnx")
    rows = table(tmp_path / "out/model-labels.csv")
    assert [row["name"] for row in rows] == LABELS
    base = Base.open(trained.root / "client/models/base.safetensors")
    paths = [image(tmp_path / f"{name}.png", size) for name, size in SIZES.items()]
    printed = trained.cli("predict", *paths, "--built-in", "--format", "rows")
    assert printed.status == 0, printed.stderr
    cells = spreadsheet.loads(printed.stdout.encode(), for_people=True)[1:]
    predicted = {(Path(path).name, tag): float(probability) for path, tag, probability, *_ in cells}
    ours = [LABELS.index(tag) for tag in OURS]
    thresholds = np.array([float(row["threshold"]) for row in rows])
    for path in paths:
        pixels = decode(path.read_bytes(), Preprocessing(128, base.background, base.resize))
        own, moved = (found[0] for found in session.run(["probabilities", "moved_probabilities"], {"pixels": [pixels]}))
        assert own == pytest.approx([predicted[path.name, tag] for tag in LABELS], abs=0.005)
        assert ((moved >= 0.7) == (own >= thresholds))[ours].all()
        assert (np.delete(moved, ours) == np.delete(own, ours)).all()


def test_taggui_gets_a_graph_for_its_squares_which_takes_a_batch(trained, tmp_path):
    session = session_of(trained, tmp_path, "--for", "taggui")
    rows = table(tmp_path / "wd-tagger-tags/selected_tags.csv")
    assert [(row["name"], row["category"]) for row in rows][3:6] == [("fox", "5"), ("canid", "5"), ("stripes", "7")]
    assert [own.shape for own in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", 384, 384, 3],
        ["batch", len(LABELS)],
    ]
    squares = [as_square(image(tmp_path / f"{size[0]}.png", size), 384) for size in ((768, 384), (256, 768))]
    (together,) = session.run(None, {"pixels": np.concatenate(squares)})
    assert (together == [session.run(None, {"pixels": square})[0][0] for square in squares]).all()
    assert (together[0] != together[1]).any()


def test_a_hydrus_tagger_gets_the_keys_that_it_reads(trained, tmp_path):
    session_of(trained, tmp_path, "--for", "hydrus", "--name", "mine")
    info = json.loads((tmp_path / "model/mine/info.json").read_text())
    assert info.keys() >= {"modelname", "source", "ratingsflag", "numberofratings"}
    assert (info["score_activation"], info["default_threshold"]) == ("none", 0.7)
    assert (tmp_path / "model/mine" / info["modelfile"]).is_file()
    assert table(tmp_path / "model/mine" / info["tagsfile"])[3] == {
        "name": "fox",
        "category": "species",
        "threshold": "0.0100",
    }


@pytest.fixture(scope="module")
def unpadding():
    proto = onnx.GraphProto(name="unpadding")
    pixels = from_square(Value(Graph(proto), "square"), Preprocessing(64, "white", "mks2013-linear"))
    proto.input.append(onnx.helper.make_tensor_value_info("square", onnx.TensorProto.FLOAT, [256, 256, 3]))
    proto.output.append(onnx.helper.make_tensor_value_info(pixels.name, onnx.TensorProto.FLOAT, None))
    model = onnx.helper.make_model(proto, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda square: session.run(None, {"square": square.astype(np.float32)})[0]


@given(st.integers(8, 128), st.integers(8, 128))
def test_the_graph_cuts_the_padding_off_and_finds_the_clients_grid(unpadding, half_height, half_width):
    margins = [(128 - half_height,) * 2, (128 - half_width,) * 2, (0, 0)]
    bgr = np.tile([10, 20, 30], (2 * half_height, 2 * half_width, 1))
    pixels = unpadding(np.pad(bgr, margins, constant_values=255))
    assert pixels.shape == (*(16 * side for side in grid(*bgr.shape[:2], 64)), 3)
    assert (pixels == [30, 20, 10]).all()


@pytest.mark.parametrize("size", [(600, 230), (230, 600)])
def test_a_square_comes_out_near_the_clients_pixels(unpadding, tmp_path, size):
    path = image(tmp_path / "image.png", size)
    wanted = decode(path.read_bytes(), Preprocessing(64, "white", "mks2013-linear"))
    assert abs(unpadding(as_square(path, 256)[0]) - wanted).mean() < 6


def test_a_white_square_stays_whole(unpadding):
    assert (unpadding(np.full((256, 256, 3), 255)) == np.full((128, 128, 3), 255)).all()


@pytest.mark.parametrize(("words", "folder"), [(["--onnx"], ""), (["--for", "taggui"], "wd-tagger-tags")])
def test_verify_runs_the_graph(trained, tmp_path, monkeypatch, words, folder):
    session_of(trained, tmp_path, *words)
    result = trained.cli("verify", "--export", tmp_path / folder, "--json")
    assert result.status == 0, result.stdout
    assert result.json["files"]["model.onnx"]["largest_difference"] < check.ONNX_TOLERANCE / 10
    monkeypatch.setattr(network, "EPS", 1e-2)
    session_of(trained, tmp_path, *words)
    assert "a probability is off" in trained.cli("verify", "--export", tmp_path / folder).stdout


def test_without_the_extra_the_error_names_it(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(merged, "find_spec", lambda _: None)
    result = trained.cli("export", tmp_path / "out", "--onnx")
    assert (result.status, "jtp-dist[onnx]" in result.stderr, (tmp_path / "out").exists()) == (2, True, False)
