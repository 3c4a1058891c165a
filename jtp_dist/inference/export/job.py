"""The steps of an export: either a folder to share, or the files that one app looks for."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jtp_dist.errors import InputError
from jtp_dist.inference.export import card
from jtp_dist.inference.export.apps import App, Kind, check_loads
from jtp_dist.inference.export.folder import Update, apps_own, check_folder, updating
from jtp_dist.inference.export.merged import ExportedHead, Merged, calibration_file, merged_tags, require_onnx
from jtp_dist.inference.export.move import Moved
from jtp_dist.inference.published import ServedHeads, open_release
from jtp_dist.manifest.settings import Manifest
from jtp_dist.model.built_in import UNCALIBRATED, BuiltInTags, read_calibration
from jtp_dist.release.calibration import calibration_row
from jtp_dist.release.heads import extension_files
from jtp_dist.runtime import stop
from jtp_dist.storage.documents import FrozenModel
from jtp_dist.workspace.paths import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    name: str  # Of the merged base's files.
    tags: Sequence[str] = ()
    release: int | None = None
    merged: bool = False
    onnx: bool = False
    app: App | None = None
    base_data: Path | None = None
    calibration: Path | None = None  # The older client's own file.
    device: str = "auto"


class Export(FrozenModel):
    release: int
    folder: Path
    tags: list[str]
    merged: Path | None
    onnx: Path | None
    card: Path | None
    files: list[str]
    kept: list[Path]  # The copies of an app's own files that this export replaced.
    next: str | None  # What to do in the app.


def export(manifest: Manifest, out: Path, options: ExportOptions) -> Export:
    app = options.app
    check_folder(out, manifest)
    folder = out / app.folder.format(name=options.name) if app else out
    check_folder(folder, manifest)
    published = ServedHeads.open(manifest, options.tags, open_release(Workspace.of(manifest), options.release))
    if app:
        check_loads(app, published.base.architecture)
    names = _file_names(options)
    onnx = names.get("onnx") or names.get("square_onnx")
    if onnx:
        require_onnx()
    _check_spares_base(published, folder, names)
    calibration = _calibration_input(folder, names, options)
    built_in = BuiltInTags.read(published.base, options.base_data)
    names = _without_csv_files(built_in, names, options, calibration)
    base_rows = _base_rows(built_in, calibration)
    ours = {tag: _exported_head(published, tag) for tag in published.tags}
    tags = merged_tags(published, built_in, ours) if names else {}
    merged = Merged(
        published=published, ours=ours, tags=tags, base_rows=base_rows, name=options.name, device=options.device
    )
    then = app.then.format(name=options.name, seqlen=published.max_seqlen) if app else None
    if app and not out.exists():  # It was mistyped, or the app is on another machine.
        then = f"The folder {out} is new, so first copy what it holds into {app.out}. {then}"
    with updating(folder, published.release.number, keep_originals=app is not None) as update:
        for kind, name in names.items():
            merged.write(kind, update.draft(name))
        card_name = None if app else _share(update, published, ours, base_rows, options.name)
    return Export(
        release=published.release.number,
        folder=folder,
        tags=published.tags,
        merged=folder / names["merged"] if "merged" in names else None,
        onnx=folder / onnx if onnx else None,
        card=folder / card_name if card_name else None,
        files=sorted(update.names),
        kept=update.kept,
        next=then,
    )


def _exported_head(published: ServedHeads, tag: str) -> ExportedHead:
    stop.check()
    checkpoint = published.checkpoint(tag)
    calibrated = published.calibration(checkpoint)
    return ExportedHead(checkpoint.head, calibrated.table, calibrated.threshold, calibrated.cti, Moved.of(calibrated))


def _share(
    update: Update,
    published: ServedHeads,
    ours: Mapping[str, ExportedHead],
    base_rows: dict[str, Sequence[str]],
    name: str,
) -> str:
    """Write the extensions, their calibration file and the model card. Returns the card's name."""
    # The files describe today's manifest and base file.
    state = published.release.state.model_copy(update={"about": published.manifest.about, "base": published.base_id})
    oldest = min(published.base.architecture.extension_outputs)
    rows = dict(base_rows)
    for tag, own in ours.items():
        for file, content in extension_files(tag, own.head, own.table, state):
            update.draft(file).write_bytes(content)
        # A tag that has no file for the oldest client is served there by the base's own head.
        if oldest in state.extension_versions(tag):
            rows[tag] = calibration_row(tag, own.threshold, own.cti)
    update.draft("calibration.csv").write_bytes(calibration_file(rows))
    card_name = "README.md" if update.may_replace("README.md") else "MODEL_CARD.md"
    if card_name != "README.md":
        readme = update.folder / "README.md"
        log.warning("%s is not as export wrote it, so it stays, and the model card is %s", readme, card_name)
    text = card.render(published, name, update.names)
    update.draft(card_name).write_text(text, encoding="utf-8")
    return card_name


def _file_names(options: ExportOptions) -> dict[Kind, str]:
    """The files of the merged base, in all the forms that are asked for."""
    name = options.name
    if options.app:
        return {kind: path.format(name=name) for kind, path in options.app.files.items()}
    names: dict[Kind, str] = {}
    if options.merged:
        names |= {"merged": f"{name}.safetensors", "calibration": f"{name}-calibration.csv"}
        names |= {"tags": f"{name}-tags.csv", "val": f"{name}-val.csv"}
    if options.onnx:
        names |= {"onnx": "model.onnx", "labels": "model-labels.csv"}
    return names


def _check_spares_base(published: ServedHeads, folder: Path, names: Mapping[Kind, str]) -> None:
    """A link to the base may be replaced, unless the manifest names that link."""
    base = published.base.path
    for path in (folder / name for name in names.values()):
        if path.parent.resolve() / path.name in (base.parent.resolve() / base.name, base.resolve()):
            raise InputError(
                f"{path} would be replaced, and it is the manifest's base, which later runs need as it is. "
                "Copy it to another folder, and name the copy as the manifest's model. Nothing is trained again."
            )


def _calibration_input(folder: Path, names: Mapping[Kind, str], options: ExportOptions) -> Path | None:
    """An app keeps the thresholds of its own calibration file."""
    if options.app and "calibration" in names and not options.calibration:
        return apps_own(folder, names["calibration"])
    return options.calibration


def _without_csv_files(
    built_in: BuiltInTags, names: Mapping[Kind, str], options: ExportOptions, calibration: Path | None
) -> dict[Kind, str]:
    """Leave out the CSV files that the base has no use for, or that cannot be made. An app cannot do without them."""
    if built_in.in_file:
        return {kind: name for kind, name in names.items() if kind not in ("tags", "val", "calibration")}
    lacking = {kind: name for kind, name in names.items() if kind in built_in.lacking}
    if options.app and lacking:
        raise InputError(
            f"{options.app.title} needs {' and '.join(lacking.values())}, and the base's own "
            f"{' and '.join(built_in.lacking[kind] for kind in lacking)} cannot be found. They are in the data folder "
            "of RedRocket's repository: give that folder as --base-data."
        )
    losses = {kind: [f"{lacking[kind]} is not written"] if kind in lacking else [] for kind in ("tags", "val")}
    if not calibration and not options.app:
        losses["val"].append(f"calibration.csv gives the base's own tags a threshold of {UNCALIBRATED}")
    if "labels" in names or "wd_labels" in names:
        losses["tags"].append("the labels call all of the base's own tags general")
    built_in.warn_of_lacking({kind: ", and ".join(lost) for kind, lost in losses.items() if lost})
    return {kind: name for kind, name in names.items() if kind not in lacking}


def _base_rows(built_in: BuiltInTags, calibration: Path | None) -> dict[str, Sequence[str]]:
    """The rows of calibration.csv for the base's own tags."""
    if calibration:
        return {tag: (tag, f"{threshold:.4f}", cti) for tag, (threshold, cti) in read_calibration(calibration).items()}
    return {
        tag: calibration_row(tag, *chosen) for tag, facts in built_in.tags.items() if (chosen := facts.calibrated())
    }
