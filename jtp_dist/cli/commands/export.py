import argparse
from pathlib import Path

from jtp_dist.cli import flags, output
from jtp_dist.errors import InputError
from jtp_dist.inference.export.job import export
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--merged", action="store_true", help="also write the base with the heads in it, as one file")
    parser.add_argument("--name", help="the merged file's name, without .safetensors (default: the manifest's)")
    parser.add_argument(
        "--release", type=flags.at_least(1), metavar="N", help="export this release, not the current one"
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="the older client's calibration file, whose thresholds the base's own tags then keep",
    )
    flags.add_base_data(parser)
    flags.add_manifest(parser, "tags")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder, or that of an earlier export")


def main(args: argparse.Namespace, world: World) -> int:
    name = (args.name or Path(args.manifest).stem).removesuffix(".safetensors")
    if not name or "/" in name or name.startswith("."):
        raise InputError(f'"{name}" cannot name a file in {args.out}. Give --name a plain name, such as my-tags.')
    result = export(
        flags.manifest(args),
        args.out,
        name=name,
        tags=args.tags,
        release=args.release,
        merged=args.merged,
        base_data=args.base_data,
        calibration=args.calibration,
    )
    if args.json:
        output.document(result.model_dump())
        return 0
    print(f"Release {result.release}: {len(result.tags)} tags exported.")
    paths = {"Extensions": result.folder / "extensions", "Merged base": result.merged, "Model card": result.card}
    for what, path in paths.items():
        if path:
            print(terminal.printable(f"{what}: {path}"))
    return 0
