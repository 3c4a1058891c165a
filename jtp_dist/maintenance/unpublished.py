"""Today's manifest beside a release, which has the settings of the run that published it."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.sources.listing import some_of
from jtp_dist.stages.changes import training_settings
from jtp_dist.workspace.releases import ReleaseState, StoredRelease, listed_tags

log = logging.getLogger(__name__)


def with_todays_thresholds(manifest: Manifest, release: StoredRelease) -> StoredRelease:
    """The release as a run would publish it with the manifest's `threshold` and `min_precision`, which train nothing.

    A tag that has neither keeps the release's, which may come from that run's `--set`.
    """
    listed = dict(release.state.listed)
    decisions = dict(release.state.tags)
    changed = []
    for name, tag in listed_tags(manifest, release).items():
        if name in decisions and (tag.threshold or tag.min_precision):
            settings = listed[name].model_copy(update=tag.model_dump(include={"threshold", "min_precision"}))
            if settings != listed[name]:
                changed.append(name)
                listed[name] = settings
                decisions[name] = decisions[name].model_copy(update={"weak": False})
    if changed:
        log.info("using the manifest's threshold or min_precision, not the release's, for %s", some_of(changed))
    return replace(release, state=release.state.model_copy(update={"listed": listed, "tags": decisions}))


def warn_of_unpublished(manifest: Manifest, release: StoredRelease) -> None:
    """Name the settings that only a run would apply, so that a reader of the release ignores none silently."""
    state = release.state
    tags = listed_tags(manifest, release)
    differences = []
    if manifest.cache.max_seqlen != state.max_seqlen:
        differences.append(f"cache.max_seqlen ({state.max_seqlen} in the release)")
    if manifest.about != state.about:
        differences.append("about")
    if other_tags := sorted(tags.keys() ^ state.listed.keys()):
        differences.append(f"tags ({some_of(other_tags)})")
    by_key: dict[str, list[str]] = {}
    for name, tag in tags.items():
        for key in _other_settings(tag, state) if name in state.listed else ():
            if key in tag.model_fields_set:  # Another key's value may come from the run's --set, or from a table.
                by_key.setdefault(key, []).append(name)
    differences += [f"{key} ({some_of(names)})" for key, names in by_key.items()]
    if differences:
        log.warning(
            "release %d is used with its own settings. The manifest's take effect with the next run, and differ in: %s",
            release.number,
            "; ".join(differences),
        )


def _other_settings(tag: Tag, state: ReleaseState) -> Iterator[str]:
    """The keys that the tag's head was published or trained with another value of."""
    for key, published in state.listed[tag.name]:
        # A plan adds to a rule's `implies` what the table of implications says.
        is_completed = key == "implies" and tag.name in state.by_rule and set(tag.implies) <= set(published)
        if key != "built_in" and not is_completed and getattr(tag, key) != published:
            yield key
    decision = state.tags.get(tag.name)
    if decision is None or decision.head is None:
        return
    if tag.pin != decision.pinned:
        yield "pin"
    elif not tag.pin and decision.trained_with is not None:
        then, now = decision.trained_with, training_settings(tag)
        yield from (key for key in then | now if then.get(key) != now.get(key))
