"""The flags that several commands share, and the values that they stand for."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from jtp_dist.manifest.load import load_manifest
from jtp_dist.manifest.settings import Manifest
from jtp_dist.stages.refresh import PlanOptions

SHARED: dict[str, dict[str, Any]] = {
    "tags": {"action": "append", "default": [], "metavar": "A,B", "help": "work on these tags only (repeatable)"},
    "device": {"default": "auto", "help": "auto (the default), cpu, cuda or cuda:N"},
    "force": {"action": "store_true", "help": "train despite the sanity limits, such as too few images"},
    "no-train": {"action": "store_true", "help": "stop after extracting, and publish nothing"},
    "rebuild-cache": {"action": "store_true", "help": "extract every image again"},
    "allow-shrink": {"action": "store_true", "help": "accept the loss of many images, labels or corrections"},
    "retrain": {"action": "store_true", "help": "train every tag whose inputs differ at all"},
    "accept-labels": {"action": "store_true", "help": "accept, this once, labels that look broken or mean a new thing"},
}
PLANNING = ("tags", "force", "rebuild-cache", "allow-shrink", "retrain", "accept-labels")


def add_manifest(parser: argparse.ArgumentParser, *used: str, optional: bool = False) -> None:
    """Add the manifest, the flags that change it, and the shared flags that the command has `used`."""
    text = "the YAML file that describes the job"
    parser.add_argument("manifest", metavar="MANIFEST", nargs="?" if optional else None, help=text)
    for name in used:
        parser.add_argument(f"--{name}", **SHARED[name])
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the manifest, such as defaults.lr=3e-4 (repeatable)",
    )
    parser.add_argument("--workspace", metavar="DIR", help="use this workspace, not the manifest's")
    add_json(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document on stdout")


def add_plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plan", required=True, metavar="ID", help="the ID that `plan` printed")


def add_base_data(parser: argparse._ActionsContainer) -> None:
    text = "the folder with JTP-3's -tags.csv and -val.csv (default: the data folder that came with the base)"
    parser.add_argument("--base-data", type=Path, metavar="DIR", help=text)


def add_wait(parser: argparse.ArgumentParser) -> None:
    text = "wait this long for another run to release the workspace (default: exit at once, with status 3)"
    parser.add_argument("--wait", type=at_least(0), default=0, metavar="SECONDS", help=text)


def at_least(least: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers of `least` or more."""

    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f'"{text}" is not a whole number of {least} or more')
        return int(text)

    return number


def manifest(args: argparse.Namespace) -> Manifest:
    return load_manifest(args.manifest, args.set, args.workspace)


def options(args: argparse.Namespace) -> PlanOptions:
    return PlanOptions(**{field.name: getattr(args, field.name) for field in fields(PlanOptions)})
