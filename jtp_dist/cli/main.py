"""The one program behind `jtp-dist`, `python -m jtp_dist` and `torchrun -m jtp_dist`."""

import argparse
import importlib
import io
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NoReturn

from jtp_dist.cli import output
from jtp_dist.errors import InputError, Stopped, explained
from jtp_dist.manifest.values import suggestion
from jtp_dist.runtime import logs, machine, stop
from jtp_dist.runtime.world import World, refuse_srun_tasks
from jtp_dist.version import VERSION

_GROUPS = {
    "everyday commands": {
        "init": "Print a manifest for the labelled images in a folder, or else the demo",
        "plan": "Check the manifest and show what a run would do",
        "run": "Train the tags that need it, and publish a release. This is the default command",
        "predict": "Tag images: print their tags, or add them to caption files",
        "unwrite": "Take the tags that predict wrote out of the captions again",
        "export": "Put the heads into a tagging app, an ONNX file, or a folder to share",
    },
    "checking heads and labels": {
        "review": "Correct labels, audit heads and grow new tags in the browser",
        "history": "List the releases, and each tag's figures over them",
        "evaluate": "Compare releases or resolutions, on held-out images or a labelled folder",
        "scan": "Score every source image, and list likely missing tags and suspect labels",
        "verify": "Check the published files, or an export, by scoring images as a client would",
    },
    "upkeep": {
        "doctor": "Check that this machine can run the job, and measure what will bound its speed",
        "status": "Show the current release, and what is done, running, failed or waiting",
        "rollback": "Serve again exactly what an earlier release served",
        "prune": "List or delete the cache, runs and releases that are no longer needed",
    },
    "on a cluster, stage by stage": {
        "submit": "Plan, and queue the other stages on SLURM",
        "extract": "Extract the features of one part of a plan",
        "train": "Train the tags of one part of a plan",
        "gather": "Collect a plan's trained heads, and publish them as a release",
    },
    "other commands": {
        "single": "Train one tag from folders, with the single-tag trainer's flags",
        "make-base": "Build a base from a public SigLIP or ViT, to stand in for a published base",
        "bench": "Run the benchmarks, each beside its baseline",
    },
}
COMMANDS = {name: text for group in _GROUPS.values() for name, text in group.items()}
_ON_EVERY_RANK = ("run", "scan", "predict")  # Under torchrun, rank 0 runs any other command alone.
_NOTHING_TO_SAVE = ("init", "bench", "make-base")  # A signal may end these commands at once.
_ONLY_PRINT = ("predict", "bench")  # These stop when their reader exits. The others finish, with their own status.
_YAML = (".yaml", ".yml")
STATUS_FILE = "JTP_DIST_STATUS_FILE"  # torchrun turns every failure into 1, so the true status goes here.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    machine.ask_for_huge_pages()
    world = World.from_environment()
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):  # Tags and file names print in any locale.
            stream.reconfigure(encoding="utf-8", errors=errors)
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"] if words[1:2] != ["help"] else ["--help"]
    overview = not words or words[0] in ("-h", "--help", "--version")
    name = words.pop(0) if words and words[0] in COMMANDS else "run"
    if overview or name not in _ON_EVERY_RANK or {"-h", "--help"} & set(words):
        if world.rank:
            return 0
        world = World()
    if overview:
        print(f"jtp-dist {VERSION}" if "--version" in words else _overview())
        return 0 if words else InputError.exit_status
    if name not in _NOTHING_TO_SAVE:
        stop.on_signals()
    stdout = sys.stdout if name in _ONLY_PRINT else output.LastingStream(sys.stdout)
    with redirect_stdout(stdout), redirect_stderr(output.LastingStream(sys.stderr)), world.joined():
        status = world.once(lambda: _run(name, words, world))
        if world.local_rank == 0 and (path := os.environ.get(STATUS_FILE)):
            with suppress(OSError):
                Path(path).write_text(f"{status}\n")
    return status


def parser_of(name: str) -> argparse.ArgumentParser:
    module = "part" if name in ("extract", "train") else name.replace("-", "_")
    command = importlib.import_module(f"jtp_dist.cli.commands.{module}")
    parser = _Parser(prog=f"jtp-dist {name}", description=f"{COMMANDS[name]}.", allow_abbrev=False)
    command.arguments(parser)
    parser.set_defaults(command=name, main=command.main)
    return parser


def _run(name: str, words: list[str], world: World) -> int:
    try:
        args = _parse(name, words)
        if name in ("run", "scan"):  # With predict, each task of srun may be given images of its own.
            refuse_srun_tasks()
        status: int = args.main(args, world)
        sys.stdout.flush()
        return status
    except (BrokenPipeError, output.ReaderGone):  # The reader of stdout, such as `head`, has exited.
        output.discard(sys.stdout)
        return Stopped.exit_status
    except (Exception, KeyboardInterrupt) as error:
        failure = explained(error) if isinstance(error, Exception) else Stopped("stopped by SIGINT")
    if world.rank == 0:
        logs.say(f"error: {failure}")
        if "--json" in words:
            output.document({"error": str(failure), "status": failure.exit_status})
    return failure.exit_status


def _check_command(words: Sequence[str]) -> None:
    """Raise if the words that were taken for `run`'s begin with a misspelt command, or have a command second."""
    first, second, *_ = *words, "", ""
    if re.fullmatch(r"[A-Za-z][\w-]*", first) and not os.path.exists(first):
        manifests = [first + suffix for suffix in _YAML if os.path.isfile(first + suffix)]
        hint = suggestion(first, manifests or [*COMMANDS, "help", "--version"]) or ". See jtp-dist --help."
        raise InputError(f'"{first}" is neither a manifest nor a command{hint}')
    if second in COMMANDS and not first.startswith("-"):
        raise InputError(f"the command comes first: jtp-dist {shlex.join([second, first, *words[2:]])}")


def _parse(name: str, words: list[str]) -> argparse.Namespace:
    """Answer the common slips with what to type. argparse suggests nothing."""
    if name == "run":
        _check_command(words)
    parser = parser_of(name)
    if name == "submit" and "--" in words:
        parser.set_defaults(sbatch_args=words[words.index("--") + 1 :])
        words = words[: words.index("--")]
    args, unknown = parser.parse_known_intermixed_args(words)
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


def _overview() -> str:
    commands = "\n\n".join(
        "\n".join([f"{title}:", *(f"  {name:<10} {text}" for name, text in group.items())])
        for title, group in _GROUPS.items()
    )
    return f"""\
usage: jtp-dist MANIFEST [flags]
       torchrun --nproc-per-node 8 -m jtp_dist MANIFEST [flags]
       jtp-dist COMMAND ...

Train and refresh JTP-3 and Hydra 3.5 tag extensions, and tag a library with them.

  jtp-dist init pictures > tags.yaml                         without a folder: the demo
  jtp-dist tags.yaml                                         trains a head for each tag
  jtp-dist predict tags.yaml new_pictures --write captions   adds their tags to caption files
  jtp-dist export tags.yaml models --for taggui              puts the heads into a tagging app

{commands}

`jtp-dist help COMMAND` lists a command's flags, and `jtp-dist --version` prints the version.

exit status:
  0  done
  1  some tag failed or was refused, and the rest were published
  2  bad input or set-up, and nothing was changed
  3  stopped before publishing; the same command goes on from there"""
