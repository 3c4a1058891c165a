import argparse
import logging
from importlib import resources
from pathlib import Path

from jtp_dist.cli import flags, output
from jtp_dist.errors import InputError
from jtp_dist.inference.export.apps import advice_on_bases
from jtp_dist.library.draft_manifest import MIN_IMAGES, MODEL, manifest_for
from jtp_dist.manifest.values import absolute
from jtp_dist.model.locate import inspect_base
from jtp_dist.runtime.world import World
from jtp_dist.sources import KINDS

log = logging.getLogger(__name__)


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="a folder of labelled images")
    parser.add_argument(
        "--model",
        help="the base for DIR: a file, or hf://OWNER/REPOSITORY/FILE (default: Hydra 3.5, at a fixed commit)",
    )
    parser.add_argument(
        "--min-images",
        type=flags.at_least(1),
        metavar="N",
        help=f"offer the labels that at least N images have (default: {MIN_IMAGES})",
    )
    parser.add_argument(
        "--kind",
        choices=[name for kind in KINDS if (name := kind.model_fields["kind"].default) != "demo"],
        help="read DIR as this kind of source (default: recognise it)",
    )
    flags.add_json(parser)


def main(args: argparse.Namespace, world: World) -> int:
    if args.model and not args.folder:
        raise InputError("--model needs DIR, since the demo has its own base. Give a folder of labelled images.")
    if (args.min_images or args.kind) and not args.folder:
        raise InputError("--min-images and --kind need DIR. Give a folder of labelled images.")
    demo = resources.files("jtp_dist.cli") / "templates" / "demo.yaml"
    text = _manifest(args) if args.folder else demo.read_text(encoding="utf-8")
    if args.json:
        output.document({"manifest": text})
    else:
        print(text, end="")
    return 0


def _manifest(args: argparse.Namespace) -> str:
    model = args.model or MODEL
    if not model.startswith(("hf://", "builtin:")):
        if "://" in model:
            raise InputError("--model must be a file, hf://OWNER/REPOSITORY/FILE or builtin:demo.")
        model = str(absolute(model, Path.cwd()))
    model, built_in, notes = inspect_base(model)
    text = manifest_for(args.folder, model, built_in, [*notes, *advice_on_bases()], args.min_images, args.kind)
    for note in notes:
        log.warning("%s", note)
    if not args.model:
        log.info("the base is Hydra 3.5. %s", " ".join(advice_on_bases()))
    return text
