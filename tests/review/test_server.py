import io
import socket

import pytest
from PIL import Image

from jtp_dist.library.hashes import hash_file
from jtp_dist.review.server import create_app

OWN = {"Host": "127.0.0.1:8000", "Origin": "http://127.0.0.1:8000"}


@pytest.fixture(scope="module")
def job(trained, tmp_path_factory):
    return trained.copy(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(job, open_live):
    return create_app(open_live(job), "token").test_client()


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        ("token", {}, 200),
        ("token", {"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),  # Through a tunnel.
        ("toke", {}, 403),
        ("tökén", {}, 403),
        ("token", {"Host": "example.test:8000", "Origin": "http://example.test:8000"}, 400),
        ("token", {"Host": "127.0.0.1.example.test"}, 400),
        ("token", {"Origin": "http://127.0.0.1:8001"}, 403),
        ("token", {"Origin": "null"}, 403),
    ],
)
def test_every_route_wants_the_token_the_host_and_the_origin(client, job, token, headers, status):
    image = hash_file(job.pictures / "0900.png")
    for path in ("", "report.css", "static/grid.js", "api/status", "api/tags", f"images/small/{image}"):
        assert client.get(f"/{token}/{path}", headers=OWN | headers).status_code == status, path
    for path, body in (("page", {}), ("start", {}), ("draw", {}), ("answers", {"changes": []})):
        response = client.post(f"/{token}/api/{path}", headers=OWN | headers, json={"tag": "red_circle"} | body)
        assert response.status_code == status, path


def test_a_refusal_does_not_give_the_token_away(client):
    for path in ("/", "/favicon.ico", "/api/tags"):
        response = client.get(path, headers=OWN)
        assert response.status_code == 403 and "token" not in response.text + str(response.headers)


def test_an_image_is_served_by_its_hash_alone_and_only_while_the_file_has_it(client, job):
    path = job.pictures / "0901.png"
    address = f"/token/images/large/{hash_file(path)}"
    assert Image.open(io.BytesIO(client.get(address, headers=OWN).data)).size == Image.open(path).size
    for other in ("0901.png", "..%2Ftags.yaml", "0" * 32, hash_file(job.manifest)):
        assert client.get(f"/token/images/small/{other}", headers=OWN).status_code == 404
    path.write_bytes((job.pictures / "0900.png").read_bytes())
    assert client.get(address, headers=OWN).status_code == 404


def test_a_malformed_answer_saves_nothing(client, job):
    good = {"image": hash_file(job.pictures / "0900.png"), "label": "1", "was": None}
    for bad in (good | {"label": "maybe"}, good | {"image": "0900.png"}):
        response = client.post("/token/api/answers", headers=OWN, json={"tag": "x", "changes": [good, bad]})
        assert response.status_code == 400 and response.json["error"]
    assert client.post("/token/api/answers", headers=OWN, data="tag=x").status_code == 415
    assert not (job.root / "tags.corrections.csv").exists()


def test_a_port_that_is_taken_is_named(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = job.cli("review", "--port", taken.getsockname()[1])
    assert result.status == 2 and "cannot listen" in result.stderr
