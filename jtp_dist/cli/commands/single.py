import argparse
import logging
from pathlib import Path

from jtp_dist.cli import flags, summary
from jtp_dist.errors import InputError
from jtp_dist.runtime.world import World
from jtp_dist.stages.refresh import PlanOptions

log = logging.getLogger(__name__)

# Flags that set the tag's setting of the same name, each with its short form, type and help.
_SETTINGS = {
    "seed": ("-s", int, "the random seed (default: 3407)"),
    "init_from_tag": ("-i", str, "start from this built-in tag"),
    "batch": ("-b", int, "images in a batch (default: 16)"),
    "accumulate": ("-a", int, "batches in an optimizer step (default: 1)"),
    "max_epochs": ("-e", int, "epochs to train (default: 0, until Ctrl-C, which finishes the epoch and saves)"),
    "checkpoint_interval": ("-c", int, "keep a checkpoint every N epochs (default: 0, only the last)"),
    "validation_samples": ("-v", int, "validation images of each class (default: 20)"),
    "validation_thresholds": ("-T", int, "evenly spaced thresholds to try (default: 99)"),
    "lr": (None, float, "the learning rate (default: 1e-4)"),
    "beta1": (None, float, "the optimizer's momentum (default: 0.9)"),
    "beta2": (None, float, "the decay of the squared gradients' average (default: 0.999)"),
    "beta1_c": (None, float, "higher values make the weights' average forget sooner (default: 200)"),
    "weight_decay": (None, float, "the weight decay (default: 0.01)"),
    "warmup_steps": (None, int, "steps of learning-rate warm-up (default: 20)"),
}
_NOT_NEEDED = {"no_shm": "decoders are threads", "no_mtime": "the cache is keyed by content"}


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tag", metavar="TAG", help="the tag, whose images are in DIR/TAG/positive and DIR/TAG/negative")
    add(
        "-D",
        "--dir",
        type=Path,
        default=Path("train"),
        help="the images' folder (default: train). The workspace is DIR.workspace",
    )
    add("-M", "--model", default="models/jtp-3-hydra.safetensors", help="the base (default: %(default)s)")
    add("-d", "--device", **flags.SHARED["device"])
    add("-r", "--resume", metavar="FILE", help="a checkpoint or an extension: a path, or a name in DIR/TAG/checkpoints")
    for name, (short, kind, text) in _SETTINGS.items():
        add(*filter(None, (short, _flag(name))), type=kind, metavar="TAG" if kind is str else "N", help=text)
    add(
        "-B",
        "--cache-batch",
        type=flags.at_least(1),
        default=4,
        metavar="N",
        help="images per trunk batch (default: 4)",
    )
    add(
        "-W",
        "--cache-workers",
        type=int,
        default=-1,
        metavar="N",
        help="decoding threads (-1, the default: all cores; 0: none)",
    )
    add("--cache-tag", default="jtp3", metavar="NAME", help="a name that keeps caches apart (default: jtp3)")
    for name in ("force", "rebuild-cache", "no-train"):
        add(f"--{name}", **flags.SHARED[name])
    for name, reason in _NOT_NEEDED.items():
        add(_flag(name), action="store_true", help=f"accepted, and not needed: {reason}")
    add("--workspace", type=Path, metavar="DIR", help="use this workspace")
    flags.add_json(parser)


def main(args: argparse.Namespace, world: World) -> int:
    from jtp_dist.launchers import single

    for name, reason in _NOT_NEEDED.items():
        if getattr(args, name):
            log.info("note: %s is not needed, since %s", _flag(name), reason)
    settings = {name: getattr(args, name) for name in _SETTINGS if getattr(args, name) is not None}
    if args.resume and (clashing := [_flag(name) for name in settings if name in single.FROM_THE_CHECKPOINT]):
        raise InputError(f"--resume excludes {', '.join(clashing)}: the checkpoint sets them. Remove one or the other.")
    cache = {"batch": args.cache_batch, "workers": args.cache_workers, "tag": args.cache_tag}
    manifest = single.manifest_of(args.tag, args.dir, args.model, args.workspace, cache, settings, args.resume)
    options = PlanOptions(tags=[manifest.tags[0].name], force=args.force, rebuild_cache=args.rebuild_cache)
    show = log.info if args.json else lambda line: print(line, flush=True)
    opened, report = single.run(manifest, options, world, args.device, args.no_train, show)
    status = summary.show_run(opened, report, args.json)
    if report is None:
        return status
    if extension := report.tags[manifest.tags[0].name].extension:
        show(f"Extension: {opened.workspace.current / extension}")
    if last := single.last_checkpoint(opened):
        show(f"Checkpoint for --resume: {last}")
    return status


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
