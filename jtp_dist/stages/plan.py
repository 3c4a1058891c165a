"""The first stage: freeze the images, the splits, and which part does what. It imports no torch."""

import difflib
import logging
import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from jtp_dist.features.costs import balance, extraction_costs, patch_counts
from jtp_dist.features.store import FeatureStore
from jtp_dist.library.catalog import Catalog, among
from jtp_dist.library.hashes import ShareOut, hash_file
from jtp_dist.library.image_table import ImageTable, hex_hashes, raw_hashes
from jtp_dist.library.labelling import Library
from jtp_dist.library.split import Splitter, TagSplits
from jtp_dist.manifest.chosen_tags import choose_tags
from jtp_dist.manifest.recipes import recipes_of
from jtp_dist.manifest.settings import Manifest, Recipe, Tag
from jtp_dist.manifest.values import suggestion
from jtp_dist.model.base import Base
from jtp_dist.model.locate import BaseId, choose_base, identify
from jtp_dist.runtime import logs, stop
from jtp_dist.sources.relations import Relations
from jtp_dist.stages import checks
from jtp_dist.stages.changes import LabelComparison, training_settings
from jtp_dist.stages.opened_plan import OpenedPlan
from jtp_dist.stages.refresh import PlanOptions, Refresh
from jtp_dist.stages.rules import RuledTags, apply_rules
from jtp_dist.storage import files
from jtp_dist.storage.arrays import content_id
from jtp_dist.storage.documents import digest
from jtp_dist.training.task import draw_size, epoch_counts
from jtp_dist.workspace.checkpoints import IncompleteLabels
from jtp_dist.workspace.keys import feature_key, tag_inputs
from jtp_dist.workspace.library import open_workspace, read_and_choose_tags
from jtp_dist.workspace.local import LocalSettings
from jtp_dist.workspace.paths import Workspace
from jtp_dist.workspace.plans import (
    Counts,
    ExportSettings,
    Plan,
    PlanFolder,
    PlannedTag,
    PlanningRecord,
    encode_numbers,
)
from jtp_dist.workspace.releases import StoredRelease, last_base
from jtp_dist.workspace.selections import MARKS, Selection

log = logging.getLogger(__name__)

_SOLVE_COST = 0.65  # Of stepping on each drawn image once.
_CANDIDATE_COST = 0.5  # Of the first one's, since they share each read of the features.


def plan(
    manifest: Manifest,
    parts: int,
    options: PlanOptions,
    share_out: ShareOut | None = None,
    on_library: Callable[[Library], None] | None = None,
) -> OpenedPlan:
    began = time.monotonic()
    checks.check_chosen_tags(manifest, options.tags)
    workspace = open_workspace(manifest)
    cache = manifest.cache
    with logs.collected() as early_warnings:
        base = choose_base(manifest.model, workspace.root, last_base(workspace))
        checks.check_implications({tag.name: tag.implies for tag in manifest.tags}, base.implications)
        base_id = identify(base, workspace.hashes)
        library, ruled = _read(manifest, base, share_out)
    if on_library:
        on_library(library)
    every_tag = [*manifest.tags, *ruled.tags]
    checks.check_implications({tag.name: tag.implies for tag in every_tag}, base.implications)
    tags = choose_tags(every_tag, options.tags)
    features = feature_key(base_id.trunk, base.trunk_heads, base_id.preprocessing(cache.max_seqlen), cache.tag)
    patches = _patches(library.catalog.shapes, cache.max_seqlen)
    splits = _split(tags, library)
    drafted = [
        _plan_tag(tag, splits[tag.name], patches, base, base_id, features, cache.bits, options.force) for tag in tags
    ]

    with workspace.locked(), workspace.cache_locked(), logs.collected() as warnings:
        for warning in library.warnings:
            log.warning("%s", warning)
        release = StoredRelease.current(workspace)
        released = release.state.sources if release and not options.allow_shrink else []
        sources = checks.check_shrinking(library.sources, released, options.accept_labels)
        if release and not options.allow_shrink:
            checks.check_corrections(manifest.corrections, library.correction_rows, release.state.correction_rows)
        replaced = FeatureStore(workspace.features(features)).shards() if options.rebuild_cache else []
        store = FeatureStore(workspace.features(features), replaced, cache.bits)
        refresh = Refresh(release, base_id, LabelComparison(library.catalog, store.left_out), options)
        if len(late := np.flatnonzero(_mask(library.catalog.images, store.recovered))):
            drafted = [_with_late_images(own, splits[own.tag.name], late, library.catalog.images) for own in drafted]
        decided = refresh.decide(drafted, splits, ruled.fallen)
        left = ruled.left | {name: why for name, why in ruled.fallen.items() if name in splits and name not in decided}
        listed = {tag.name: _export_settings(tag, base) for tag in every_tag if tag.name not in left}
        wanted = [tag for tag in tags if tag.name in decided and decided[tag.name].action != "refuse" and not tag.pin]
        if release and release.state.base.key == base_id.key and release.state.max_seqlen != cache.max_seqlen:
            kept = (release.state.served.keys() & listed.keys()) - {tag.name for tag in wanted}
            checks.check_resolution(sorted(kept), decided, release.state.max_seqlen)
        selection, used = _select(library.catalog.images, wanted, splits, release)
        del splits  # They are the largest thing that a plan holds.
        cached = store.has(selection.used.hashes)
        rejected = _mask(selection.used, () if options.rebuild_cache else store.rejected) & ~cached
        missing = np.flatnonzero(~cached & ~rejected)
        new_patches = patches[used][missing]
        assigned = balance(extraction_costs(new_patches, base.sizes.width), parts)
        content = selection.dumps()
        frozen = Plan(
            parts=parts,
            base=base_id,
            max_seqlen=cache.max_seqlen,
            bits=cache.bits,
            feature_key=features,
            about=manifest.about,
            sources=sources,
            correction_rows=library.correction_rows,
            selection=content_id(content),
            listed=listed,
            by_rule={name: least for name, least in ruled.min_images.items() if name in listed},
            tags=_assign(decided, parts),
            extract=[encode_numbers(missing[assigned == part]) for part in range(parts)],
            replaced_shards=replaced,
            total=len(cached),
            cached=int(cached.sum()),
            rejected=int(rejected.sum()),
            disk_bytes=checks.check_disk(workspace, new_patches, base.sizes, cache.bits),
            removed=_removed(listed, left, release, base_id, [tag.name for tag in wanted]),
            joined=[name for name in ruled.min_images if not release or name not in release.state.listed],
            left=left,
        )
        planning = PlanningRecord(
            sequence=workspace.next_sequence(release.state.last_sequence if release else 0),
            time=time.time(),
            seconds=round(time.monotonic() - began, 3),
            skipped=library.skipped,
            examples=library.examples,
            written=sum(map(len, library.written.values())),
            corrections=sum(len(answers) for name, answers in library.catalog.corrections.items() if name in listed),
            sets_bits="bits" in cache.model_fields_set,
            warnings=early_warnings + warnings,
        )
        return OpenedPlan(LocalSettings.of(manifest), _freeze(workspace, frozen, content, planning), frozen)


def _read(manifest: Manifest, base: Base, share_out: ShareOut | None) -> tuple[Library, RuledTags]:
    ruled = RuledTags()

    def choose(catalog: Catalog, relations: Relations) -> list[Tag]:
        nonlocal ruled
        ruled = apply_rules(manifest, catalog, relations, base, StoredRelease.current(Workspace.of(manifest)))
        return [*manifest.tags, *ruled.tags]

    return read_and_choose_tags(manifest, choose, share_out), ruled


def _patches(shapes: np.ndarray, max_seqlen: int) -> np.ndarray:
    _, first, inverse = np.unique(shapes.view(np.int64).ravel(), return_index=True, return_inverse=True)
    return patch_counts(shapes[first].tolist(), max_seqlen)[inverse]


def _split(tags: Sequence[Tag], library: Library) -> dict[str, TagSplits]:
    splitter = Splitter(library.catalog, library.relations)
    splits = {}
    for tag in sorted(tags, key=lambda tag: tag.seed):
        stop.check()
        splits[tag.name] = splitter.split(tag)
    return splits


def _removed(
    listed: Collection[str],
    left: Mapping[str, str],
    release: StoredRelease | None,
    base: BaseId,
    trained: Sequence[str],
) -> list[str]:
    """Name the heads that will stop being served, since a slip in a tag's name is enough for that."""
    if release is None:
        return []
    kept = set(listed if release.state.base.key == base.key else trained)
    removed = [name for name in release.state.served if name not in kept]
    new = [name for name in listed if name not in release.state.listed]
    for name in removed:
        if name in listed:
            log.warning("%s will no longer be served: its head is for the earlier base", name)
        elif name in left:
            log.warning("%s will no longer be served: %s", name, left[name])
        else:
            slip = "".join(f'. Is "{close}" a slip for it?' for close in difflib.get_close_matches(name, new, n=1))
            log.warning("%s will no longer be served: the manifest does not list it%s", name, slip)
    return removed


def _export_settings(tag: Tag, base: Base) -> ExportSettings:
    return ExportSettings(**tag.model_dump(include=set(ExportSettings.model_fields)), built_in=tag.name in base.labels)


def _plan_tag(
    tag: Tag, split: TagSplits, patches: np.ndarray, base: Base, base_id: BaseId, features: str, bits: int, force: bool
) -> PlannedTag:
    recipes = recipes_of(tag)
    start_files, no_start = _starts(recipes, base)
    train, validation, test = (Counts(positive=len(yes), negative=len(no)) for yes, no in split.splits)
    why = no_start or checks.refusal(tag, split, train, validation, force)
    starts = [start_files.get(str(recipe.init_from_file)) for recipe in recipes]
    positives, negatives = split.library
    library = Counts(positive=positives, negative=negatives)
    gaps = split.gaps
    incomplete = gaps and IncompleteLabels(sources=gaps.sources, library=library, audit=gaps.audit)
    absent = digest(gaps.complete_sources, gaps.audit, split.curated) if gaps else ""
    return PlannedTag(
        tag_settings=tag.model_dump() | {"candidates": None if tag.candidates is None else []},
        recipe_settings=[recipe.model_dump() for recipe in recipes],
        start_files=start_files,
        inputs=tag_inputs(tag, recipes, starts, features, base_id.pool, split.digest, bits, absent),
        action="refuse" if why else "train",
        why=why,
        cost=_training_cost(tag, recipes, train, int(sum(patches[images].sum() for images in split.splits[0]))),
        train=train,
        validation=validation,
        test=test,
        prevalence=split.prevalence,
        trained_with=training_settings(tag),
        curated=split.curated,
        library=Counts.at(tag.prevalence, positives) if tag.prevalence else library,
        incomplete=incomplete,
        warnings=split.warnings + checks.built_in_warning(tag, base) + checks.setting_warnings(tag, validation),
    )


def _with_late_images(planned: PlannedTag, split: TagSplits, late: np.ndarray, images: ImageTable) -> PlannedTag:
    """An image that was once rejected or oversized was in the split all along, but to the head it is a new one."""
    own = late[np.any([among(late, numbers) for pair in split.splits for numbers in pair], 0)]
    if not len(own):
        return planned
    inputs = planned.inputs.model_copy(update={"images": digest(split.digest, hex_hashes(images.hashes[own]))})
    return planned.model_copy(update={"inputs": inputs})


def _training_cost(tag: Tag, recipes: Sequence[Recipe], train: Counts, patches: int) -> int:
    """The patches that training reads at most, given those of the training images."""
    epoch = epoch_counts(tag, train, least=0)
    images = epoch.positive + epoch.negative
    step = tag.batch * tag.accumulate
    stepped = sorted(
        min(r.max_epochs * images, max(r.max_steps * step, images) if r.max_steps else math.inf) for r in recipes
    )
    in_steps = stepped[-1] + _CANDIDATE_COST * sum(stepped[:-1])
    drawn = train.positive + min(train.negative, draw_size(train.positive))
    in_solves = _SOLVE_COST * drawn * sum(recipe.solve and not recipe.starts_even for recipe in recipes)
    return int(patches * (in_steps + max(in_solves, 1)) / max(train.positive + train.negative, 1))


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


def _assign(tags: dict[str, PlannedTag], parts: int) -> dict[str, PlannedTag]:
    trained = [name for name, planned in tags.items() if planned.action == "train"]
    assigned = balance(np.array([tags[name].cost for name in trained]), parts).tolist()
    return tags | {name: tags[name].model_copy(update={"part": k}) for name, k in zip(trained, assigned, strict=True)}


def _mask(images: ImageTable, hashes: Collection[str]) -> np.ndarray:
    numbers = images.search.numbers(raw_hashes(hashes))
    mask = np.zeros(len(images), bool)
    mask[numbers[numbers >= 0]] = True
    return mask


def _select(
    images: ImageTable, tags: Sequence[Tag], splits: Mapping[str, TagSplits], release: StoredRelease | None
) -> tuple[Selection, np.ndarray]:
    """The images that these tags use, and their mask over the catalog."""
    lists = []
    for split in (splits[tag.name] for tag in tags):
        lists += [*(own for pair in split.splits for own in pair), *(getattr(split, mark) for mark in MARKS)]
    used = np.zeros(len(images), bool)
    for own in lists:
        used[own] = True
    numbers = used.cumsum(dtype=np.int32) - 1
    published = _mask(images, release.paths if release else ()) & ~used
    seed = statistics.mode([tag.seed for tag in tags] or [0])
    names = [tag.name for tag in tags]
    return Selection.of(images.where(used), images.where(published), names, map(numbers.take, lists), seed), used


def _freeze(workspace: Workspace, frozen: Plan, selection: bytes, planning: PlanningRecord) -> PlanFolder:
    content = frozen.dumps()
    folder = PlanFolder(workspace.plan(content_id(content)))
    workspace.register_with_cache()
    if folder.release is not None:  # The same work as on an earlier night, whose records are not tonight's.
        files.remove(folder.path / "parts")
    planning.write(folder.planning)
    _store(workspace.selection(frozen.selection), selection)
    for part in range(frozen.parts if frozen.parts > 1 else 0):
        _store(folder.share(part), frozen.share_of(part).dumps())
    _store(folder.plan, content)
    return folder


def _store(path: Path, content: bytes) -> None:
    if not path.exists() or files.read_bytes(path) != content:
        files.write_bytes(path, content)
