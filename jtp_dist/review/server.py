"""Serve the review page on loopback, to whoever has the token in its address."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import flask
from pydantic import ValidationError
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from jtp_dist.errors import InputError, explained
from jtp_dist.review.library import AnswerChange, Hash
from jtp_dist.review.live import LiveReview
from jtp_dist.review.session import View
from jtp_dist.runtime import stop
from jtp_dist.storage.decoding import name_as_text
from jtp_dist.storage.documents import FrozenModel, digest

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
_SIDES = {"small": 400, "large": 1800}  # Pixels.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_OWN_PORTS = range(20_000, 32_768)  # The system hands out higher ones.
_THREADS = 8
_MOST_BYTES = 8 * 2**20
_IDLE_SECONDS = 0.2
_RETRY_SECONDS = 60


class _TagRequest(FrozenModel):
    tag: str


class _PageRequest(_TagRequest):
    view: View | None = None
    without: list[Hash] = []
    search: str = ""
    only: list[Hash] = []


class _AnswersRequest(_TagRequest):
    view: View | None = None
    changes: list[AnswerChange]


class _StartRequest(_TagRequest):
    folder: str = ""


def create_app(live: LiveReview, token: str) -> flask.Flask:
    """The token is the first part of every path. A cookie would also go to other users' ports on this host."""
    app = flask.Flask(__name__, static_folder="templates", static_url_path=f"/{token}/static")
    # The port is not checked, since a tunnel may give the page another.
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=_MOST_BYTES)
    routes = flask.Blueprint("review", __name__, url_prefix=f"/{token}")
    request = flask.request

    @app.before_request
    def admit() -> None:
        own_origin = f"http://{request.host}"  # This raises for a host that is not trusted.
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            flask.abort(403, "This address is not the one that review printed at its last start. Open that one.")
        if request.headers.get("Origin", own_origin) != own_origin:
            flask.abort(403, "Only the review page itself may ask.")

    @app.after_request
    def protect(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(Exception)
    def explain(error: Exception) -> tuple[dict[str, str | None], int]:
        if isinstance(error, HTTPException):
            return {"error": error.description}, error.code or 500
        if isinstance(error, ValidationError):
            return {"error": f"the request is malformed: {error.errors()[0]['msg']}"}, 400
        failure = explained(error)
        if not isinstance(error, InputError):
            log.warning("%s", failure)
        return {"error": str(failure)}, 400 if isinstance(error, InputError) else 500

    @routes.get("/")
    def index() -> flask.Response:
        return app.send_static_file("review.html")

    @routes.get("/report.css")
    def style() -> flask.Response:
        return flask.Response(
            (files("jtp_dist.release.html") / "templates/report.css").read_bytes(), mimetype="text/css"
        )

    @routes.get("/images/<any(small, large):size>/<image>")
    def thumbnail(size: Literal["small", "large"], image: str) -> flask.Response:
        review = live.latest
        tag = request.args.get("tag")
        side = _SIDES[size]
        content = review.where_it_looks(tag, image, side) if tag else review.reviewed.thumbnail(image, side)
        if content is None:
            flask.abort(404, "There is no such image.")
        return flask.Response(content, mimetype="image/webp", headers={"Cache-Control": "private, max-age=3600"})

    @routes.get("/api/status")
    def status() -> dict[str, Any]:
        review = live.current()
        return {
            "version": live.version(),
            "problem": live.problem,
            "table": name_as_text(str(review.reviewed.table)),
            "coverage": review.coverage(request.args.get("tag")).model_dump(),
            "warnings": review.reviewed.answers().warnings,
        }

    @routes.get("/api/tags")
    def tags() -> list[dict[str, Any]]:
        return [tag.model_dump() for tag in live.current().tags()]

    @routes.post("/api/start")
    def start() -> dict[str, Any]:
        asked = _StartRequest.model_validate(request.get_json())
        folder = live.path.absolute().parent / Path(asked.folder).expanduser() if asked.folder else None
        tag, broken = live.start(asked.tag, folder and folder.resolve())
        return {"tag": tag.name, "broken": broken}

    @routes.post("/api/page")
    def page() -> dict[str, Any]:
        asked = _PageRequest.model_validate(request.get_json())
        return live.current().page(asked.tag, asked.view, asked.without, asked.search, asked.only).model_dump()

    @routes.post("/api/draw")
    def draw() -> dict[str, Any]:
        live.current().draw(_TagRequest.model_validate(request.get_json()).tag)
        return {}

    @routes.post("/api/answers")
    def answers() -> dict[str, Any]:
        asked = _AnswersRequest.model_validate(request.get_json())
        return live.latest.save(asked.tag, asked.view, asked.changes)

    app.register_blueprint(routes)
    return app


def _listen(app: flask.Flask, port: int | None, workspace: Path) -> Any:
    """A workspace has its own port, because a browser lets only pages of one port hand over unsaved answers."""
    if port is None:
        with suppress(OSError):  # It is taken, as by a second review.
            own = _OWN_PORTS[int(digest(workspace), 16) % len(_OWN_PORTS)]
            return create_server(app, host=HOST, port=own, threads=_THREADS)
    try:
        return create_server(app, host=HOST, port=port or 0, threads=_THREADS)
    except OSError as error:
        raise InputError(f"--port: cannot listen on {port}: {error.strerror}. Give another, or leave it out.") from None


def serve(live: LiveReview, port: int | None, announce: Callable[[str], None]) -> None:
    """Serve until a stop is requested. `announce` gets the address, and this thread then does the review's work."""
    token = secrets.token_urlsafe(24)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A page of images always fills the queue.
    server = _listen(create_app(live, token), port, live.latest.workspace.root)
    threading.Thread(target=server.run, daemon=True).start()
    announce(f"http://{HOST}:{server.effective_port}/{token}/")
    resume = 0.0
    while not stop.requested():
        review = live.latest
        try:
            if time.monotonic() >= resume:
                busy = review.work()
                review.problem = None
                if busy:
                    continue
        except Exception as error:  # Answers can still be saved, so the page stays up.
            if not stop.requested():
                review.problem = str(explained(error))
                log.warning("no more images can be ranked for now: %s", review.problem)
                resume = time.monotonic() + _RETRY_SECONDS
        time.sleep(_IDLE_SECONDS)
    server.task_dispatcher.shutdown()  # This lets a save finish.
