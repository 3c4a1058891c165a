import argparse
from importlib import resources
from pathlib import Path

from jtp_dist.cli import flags, output
from jtp_dist.data.detect import manifest_for
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="a folder of labelled images")
    flags.add_json(parser)


def main(args: argparse.Namespace, world: World) -> int:
    demo = resources.files("jtp_dist.cli") / "templates" / "demo.yaml"
    text = manifest_for(args.folder) if args.folder else demo.read_text(encoding="utf-8")
    if args.json:
        output.document({"manifest": text})
    else:
        print(text, end="")
    return 0
