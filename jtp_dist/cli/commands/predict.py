import argparse
import itertools
import sys
from dataclasses import asdict

from jtp_dist.cli import flags, output
from jtp_dist.inference.predict import find_images, predictions
from jtp_dist.inference.published import ServedHeads
from jtp_dist.runtime import logs, terminal
from jtp_dist.runtime.world import World
from jtp_dist.storage import spreadsheet
from jtp_dist.workspace.report import BadImage


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "tags", "device")
    parser.add_argument("paths", nargs="+", metavar="IMAGE_OR_DIR", help="a folder stands for all images under it")
    parser.add_argument("--positive", action="store_true", help="print only the tags that reach their threshold")


def main(args: argparse.Namespace, world: World) -> int:
    published = ServedHeads.open(flags.manifest(args), args.tags)
    unreadable = list[BadImage]()

    def report_unreadable(image: BadImage) -> None:
        unreadable.append(image)
        logs.say(terminal.printable(f"unreadable: {image.path}: {image.reason}"))

    found = predictions(published, find_images(args.paths, published.tags), args.device, report_unreadable)
    shown = (prediction for prediction in found if prediction.positive or not args.positive)
    if args.json:
        document = {"release": published.release.number, "predictions": [asdict(prediction) for prediction in shown]}
        output.document(document | {"unreadable": [image.model_dump() for image in unreadable]})
    else:
        rows = ((str(p.path), p.tag, f"{p.probability:.6f}", int(p.positive)) for p in shown)
        for row in itertools.chain([("path", "tag", "probability", "positive")], rows):
            sys.stdout.write(spreadsheet.lines([row], for_people=True))
    return int(bool(unreadable))
