import argparse
import logging
import socket
from pathlib import Path

from jtp_dist.cli import flags, output
from jtp_dist.errors import InputError
from jtp_dist.runtime.world import World

log = logging.getLogger(__name__)

_LAST_PORT = 65535


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "device")
    text = "the port on 127.0.0.1 (default: the same one each time for a workspace, or else a free one)"
    parser.add_argument("--port", type=flags.at_least(0), metavar="N", help=text)
    parser.add_argument(
        "--extract",
        action="store_true",
        help="meanwhile extract the images that the cache lacks, so that they are ranked too",
    )


def main(args: argparse.Namespace, world: World) -> int:
    if args.port and args.port > _LAST_PORT:
        raise InputError(f"--port: {args.port} is above the last port, {_LAST_PORT}.")
    from jtp_dist.review.live import LiveReview
    from jtp_dist.review.server import serve

    live = LiveReview(Path(args.manifest), lambda: flags.manifest(args), world.local(args.device), args.extract)
    review = live.current()
    for warning in review.reviewed.library.warnings:
        log.warning("%s", warning)

    def announce(address: str) -> None:
        coverage = review.coverage()
        if args.json:
            output.document({"address": address, "corrections": review.reviewed.table} | coverage.model_dump())
            return
        print(f"{coverage.total - coverage.uncached:,} of {coverage.total:,} images can be ranked.")
        if coverage.uncached:
            print("To cache the rest, start again with --extract, or run `jtp-dist scan` where there is a GPU.")
        print(f"Answers are saved in {review.reviewed.table}.")
        port = address.split(":")[2].partition("/")[0]
        print(f"From another machine, first run: ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}")
        print(
            f"\nOpen {address}\n\nThe address is the key to your library, so keep it private. Ctrl-C stops.", flush=True
        )

    serve(live, args.port, announce)
    return 0
