import argparse
from collections import Counter

from jtp_dist.cli import flags, output
from jtp_dist.maintenance.status import status
from jtp_dist.runtime import terminal
from jtp_dist.runtime.world import World
from jtp_dist.workspace.paths import Workspace


def arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_manifest(parser)


def main(args: argparse.Namespace, world: World) -> int:
    current = status(Workspace.of(flags.manifest(args)))
    if args.json:
        output.document(current.model_dump())
        return 0
    lines = [f"Workspace {current.workspace}: {'running' if current.running else 'idle'}"]
    counts = ", ".join(f"{count} {name}" for name, count in Counter(current.tags.values()).items())
    lines.append(
        f"Current release: {current.release}, of {current.time}: {counts}" if current.release else "No release yet"
    )
    lines += [f"  {name} failed: {reason}" for name, reason in current.failed.items()]
    for plan in current.plans:
        lines.append(f"Plan {plan.plan}, of {plan.time}")
        lines += [f"  extract  {_by_state(plan.extract)}", f"  train    {_by_state(plan.train)}"]
        lines.append(f"  gather   {f'done: release {plan.release}' if plan.release else 'waiting'}")
        lines += [f"  {error}" for error in plan.errors]
    if current.preview:
        lines.append(f"Plan {current.preview} is a preview: it was neither submitted nor started.")
    print(*map(terminal.printable, lines), sep="\n")
    return 0


def _by_state(states: list[str]) -> str:
    def parts(state: str) -> str:
        numbers = ",".join(str(part) for part, part_state in enumerate(states) if part_state == state)
        return f" (part {numbers})" if state in ("failed", "running") else ""

    return ", ".join(f"{count} {state}{parts(state)}" for state, count in Counter(states).items())
