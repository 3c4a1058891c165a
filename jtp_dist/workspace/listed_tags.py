"""A manifest's tags for commands that read no sources first, and so cannot apply its rules to today's labels."""

from jtp_dist.manifest.settings import Manifest, Tag
from jtp_dist.sources.labels import normalise
from jtp_dist.workspace.releases import StoredRelease


def listed_tags(manifest: Manifest, release: StoredRelease | None) -> dict[str, Tag]:
    """The named tags, and those of the release that a rule chose and still takes, each with today's settings."""
    tags = {tag.name: tag for tag in manifest.tags}
    if release is None:
        return tags
    for name, min_images in release.state.by_rule.items():
        fitting = [rule for rule in manifest.rules if rule.fits(normalise(name), release.state.listed[name].built_in)]
        if fitting and name not in tags:
            tags[name] = next((rule for rule in fitting if rule.min_images <= min_images), fitting[0]).tag(name)
    return tags
