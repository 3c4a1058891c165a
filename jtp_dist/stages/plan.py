"""The first stage: freeze the images, the splits, and which part does what. It imports no torch."""

import difflib
import logging
import math
import time
from collections.abc import Sequence

import numpy as np

from jtp_dist.data.hashes import hash_file
from jtp_dist.data.split import Splitter, TagSplits
from jtp_dist.features.costs import balance, cache_bytes, extraction_costs, patch_counts
from jtp_dist.features.store import FeatureStore
from jtp_dist.manifest.chosen_tags import choose_tags
from jtp_dist.manifest.recipes import recipes_of
from jtp_dist.manifest.settings import Manifest, Recipe, Tag
from jtp_dist.manifest.values import suggestion
from jtp_dist.model.base import Base
from jtp_dist.model.locate import BaseId, choose_base, identify
from jtp_dist.runtime import logs, stop
from jtp_dist.stages import checks
from jtp_dist.stages.changes import LabelComparison, training_settings
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.refresh import PlanOptions, Refresh
from jtp_dist.storage import files
from jtp_dist.training.task import epoch_counts
from jtp_dist.workspace.bases import last_base
from jtp_dist.workspace.keys import feature_key, tag_inputs
from jtp_dist.workspace.library import Library, open_workspace, read_library
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import (
    Counts,
    ExportSettings,
    Plan,
    PlanFolder,
    PlannedTag,
    PlanningRecord,
    Selection,
    content_id,
    encode_numbers,
)
from jtp_dist.workspace.releases import StoredRelease

log = logging.getLogger(__name__)

_SOLVE_COST = 0.5  # Of stepping on each image once.
_CANDIDATE_COST = 0.5  # Of the first one's, since they share each read of the features.


def plan(manifest: Manifest, parts: int, options: PlanOptions) -> OpenedPlan:
    began = time.monotonic()
    tags = choose_tags(manifest, options.tags)
    workspace = open_workspace(manifest)
    max_seqlen = manifest.cache.max_seqlen
    with logs.collected() as about_the_base:
        base = choose_base(manifest.model, workspace.root, last_base(workspace))
    checks.check_implications(manifest.tags, base)
    base_id = identify(base, workspace.hashes)
    features = feature_key(base_id.trunk, base.trunk_heads, base_id.preprocessing(max_seqlen), manifest.cache.tag)
    library = read_library(manifest, tags)
    patches = patch_counts(library.catalog.shapes, max_seqlen)
    splitter = Splitter(library.catalog, library.relations)
    splits = {tag.name: splitter.split(tag) for tag in sorted(tags, key=lambda tag: tag.seed)}
    stop.check()

    with workspace.locked(), workspace.cache_locked(), logs.collected() as warnings:
        for warning in library.warnings:
            log.warning("%s", warning)
        release = StoredRelease.current(workspace)
        released = release.state.sources if release and not options.allow_shrink else []
        sources = checks.check_shrinking(library.sources, released, options.accept_labels)
        replaced = FeatureStore(workspace.features(features)).shards() if options.rebuild_cache else []
        store = FeatureStore(workspace.features(features), replaced)
        drafted = [_plan_tag(tag, splits[tag.name], patches, base, base_id, features, options.force) for tag in tags]
        drafted = Refresh(release, base_id, LabelComparison(library.catalog, store.rejected), options).decide(
            drafted, splits
        )
        wanted = [planned.tag.name for planned in drafted if planned.action != "refuse" and not planned.tag.pin]
        selection, used = _select(library, {name: splits[name] for name in wanted}, release)
        absent = set(store.missing(selection.images)) | (store.rejected.keys() if options.rebuild_cache else set())
        missing = np.flatnonzero([image in absent for image in selection.images])
        assigned = balance(extraction_costs(patches[used[missing]], base.sizes.width), parts)
        cached, content = sum(image in store for image in selection.images), selection.dumps()
        frozen = Plan(
            parts=parts,
            base=base_id,
            max_seqlen=max_seqlen,
            bits=manifest.cache.bits,
            feature_key=features,
            about=manifest.about,
            sources=sources,
            selection=content_id(content),
            listed={tag.name: _export_settings(tag, base) for tag in manifest.tags},
            tags=_assign(drafted, parts),
            extract=[encode_numbers(missing[assigned == part]) for part in range(parts)],
            replaced_shards=replaced,
            total=len(used),
            cached=cached,
            rejected=len(used) - cached - len(missing),
            disk_bytes=cache_bytes(patches[used[missing]], base.sizes),
            removed=_removed(manifest, release, base_id, wanted),
        )
        checks.check_disk(workspace, frozen.disk_bytes)
        planning = PlanningRecord(
            sequence=workspace.next_sequence(release.state.last_sequence if release else 0),
            time=time.time(),
            seconds=round(time.monotonic() - began, 3),
            skipped=library.skipped,
            warnings=about_the_base + warnings,
        )
        return OpenedPlan(manifest, _freeze(workspace, frozen, content, planning), frozen)


def _removed(manifest: Manifest, release: StoredRelease | None, base: BaseId, trained: Sequence[str]) -> list[str]:
    """Name the heads that will stop being served, since a slip in a tag's name is enough for that."""
    if release is None:
        return []
    listed = [tag.name for tag in manifest.tags]
    kept = set(listed if release.state.base.key == base.key else trained)
    removed = [name for name in release.state.heads if name not in kept]
    new = [name for name in listed if name not in release.state.listed]
    for name in removed:
        if name in listed:
            log.warning("%s will no longer be served: its head is for the earlier base", name)
        else:
            slip = "".join(f'. Is "{close}" a slip for it?' for close in difflib.get_close_matches(name, new, n=1))
            log.warning("%s will no longer be served: the manifest does not list it%s", name, slip)
    return removed


def _export_settings(tag: Tag, base: Base) -> ExportSettings:
    return ExportSettings(**tag.model_dump(include=set(ExportSettings.model_fields)), built_in=tag.name in base.labels)


def _plan_tag(
    tag: Tag, split: TagSplits, patches: np.ndarray, base: Base, base_id: BaseId, features: str, force: bool
) -> PlannedTag:
    recipes = recipes_of(tag)
    start_files, no_start = _starts(recipes, base)
    train, validation, test = (Counts(positive=len(yes), negative=len(no)) for yes, no in split.splits)
    why = no_start or checks.refusal(tag, split, train, validation, force)
    starts = [start_files.get(str(recipe.init_from_file)) for recipe in recipes]
    positives, negatives = split.library
    return PlannedTag(
        tag_settings=tag.model_dump() | {"candidates": None if tag.candidates is None else []},
        recipe_settings=[recipe.model_dump() for recipe in recipes],
        start_files=start_files,
        inputs=tag_inputs(tag, recipes, starts, features, base_id.pool, split.digest),
        action="refuse" if why else "train",
        why=why,
        cost=_training_cost(tag, recipes, train, int(sum(patches[images].sum() for images in split.splits[0]))),
        train=train,
        validation=validation,
        test=test,
        prevalence=split.prevalence,
        trained_with=training_settings(tag),
        curated=split.curated,
        library=Counts.at(tag.prevalence, positives)
        if tag.prevalence
        else Counts(positive=positives, negative=negatives),
        warnings=split.warnings + checks.built_in_warning(tag, base),
    )


def _training_cost(tag: Tag, recipes: Sequence[Recipe], train: Counts, patches: int) -> int:
    """The patches that training reads at most, given those of the training images. A solve reads them all once."""
    epoch = epoch_counts(tag, train, least=0)
    images = epoch.positive + epoch.negative
    step = tag.batch * tag.accumulate
    stepped = sorted(
        min(r.max_epochs * images, max(r.max_steps * step, images) if r.max_steps else math.inf) for r in recipes
    )
    in_steps = stepped[-1] + _CANDIDATE_COST * sum(stepped[:-1])
    return int(
        patches * (in_steps / max(train.positive + train.negative, 1) + _SOLVE_COST * sum(r.solve for r in recipes))
    )


def _starts(recipes: Sequence[Recipe], base: Base) -> tuple[dict[str, str], str | None]:
    """The hashes of the files that the recipes start from, and what is wrong with a start, if anything is."""
    hashes = {}
    for recipe in recipes:
        if (name := recipe.init_from_tag) and name not in base.labels:
            return {}, f'init_from_tag: the base has no tag "{name}"{suggestion(name, base.labels)}'
        if path := recipe.init_from_file:
            try:
                hashes[str(path)] = hash_file(path)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
                return {}, f"init_from_file: cannot read {path}: {error.strerror}"
    return hashes, None


def _assign(tags: list[PlannedTag], parts: int) -> dict[str, PlannedTag]:
    trained = [planned for planned in tags if planned.action == "train"]
    assigned = balance(np.array([planned.cost for planned in trained]), parts).tolist()
    tags = tags + [planned.model_copy(update={"part": part}) for planned, part in zip(trained, assigned, strict=True)]
    return {planned.tag.name: planned for planned in tags}


def _select(
    library: Library, splits: dict[str, TagSplits], release: StoredRelease | None
) -> tuple[Selection, np.ndarray]:
    """The images that some tag uses, and their numbers in the catalog."""
    catalog = library.catalog
    wanted = np.zeros(len(catalog.hashes), bool)
    for images in (images for split in splits.values() for side in split.splits for images in side):
        wanted[images] = True
    used, numbers, published = np.flatnonzero(wanted), np.cumsum(wanted) - 1, release.paths if release else {}
    others = [image for image in np.flatnonzero(~wanted).tolist() if catalog.hashes[image] in published]
    selection = Selection(
        images=[catalog.hashes[image] for image in used],
        sources=[catalog.places[image][0] for image in used],
        paths=[catalog.places[image][1] for image in used],
        splits={
            name: [(encode_numbers(numbers[yes]), encode_numbers(numbers[no])) for yes, no in s.splits]
            for name, s in splits.items()
        },
        unfair={name: encode_numbers(numbers[s.unfair]) for name, s in splits.items() if len(s.unfair)},
        published={catalog.hashes[image]: catalog.places[image] for image in others},
    )
    return selection, used


def _freeze(workspace: Workspace, frozen: Plan, selection: bytes, planning: PlanningRecord) -> PlanFolder:
    content = frozen.dumps()
    folder = PlanFolder(workspace.plan(content_id(content)))
    workspace.register_with_cache()
    if folder.release is not None:  # The same work as on an earlier night, whose records are not tonight's.
        files.remove(folder.path / "parts")
    planning.write(folder.planning)
    for path, wanted in ((workspace.selection(frozen.selection), selection), (folder.plan, content)):
        if not path.exists() or files.read_bytes(path) != wanted:
            files.write_bytes(path, wanted)
    return folder
