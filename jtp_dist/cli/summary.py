"""Print a plan, a part's result or a release, as text or as JSON."""

from collections import Counter
from typing import Any

from jtp_dist.cli import output
from jtp_dist.runtime import terminal
from jtp_dist.stages.gather import count_images
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.checkpoints import Counts
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import Stage, decode_numbers
from jtp_dist.workspace.report import Images, Report

_MOST_LISTED = 20


def plan_document(opened: OpenedPlan) -> dict[str, Any]:
    plan = opened.plan
    shown = {"action", "why", "part", "train", "validation", "test", "warnings"}
    return {
        "plan": opened.folder.id,
        "parts": plan.parts,
        "images": {
            "total": plan.total,
            "cached": plan.cached,
            "rejected": plan.rejected,
            "to_extract": sum(len(decode_numbers(images)) for images in plan.extract),
            "skipped": opened.planning.skipped,
        },
        "disk_bytes": plan.disk_bytes,
        "warnings": opened.planning.warnings + [f"{n}: {w}" for n, tag in plan.tags.items() for w in tag.warnings],
        "tags": {name: planned.model_dump(include=shown) for name, planned in plan.tags.items()},
    }


def show_plan(opened: OpenedPlan, as_json: bool) -> None:
    document = plan_document(opened)
    if as_json:
        output.document(document)
        return
    tags = opened.plan.tags
    images = document["images"]
    rows = [(n, t.action, _pair(t.train), _pair(t.validation), t.part, t.why or "") for n, t in tags.items()]
    print(terminal.table(("tag", "action", "train +/-", "validation +/-", "part", "why"), rows))
    section("Warnings", [f"{name}: {warning}" for name, tag in tags.items() for warning in tag.warnings])
    print(
        f"\nImages: {images['total']} in all, {images['cached']} cached, {images['rejected']} rejected, "
        f"{images['to_extract']} to extract, which need {output.size(opened.plan.disk_bytes)}."
        + _skipped(images["skipped"])
    )
    print(f"Plan {opened.folder.id}, in {opened.plan.parts} part{'s' * (opened.plan.parts != 1)}.")


def show_part(opened: OpenedPlan, stage: Stage, part: int, as_json: bool) -> int:
    """Print what one part of a stage did, and return the exit status."""
    record = opened.folder.record(stage, part)
    if as_json:
        facts = {"plan": opened.folder.id, "stage": stage, "part": part, "extracted": len(record.extracted)}
        output.document(facts | record.model_dump(include={"seconds", "trained", "failures", "warnings"}))
    else:
        section("Failed", [f"{name}: {reason}" for name, reason in record.failures.items()])
        print(f"{stage} part {part}: {len(record.extracted)} images extracted, {len(record.trained)} tags trained.")
    return int(bool(record.failures))


def show_extraction(opened: OpenedPlan, as_json: bool) -> None:
    images = count_images(opened, [opened.folder.record("extract", part) for part in range(opened.plan.parts)])
    if as_json:
        output.document({"plan": opened.folder.id, "images": images.model_dump()})
    else:
        _show_images(images)


def show_release(report: Report, workspace: Workspace, as_json: bool) -> int:
    """Print a release's report, and return the exit status."""
    if as_json:
        output.document(report.model_dump())
        return int(bool(report.failed))
    header = ("tag", "status", "train +/-", "epoch", "CTI", "change", "precision", "recall", "AP", "threshold", "why")
    rows = [
        (
            *(name, tag.status, _pair(tag.train), tag.epoch, tag.cti, f"{tag.change.cti:+.3f}" if tag.change else ""),
            *(tag.precision, tag.recall, tag.average_precision, tag.threshold, tag.why or ""),
        )
        for name, tag in report.tags.items()
    ]
    print(terminal.table(header, rows))
    tags = report.tags.items()
    section("Failed", [f"{name}: {tag.reason}" for name, tag in tags if tag.status == "failed"])
    section("Held back", [f"{name}: {tag.reason}" for name, tag in tags if tag.status == "held"])
    section("No longer published", report.removed)
    section("Warnings", [f"{name}: {text}" for name, tag in tags if tag.status != "unchanged" for text in tag.warnings])
    if report.plan:
        _show_images(report.images)
    print(f"Release {report.release}: {statuses(report)}.")
    print(f"Extensions: {workspace.current / 'extensions'}\nReport: {workspace.current / 'report.html'}")
    return int(bool(report.failed))


def statuses(report: Report) -> str:
    counts = Counter(tag.status for tag in report.tags.values())
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "no tags"


def _show_images(images: Images) -> None:
    section("Rejected images", [f"{image.path}: {image.reason}" for image in images.rejected])
    section(
        "Images that changed or disappeared after the plan",
        [f"{image.path}: {image.reason}" for image in images.lacking],
    )
    section("Images that are blank once transparency is removed", images.blank)
    print(
        f"\nImages: {images.total} in all, {images.cached} cached, {images.extracted} extracted, "
        f"{len(images.rejected)} rejected.{_skipped(images.skipped)}"
    )


def _pair(counts: Counts) -> str:
    return f"{counts.positive}/{counts.negative}"


def _skipped(skipped: dict[str, int]) -> str:
    return f" Skipped: {', '.join(f'{reason} ({count})' for reason, count in skipped.items())}." if skipped else ""


def section(title: str, lines: list[str]) -> None:
    """Print a titled list, shortened if it is long. An empty list prints nothing."""
    if lines:
        more = [f"and {len(lines) - _MOST_LISTED} more: see --json"] * (len(lines) > _MOST_LISTED)
        print(f"\n{title}:", *(f"  {terminal.printable(line)}" for line in lines[:_MOST_LISTED] + more), sep="\n")
