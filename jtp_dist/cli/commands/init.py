import argparse
import logging
from importlib import resources
from pathlib import Path

from jtp_dist.cli import flags, output
from jtp_dist.data.detect import MODEL, manifest_for
from jtp_dist.errors import InputError
from jtp_dist.manifest.values import absolute
from jtp_dist.model.locate import inspect_base
from jtp_dist.runtime.world import World

log = logging.getLogger(__name__)


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="a folder of labelled images")
    parser.add_argument(
        "--model",
        help="the base for DIR: a file, or hf://OWNER/REPOSITORY/FILE (default: Hydra 3.5, at a fixed commit)",
    )
    flags.add_json(parser)


def main(args: argparse.Namespace, world: World) -> int:
    if args.model and not args.folder:
        raise InputError("--model needs DIR, since the demo has its own base. Give a folder of labelled images.")
    demo = resources.files("jtp_dist.cli") / "templates" / "demo.yaml"
    text = _manifest(args.folder, args.model or MODEL) if args.folder else demo.read_text(encoding="utf-8")
    if args.json:
        output.document({"manifest": text})
    else:
        print(text, end="")
    return 0


def _manifest(folder: Path, model: str) -> str:
    if not model.startswith(("hf://", "builtin:")):
        if "://" in model:
            raise InputError("--model must be a file, hf://OWNER/REPOSITORY/FILE or builtin:demo.")
        model = str(absolute(model, Path.cwd()))
    model, built_in, notes = inspect_base(model)
    text = manifest_for(folder, model, built_in, notes)
    for note in notes:
        log.warning("%s", note)
    return text
