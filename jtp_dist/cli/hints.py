"""Parse a command line, and answer the common slips with what to type. argparse suggests nothing."""

import argparse
import os
import re
import shlex
from collections.abc import Collection, Sequence

from jtp_dist.errors import InputError
from jtp_dist.manifest.values import suggestion

_YAML = (".yaml", ".yml")


def check_command(words: Sequence[str], commands: Collection[str]) -> None:
    """Raise if the words that were taken for `run`'s begin with a misspelt command, or have a command second."""
    first, second, *_ = *words, "", ""
    if re.fullmatch(r"[A-Za-z][\w-]*", first) and not os.path.exists(first):
        manifests = [first + suffix for suffix in _YAML if os.path.isfile(first + suffix)]
        hint = suggestion(first, manifests or [*commands, "help", "--version"]) or ". See jtp-dist --help."
        raise InputError(f'"{first}" is neither a manifest nor a command{hint}')
    if second in commands and not first.startswith("-"):
        raise InputError(f"the command comes first: jtp-dist {shlex.join([second, first, *words[2:]])}")


def parse(parser: argparse.ArgumentParser, words: Sequence[str], defaults: argparse.Namespace) -> argparse.Namespace:
    args, unknown = parser.parse_known_intermixed_args(words, defaults)
    if unknown:
        flags = re.findall(r"--[\w-]+", parser.format_usage())
        hint = suggestion(unknown[0].partition("=")[0], flags) or f". See {parser.prog} --help."
        raise InputError(f"{parser.prog} does not take {unknown[0]}{hint}")
    manifest = getattr(args, "manifest", None)
    if manifest and not manifest.endswith(_YAML):
        at = words.index(manifest)
        if any(word.endswith(_YAML) for word in words[at + 1 : at + 2]):
            swapped = [*words[:at], words[at + 1], manifest, *words[at + 2 :]]
            raise InputError(f"the manifest comes first: {parser.prog} {shlex.join(swapped)}")
        if os.path.isdir(manifest):
            raise InputError(
                f"{manifest} is a folder, and a manifest is wanted in its place. "
                f"To make one for its images: jtp-dist init {shlex.quote(manifest)} > tags.yaml"
            )
    return args
