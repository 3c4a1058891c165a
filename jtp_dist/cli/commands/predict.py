import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from jtp_dist.cli import captions, flags, output
from jtp_dist.errors import InputError
from jtp_dist.inference.captions.job import Captioning, CaptionOptions, CaptionsWritten
from jtp_dist.inference.tagging.formats import HEADERS, Formatter
from jtp_dist.inference.tagging.job import PredictOptions, Predictor, Results, readable
from jtp_dist.runtime.world import World
from jtp_dist.workspace.report import BadImage


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser, "tags", "device")
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="IMAGE_OR_DIR", help="a folder or a tar stands for all images in it"
    )
    choosing = parser.add_argument_group("which tags")
    choosing.add_argument(
        "--built-in", action="store_true", help="also give the base's own tags, and apply implications"
    )
    flags.add_base_data(choosing)
    choosing.add_argument(
        "--threshold", type=float, metavar="P", help="one threshold for all tags, in place of their own"
    )
    choosing.add_argument("--no-cache", action="store_true", help="read every image, and use no cached features")
    printing = parser.add_argument_group("printing")
    printing.add_argument(
        "--format",
        choices=list(HEADERS),
        help="rows (the default): path,tag,probability,positive. table: path,tags. jsonl: one object for each image",
    )
    printing.add_argument("--positive", action="store_true", help="print only the rows of tags that apply")
    writing = parser.add_argument_group("writing")
    writing.add_argument(
        "--write", choices=["captions"], help="add the tags to caption files, and withdraw our outdated ones"
    )
    writing.add_argument("--out", type=Path, metavar="DIR", help="write under DIR, and leave the images' folder alone")
    writing.add_argument("--dry-run", action="store_true", help="show what would change, and write nothing")
    writing.add_argument("--restore", action="store_true", help="also add tags that you removed after an earlier write")


def main(args: argparse.Namespace, world: World) -> int:
    _check_flags(args)
    options = PredictOptions(
        tags=args.tags,
        device=args.device,
        built_in=args.built_in,
        base_data=args.base_data,
        threshold=args.threshold,
        use_cache=not args.no_cache,
    )
    manifest = world.own(lambda: flags.manifest(args))
    if args.write:
        writing = CaptionOptions(out=args.out, dry_run=args.dry_run, restore=args.restore)
        return _write(Captioning(manifest, args.paths, options, writing), args, world)
    predictor = Predictor.open(manifest, args.paths, options, world)
    # On a terminal the rows themselves show the progress, and a bar would tear them.
    return predictor.run(lambda results: _print(predictor, results, args), counted=args.json or not sys.stdout.isatty())


def _check_flags(args: argparse.Namespace) -> None:
    for flag, given in {"--out": args.out, "--dry-run": args.dry_run, "--restore": args.restore}.items():
        if given and not args.write:
            raise InputError(f"{flag} needs --write captions. To keep printed tags, redirect them to a file.")
    if args.format and (args.write or args.json):
        raise InputError(f"--format and {'--write' if args.write else '--json'} exclude each other; keep one.")
    if args.base_data and not args.built_in:
        raise InputError("--base-data needs --built-in.")


def _print(predictor: Predictor, results: Results, args: argparse.Namespace) -> int:
    formatter = Formatter(predictor.vocabulary.names, args.positive)
    unreadable: list[BadImage] = []
    try:
        if args.json:
            with output.LongList("predictions") as predictions:
                for tagged in readable(results, unreadable):
                    predictions.extend(formatter.entries(tagged))
                fields = {"unreadable": [image.model_dump() for image in unreadable]}
                predictions.print_in({"release": predictor.published.release.number} | fields)
        else:
            name = args.format or "rows"
            sys.stdout.write(HEADERS[name])
            sys.stdout.writelines(map(getattr(formatter, name), readable(results, unreadable)))
        sys.stdout.flush()
    except BrokenPipeError:
        raise output.ReaderGone from None
    return int(bool(unreadable))


def _write(captioning: Captioning, args: argparse.Namespace, world: World) -> int:
    # A reader that leaves, such as `head`, must not end the writing.
    with redirect_stdout(output.LastingStream(sys.stdout)), output.LongList("changes") as changes:
        written = captioning.run(world, captions.change_printer(args, changes))
        if world.rank == 0 and args.json:
            changes.print_in(written.model_dump())
        elif world.rank == 0:
            print(_summary(written))
            hold = "would hold" if written.dry_run else "hold"
            captions.print_counts(f"Written tags that these captions {hold}", written.written)
            sys.stdout.flush()
    return int(bool(written.unreadable or written.refused))


def _summary(written: CaptionsWritten) -> str:
    verb = "would be" if written.dry_run else "were"
    lines = [
        f"Release {written.release}: {written.tags_added:,} tags {verb} added and {written.tags_withdrawn:,} "
        f"withdrawn, for {written.images:,} images. Captions: {written.extended:,} changed, {written.created:,} new, "
        f"{written.deleted:,} deleted, {written.unchanged:,} unchanged."
    ]
    counts = {
        "Tags left out since you removed them before (--restore adds them)": written.removed_before,
        "Tags left out since a correction denies them": written.denied,
        "Images that could not be read": len(written.unreadable),
        "Images whose captions were left alone": len(written.refused),
    }
    return "\n".join(lines + [f"{what}: {count:,}" for what, count in counts.items() if count])
