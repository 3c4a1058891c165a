"""Apply a manifest's rules to today's labels. docs/manifest.md describes them."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jtp_dist.errors import InputError
from jtp_dist.library.catalog import Catalog, union, without
from jtp_dist.library.tag_labels import Corrected, own_labels
from jtp_dist.manifest.settings import MAX_TAGS, Manifest, Tag, TagRule
from jtp_dist.model.base import Base
from jtp_dist.sources.categories import read_categories
from jtp_dist.sources.labels import normalise
from jtp_dist.sources.relations import Relations
from jtp_dist.stages.checks import RATIOS
from jtp_dist.workspace.releases import StoredRelease

log = logging.getLogger(__name__)

_STAYS_ABOVE = 0.8  # Of min_images. A tag near the line must not come and go from night to night.
_MOST_NAMED = 3


@dataclass
class RuledTags:
    tags: list[Tag] = field(default_factory=list)  # In the order of their names.
    min_images: dict[str, int] = field(default_factory=dict)  # Of each tag's rule.
    # Those of `tags` that have a head and too few images, each with the reason. They leave unless their labels broke.
    fallen: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)  # The other tags that rules chose last time, and not today.


def apply_rules(
    manifest: Manifest, catalog: Catalog, relations: Relations, base: Base, release: StoredRelease | None
) -> RuledTags:
    before = release.state.by_rule if release else {}
    trained = {name for name, tag in release.state.tags.items() if tag.head or tag.held} if release else set()
    named = {label for tag in manifest.tags for label in own_labels(tag, relations)}
    counts = _label_counts(catalog, relations) if manifest.rules else {}
    built_in = {normalise(name): name for name in sorted(base.labels, key=lambda name: name == normalise(name))}
    least = min((rule.min_images for rule in manifest.rules), default=0)
    candidates = {label for label, count in counts.items() if count >= least} | set(map(normalise, before))
    _check_size(manifest, {label: counts.get(label, 0) for label in candidates - named}, built_in)
    categories = read_categories(manifest.categories, candidates) if manifest.rules else {}
    ruled = RuledTags()
    labelled = np.any(catalog.labelled, 0)
    too_common = []
    unnameable = []
    used = set()
    for label in sorted(candidates - named):
        name = built_in.get(label, label)
        count = counts.get(label, 0)
        fitting = [rule for rule in manifest.rules if rule.fits(label, label in built_in)]
        # A tag keeps the rule that chose it, unless that rule's line has been raised since.
        kept = [rule for rule in fitting if name in trained and rule.min_images <= before.get(name, 0)][:1]
        rule = next((r for r in fitting if count >= r.min_images * (_STAYS_ABOVE if r in kept else 1)), None)
        if rule is None and kept:
            rule = kept[0]
            ruled.fallen[name] = (
                f"it has {count:,} images, under {_STAYS_ABOVE:.0%} of min_images ({rule.min_images:,})"
            )
        if rule is None:
            if name in before and fitting:
                ruled.left[name] = f"it has {count:,} images, under min_images ({min(r.min_images for r in fitting):,})"
            continue
        if name not in trained and _is_too_common(label, rule, catalog, labelled):
            too_common.append(name)
            continue
        try:
            tag = rule.tag(name)
        except ValueError:
            unnameable.append(name)
            continue
        if label in categories and "category" not in rule.model_fields_set:
            tag = tag.model_copy(update={"category": categories[label]})
        ruled.tags.append(tag)
        ruled.min_images[name] = rule.min_images
        used.add(id(rule))
    ruled.tags = _with_implications(ruled.tags, manifest.tags, relations, base)
    listed = ruled.min_images.keys() | {tag.name for tag in manifest.tags}
    ruled.left = {name: ruled.left.get(name, "no rule takes it now") for name in before if name not in listed}
    if too_common:
        log.info("rules pass over labels that too few images lack: %s", ", ".join(too_common))
    if unnameable:
        examples = ", ".join(map(ascii, unnameable[:_MOST_NAMED]))
        log.warning(
            "%d labels that fit a rule cannot be tags, for a backslash or a control character: %s. Exclude them, "
            'or name a tag with "positive"',
            *(len(unnameable), examples),
        )
    for rule in (rule for rule in manifest.rules if id(rule) not in used):
        problem = f'the rule for "{", ".join(rule.match)}" takes no label: {_why_none(rule, counts, built_in)}'
        if not listed:
            raise InputError(f"there is no tag to train, since {problem}.")
        log.warning("%s", problem)
    return ruled


def _check_size(manifest: Manifest, counts: Mapping[str, int], built_in: Mapping[str, str]) -> None:
    """Refuse rules that make too many tags, before any is made."""
    room = MAX_TAGS - len(manifest.tags)
    if len(counts) <= room:
        return
    taken = [
        count
        for label, count in counts.items()
        if any(count >= rule.min_images and rule.fits(label, label in built_in) for rule in manifest.rules)
    ]
    if len(taken) > room:
        raise InputError(
            f"the rules take {len(taken):,} labels, and a manifest has at most {MAX_TAGS:,} tags. "
            f'Raise min_images to {sorted(taken, reverse=True)[room] + 1:,} or more, or narrow "match".'
        )


def _with_implications(tags: list[Tag], named: Sequence[Tag], relations: Relations, base: Base) -> list[Tag]:
    """Add to each tag the nearest of the labels that it implies which a client has as tags, ours or the base's."""
    spellings = [*base.labels, *(tag.name for tag in (*named, *tags))]
    names = {relations.canonical(normalise(name)): name for name in spellings}
    names |= {name: name for name in spellings if name in names}
    implies = {name: set(implied) for name, implied in base.implications.items()}
    for tag in (*named, *tags):
        implies.setdefault(tag.name, set()).update(tag.implies)

    def beyond(label: str) -> list[str]:
        return [] if label in names else relations.implied_by(label)

    completed = []
    for tag in tags:
        nearest = {names[own] for own in _reached(relations.implied_by(normalise(tag.name)), beyond) if own in names}
        # The base or the manifest may have an implication the other way, and a cycle crashes the clients.
        added = {name for name in nearest if tag.name not in _reached([name], lambda own: implies.get(own, ()))}
        implies[tag.name] |= added
        completed.append(tag.model_copy(update={"implies": (*tag.implies, *sorted(added.difference(tag.implies)))}))
    return completed


def _reached(starts: Iterable[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    reached = set()
    waiting = list(starts)
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += following(name)
    return reached


def _is_too_common(label: str, rule: TagRule, catalog: Catalog, labelled: np.ndarray) -> bool:
    """Whether the label has too few negatives, as a trigger word has. Its tag would be refused every night."""
    positives = np.count_nonzero(labelled[catalog.having.any_of([label])])
    negatives = np.count_nonzero(labelled) - positives
    lifted = rule.force or "negatives_per_positive" in rule.model_fields_set
    return bool(positives > RATIOS[1] * negatives and not (lifted and negatives))


def _label_counts(catalog: Catalog, relations: Relations) -> dict[str, int]:
    """The images with each label, as the corrections leave them."""
    # A label with a space stands for the folder of a named tag.
    counts = {label: count for label, count in catalog.having.counts().items() if " " not in label}
    corrected: dict[str, np.ndarray] = {}
    for name in catalog.corrections:
        label = relations.canonical(normalise(name))
        answers = Corrected.of(name, catalog)
        positives = corrected.get(label, catalog.having.any_of([label]))
        corrected[label] = union(without(positives, answers.images), answers.positives)
    return counts | {label: len(positives) for label, positives in corrected.items()}


def _why_none(rule: TagRule, counts: Mapping[str, int], built_in: Mapping[str, str]) -> str:
    matching = {label: count for label, count in counts.items() if rule.fits(label, built_in=False)}
    allowed = {label: count for label, count in matching.items() if rule.built_in or label not in built_in}
    if not matching:
        return "no label matches it"
    if not allowed:
        return 'the base has every label that matches it. Set "built_in: true" to train those'
    commonest = max(allowed, key=allowed.__getitem__)
    if allowed[commonest] >= rule.min_images:
        return "its labels all belong to named tags or earlier rules, or too few images lack them"
    return f'its commonest label, "{commonest}", has {allowed[commonest]:,} images. Lower min_images'
