"""The slips of someone who has not read the docs, each answered with what to type."""

import argparse
import os
import re
import shlex
from collections.abc import Collection, Sequence
from itertools import pairwise

from jtp_dist.errors import InputError
from jtp_dist.manifest.values import suggestion

_YAML = (".yaml", ".yml")
# What other tools call our commands.
_OTHER_NAMES = {
    "caption": "predict",
    "classify": "predict",
    "clean": "prune",
    "fit": "run",
    "infer": "predict",
    "merge": "export",
    "serve": "review",
    "tag": "predict",
    "upload": "export",
    "version": "--version",
}


def check_command(words: Sequence[str], commands: Collection[str]) -> None:
    """Raise if the words that were taken for `run`'s begin with a misspelt command, or have a command second."""
    first, second, *_ = *words, "", ""
    if re.fullmatch(r"[A-Za-z][\w-]*", first) and not os.path.exists(first):
        manifests = [name for suffix in _YAML if os.path.isfile(name := first + suffix)]
        meant = manifests[0] if manifests else _OTHER_NAMES.get(first.lower(), first)
        hint = suggestion(meant, [*manifests, *commands, "help", "--version"])
        raise InputError(f'"{first}" is neither a manifest nor a command{hint or ". See jtp-dist --help."}')
    if second in commands and not first.startswith("-"):
        raise InputError(f"the command comes first: jtp-dist {shlex.join([second, first, *words[2:]])}")


def check_words(name: str, words: Sequence[str], parser: argparse.ArgumentParser) -> None:
    """Raise for an unknown flag, a misplaced manifest, or a stage without a plan, which argparse explains badly."""
    before_dashes = words[: words.index("--")] if "--" in words else words
    given = [flag for word in before_dashes if re.fullmatch(r"--[\w-]+", flag := word.partition("=")[0])]
    known = {flag: action for action in parser._actions for flag in action.option_strings}
    for flag in given:
        if flag not in known:
            shown = [other for other, action in known.items() if action.help != argparse.SUPPRESS]
            shown += ["--version"] if name == "run" else []
            longer = [other for other in shown if other.startswith(flag)]
            hint = f'; did you mean "{longer[0]}"?' if longer else suggestion(flag, shown)
            raise InputError(f"{parser.prog} has no flag {flag}{hint or f'. See {parser.prog} --help.'}")
    if {"--help", "-h"} & set(words):
        return
    if words and not words[0].startswith("-") and any(action.dest == "manifest" for action in parser._actions):
        check_manifest(words[0], words, parser)
    if "--plan" in known and known["--plan"].required and "--plan" not in given:
        whole = "jtp-dist run MANIFEST --no-train" if name == "extract" else "jtp-dist run MANIFEST"
        raise InputError(
            f"{name} is one stage of a job on a cluster, and needs --plan ID. To do it all at once: {whole}"
        )


def _is_yaml(word: str) -> bool:
    return word.endswith(_YAML)


def check_manifest(manifest: str, words: Sequence[str], parser: argparse.ArgumentParser) -> None:
    """Raise if the word that was taken for the manifest stands before the real one, or is a folder."""
    for at, pair in enumerate(pairwise(words)):
        if pair[0] == manifest and not _is_yaml(manifest) and _is_yaml(pair[1]):
            swapped = [*words[:at], *reversed(pair), *words[at + 2 :]]
            raise InputError(f"the manifest comes first: {parser.prog} {shlex.join(swapped)}")
    if os.path.isdir(manifest):
        raise InputError(
            f"{manifest} is a folder, and a manifest is wanted in its place. "
            f"To make one for its pictures: jtp-dist init {shlex.quote(manifest)} > tags.yaml"
        )
