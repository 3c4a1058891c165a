import argparse
import shlex
from pathlib import Path

from jtp_dist.cli import flags, output
from jtp_dist.errors import InputError
from jtp_dist.inference.export.apps import APPS, BASE_NAMES, find_app
from jtp_dist.inference.export.job import Export, ExportOptions, export
from jtp_dist.model.bases import ARCHITECTURES
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for", dest="app", metavar="APP", help="write this app's files into its folder OUT. --for list names the apps"
    )
    parser.add_argument("--merged", action="store_true", help="also write the base with the heads in it, as one file")
    parser.add_argument("--onnx", action="store_true", help="also write that base as model.onnx, with its labels")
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
    flags.add_manifest(parser, "tags", "device", optional=True)
    parser.add_argument(
        "out", nargs="?", type=Path, metavar="OUT", help="a new folder, that of an earlier export, or the app's"
    )


def main(args: argparse.Namespace, world: World) -> int:
    if args.app == "list":
        _list_apps(args.json)
        return 0
    app = None if args.app is None else find_app(args.app)
    if not args.out:
        where = f"OUT is {app.out}" if app else "See jtp-dist export --help"
        raise InputError(f"export needs MANIFEST and OUT. {where}.")
    if app and (args.merged or args.onnx):
        raise InputError("--for writes the form that the app loads. Leave out --merged and --onnx.")
    name = (args.name or Path(args.manifest).stem).removesuffix(".safetensors")
    if not name or "/" in name or name.startswith("."):
        raise InputError(f'"{name}" cannot name a file in {args.out}. Give --name a plain name, such as my-tags.')
    options = ExportOptions(
        name=name,
        tags=args.tags,
        release=args.release,
        merged=args.merged,
        onnx=args.onnx,
        app=app,
        base_data=args.base_data,
        calibration=args.calibration,
        device=args.device,
    )
    manifest = flags.manifest(args)
    result = world.own(lambda: export(manifest, args.out, options))
    if args.json:
        output.document(result.model_dump())
    else:
        print(*map(terminal.printable, _lines(result, args.manifest)), sep="\n")
    return 0


def _lines(result: Export, manifest: str) -> list[str]:
    lines = [f"Release {result.release}: {output.counted(len(result.tags), 'tag')} exported."]
    if result.next:
        lines += [f"Wrote {result.folder / name}" for name in result.files]
        lines += [f"Kept the app's own file as {path}" for path in result.kept]
        lines.append(f"Next: {result.next}")
    else:
        paths = {
            "Extensions": result.folder / "extensions",
            "Merged base": result.merged,
            "ONNX": result.onnx,
            "Model card": result.card,
        }
        lines += [f"{what}: {path}" for what, path in paths.items() if path]
    return [*lines, f"To check it: jtp-dist verify {shlex.join([manifest, '--export', str(result.folder)])}"]


def _list_apps(as_json: bool) -> None:
    apps = {
        name: {
            "app": app.title,
            "bases": [title for base, title in BASE_NAMES.items() if app.loads(ARCHITECTURES[base])],
            "out": app.out,
        }
        for name, app in APPS.items()
    }
    if as_json:
        output.document({"apps": apps})
        return
    rows = [(name, own["app"], ", ".join(own["bases"]), own["out"]) for name, own in apps.items()]
    print(terminal.table(("--for", "app", "bases", "OUT is"), rows))
