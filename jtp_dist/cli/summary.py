"""Print a plan or a release, as text or as JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jtp_dist.cli import output
from jtp_dist.runtime import terminal
from jtp_dist.sources.listing import Example
from jtp_dist.stages.gather import count_images
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.workspace.checkpoints import Counts
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import PlannedTag
from jtp_dist.workspace.report import BadImage, Images, Report, TagReport, signed

_MOST_TAGS = 200
_MOST_LISTED = 20
_MOST_NAMED = 5
_MOST_LABELS = 8
_LONGEST_EXAMPLE = 160  # Characters.
_NAME_WIDTH = 30  # Longer tags wrap, so that the table fits 100 columns.
_NAME_WIDTH_BESIDE_METRICS = 22


def plan_document(opened: OpenedPlan) -> dict[str, Any]:
    plan = opened.plan
    shown = {"action", "why", "part", "train", "validation", "test", "waiting", "warnings"}
    return {
        "plan": opened.folder.id,
        "parts": plan.parts,
        "images": {
            "total": plan.total,
            "cached": plan.cached,
            "rejected": plan.rejected,
            "to_extract": plan.to_extract,
            "skipped": opened.planning.skipped,
        },
        "disk_bytes": plan.disk_bytes,
        "removed": plan.removed,
        "joined": plan.joined,
        "left": plan.left,
        "corrections": opened.planning.corrections,
        "written": opened.planning.written,
        "examples": [example._asdict() for example in opened.planning.examples],
        "warnings": opened.planning.warnings + [f"{n}: {w}" for n, tag in plan.tags.items() for w in tag.warnings],
        "tags": {name: planned.model_dump(include=shown) for name, planned in plan.tags.items()},
    }


def show_plan(opened: OpenedPlan) -> None:
    tags = opened.plan.tags
    images = plan_document(opened)["images"]
    rows = [(n, t.action, _pair(t.train), _pair(t.validation), t.part) for n, t in tags.items()]
    _show_tags(("tag", "action", "train +/-", "validation +/-", "part"), rows, _NAME_WIDTH)
    section("Why", _by_reason({name: tag.why for name, tag in tags.items()}))
    section("Changes that wait for retrain_after", _waiting(tags))
    section("Joined by rule", opened.plan.joined)
    section("Left by rule", [f"{name}: {why}" for name, why in opened.plan.left.items()])
    section("Will no longer be served", opened.plan.removed)
    section("Warnings", [f"{name}: {warning}" for name, tag in tags.items() for warning in tag.warnings])
    section("How labels are read", [line for example in opened.planning.examples for line in _example(example)])
    print(
        f"\nImages: {images['total']} in all, {images['cached']} cached, {images['rejected']} rejected, "
        f"{images['to_extract']} to extract, which need {output.size(opened.plan.disk_bytes)}."
        + (f"{_skipped(images['skipped'])} plan --skipped names them." if images["skipped"] else "")
    )
    if unlabelled := sum(max(0, source.images - source.labelled) for source in opened.plan.sources):
        print(f"Image files without labels: {unlabelled:,}, which are never negatives. plan --skipped names them.")
    if corrections := opened.planning.corrections:
        print(f"Corrections: {corrections:,} in force.")
    if written := opened.planning.written:
        print(f"Tags that predict wrote into captions: {written:,}, which are not read as labels.")
    print(f"Plan {opened.folder.id}, in {output.counted(opened.plan.parts, 'part')}.")


def _show_tags(header: Sequence[str], rows: Sequence[Sequence[object]], name_width: int) -> None:
    """Print a row for each tag. Of very many, those are shown whose action or status, in the second cell, is rarest."""
    counts = Counter(row[1] for row in rows)
    rarest_first = sorted(range(len(rows)), key=lambda number: counts[rows[number][1]])
    print(terminal.table(header, [rows[number] for number in sorted(rarest_first[:_MOST_TAGS])], name_width))
    if hidden := Counter(rows[number][1] for number in rarest_first[_MOST_TAGS:]):
        print(f"and {hidden.total():,} more ({', '.join(f'{word}: {n:,}' for word, n in hidden.items())}): see --json")


def _example(example: Example) -> list[str]:
    text = example.text.strip()
    labels = [f'"{label}"' for label in example.labels[:_MOST_LABELS]]
    more = f" and {len(example.labels) - _MOST_LABELS} more" if len(example.labels) > _MOST_LABELS else ""
    clipped = f"{text[:_LONGEST_EXAMPLE]}…" if len(text) > _LONGEST_EXAMPLE else text
    style = f" ({example.style})" if example.style else ""
    return [f"{example.where}: {clipped}", f"  gives {', '.join(labels) or 'no label'}{more}{style}"]


def show_run(opened: OpenedPlan, report: Report | None, as_json: bool) -> int:
    """Print the release, or the images of a run that stopped after extracting. Returns the exit status."""
    if report:
        return show_release(report, opened.workspace, as_json)
    images = count_images(opened, [opened.folder.record("extract", part) for part in range(opened.plan.parts)])
    if as_json:
        output.document({"plan": opened.folder.id, "images": images.model_dump()})
    else:
        _show_images(images)
    return 0


def show_release(report: Report, workspace: Workspace, as_json: bool) -> int:
    """Print a release's report, and return the exit status."""
    if as_json:
        output.document(report.model_dump())
        return int(bool(report.failed))
    tags = report.tags.items()
    header = ("tag", "status", "precision", "interval", "recall", "AP", "change", "threshold", "basis")
    _show_tags(header, [_metrics_row(name, tag) for name, tag in tags], _NAME_WIDTH_BESIDE_METRICS)
    if any(tag.has_head for _, tag in tags):
        print("", *_legend(report), sep="\n")
    section("Why", _by_reason({name: tag.why for name, tag in tags}))
    earlier = [(name, tag) for name, tag in tags if tag.head_release and tag.standing in ("restored", "pinned")]
    section("Earlier heads", [f"{name}: from release {tag.head_release}; {tag.head_reason}" for name, tag in earlier])
    section("Changes that wait for retrain_after", _waiting(report.tags))
    differing = [
        (name, tag) for name, tag in tags if tag.extension and tag.client_threshold not in (tag.threshold, None)
    ]
    section("Clients take another threshold", [f"{name}: {tag.client_threshold:.2f}" for name, tag in differing])
    section("Failed", [f"{name}: {tag.problem}" for name, tag in tags if tag.status == "failed"])
    section("Held back", [f"{name}: {tag.problem}" for name, tag in tags if tag.badge == "held"])
    section("Weak, and not served", _by_reason({name: tag.reason for name, tag in tags if tag.status == "weak"}))
    section("No longer served", report.removed)
    section("Warnings", [f"{name}: {text}" for name, tag in tags if tag.is_news for text in tag.warnings])
    if report.plan:
        _show_images(report.images)
    counts = Counter(tag.badge for _, tag in tags)
    print(f"Release {report.release}: {', '.join(f'{n} {badge}' for badge, n in counts.items()) or 'no tags'}.")
    print(f"Extensions: {workspace.current / 'extensions'}\nReport: {workspace.current / 'report.html'}")
    return int(bool(report.failed))


def _metrics_row(name: str, tag: TagReport) -> tuple[object, ...]:
    if tag.precision_interval is None:
        return name, tag.badge, None, None, None, None, None, None, None
    precision = f"{tag.precision:.2f}{'' if tag.conclusive else '?'}"
    change = signed(tag.change.cti) if tag.change else ""
    rest = f"{tag.recall:.2f}", f"{tag.average_precision:.2f}", change, f"{tag.threshold:.4g}"
    basis = f"audit {tag.audited}" if tag.basis == "audit" else tag.basis
    return name, tag.badge, precision, "{:.2f}-{:.2f}".format(*tag.precision_interval), *rest, basis


def _legend(report: Report) -> Iterator[str]:
    if means := report.means:
        yield f"In the library: mean precision {means['precision']:.2f}, mean recall {means['recall']:.2f}."
    unsure = " A ? marks too few images to tell." if any(t.conclusive is False for t in report.tags.values()) else ""
    yield f"interval: the 95% interval of the precision.{unsure}"
    bases = {tag.basis for tag in report.tags.values()}
    if "estimate" in bases:
        yield "estimate: the figures allow for missing labels. An audit in `jtp-dist review` settles the precision."
    if "audit" in bases:
        yield "audit: the figures rest on this many answers about images that were drawn at random."


def _by_reason(reasons: Mapping[str, str | None]) -> list[str]:
    """A line for each reason, with the tags that have it."""
    names = defaultdict[str, list[str]](list)
    for name, reason in reasons.items():
        if reason:
            names[reason].append(name)
    return [
        f"{', '.join(own) if len(own) <= _MOST_NAMED else f'each of {len(own)} tags'}: {why}"
        for why, own in names.items()
    ]


def _waiting(tags: Mapping[str, PlannedTag | TagReport]) -> list[str]:
    return [f"{name}: {tag.waiting}" for name, tag in tags.items() if tag.waiting]


def _show_images(images: Images) -> None:
    bad_images("Rejected images", images.rejected)
    bad_images("Images that changed or disappeared after the plan", images.lacking)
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
        more = [f"and {len(lines) - _MOST_LISTED} more: see --json"] if len(lines) > _MOST_LISTED else []
        print(f"\n{title}:", *(f"  {terminal.printable(line)}" for line in lines[:_MOST_LISTED] + more), sep="\n")


def bad_images(title: str, images: list[BadImage]) -> None:
    section(title, [f"{image.path}: {image.reason}" for image in images])
