"""Finish the images' labels: from what the sources say, and the corrections."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jtp_dist.library.audit import Audits
from jtp_dist.library.catalog import Catalog, HashedListing, build_catalog, index_unknown
from jtp_dist.library.corrections import Corrections
from jtp_dist.library.path_index import PathIndex
from jtp_dist.library.tag_labels import labels_used, resolve_names
from jtp_dist.manifest.settings import Tag
from jtp_dist.manifest.values import suggestion
from jtp_dist.sources.listing import Example, Skipped, some_of
from jtp_dist.sources.relations import Relations
from jtp_dist.sources.text.net import cast_net
from jtp_dist.storage.documents import FrozenModel

ChooseTags = Callable[[Catalog, Relations], Sequence[Tag]]


class SourceCount(FrozenModel):
    kind: str
    root: Path
    images: int
    labelled: int = 0  # Format 1 did not count them.
    # If the source has shrunk since --allow-shrink was last given: its largest counts, so that small losses add up.
    most_images: int = 0
    most_labelled: int = 0


@dataclass(frozen=True, kw_only=True)
class Library:
    """All sources' images with their finished labels. It holds no object for each file."""

    catalog: Catalog
    relations: Relations
    image_at: PathIndex
    sources: list[SourceCount]
    skipped_by_source: list[Skipped]
    examples: list[Example]  # How a list of labels was split, for each kind of list in each source.
    # The tags that `predict` wrote, and that were taken out of the captions: by label and image, the release.
    written: Mapping[str, Mapping[str, int]]
    successors: Mapping[str, str]  # Today's hash of each answered image whose metadata was rewritten.
    correction_rows: int
    warnings: list[str]

    @property
    def skipped(self) -> dict[str, int]:
        return dict(sum(self.skipped_by_source, Counter[str]()))

    def path(self, image: int) -> Path:
        images = self.catalog.images
        return self.sources[images.sources[image]].root / images.path(image)


def label_images(
    sources: Sequence[HashedListing],
    written: Mapping[str, Mapping[str, int]],
    corrections: Corrections,
    audits: Audits,
    successors: Mapping[str, str],
    relations: Relations,
    choose_tags: ChooseTags,
) -> Library:
    """`choose_tags` returns all of the manifest's tags. It is a function because rules make tags of common labels."""
    listings = [source.listing for source in sources]
    correction_rows = len(corrections.rows)
    catalog = build_catalog(sources, relations)
    image_at = PathIndex((source.listing.root, source.paths(), source.hashes()) for source in sources)
    corrections = corrections.following(successors).located(image_at)

    # Rules count the corrected labels, under the spellings that the corrections have.
    answers = corrections.answers(catalog.images, image_at, (), relations.canonical)
    tags = choose_tags(replace(catalog, corrections=answers.by_tag), relations)
    names = [tag.name for tag in tags]
    resolve = resolve_names(tags, relations)
    answers = corrections.answers(catalog.images, image_at, names, resolve)
    audits = audits.following(successors, names, resolve)

    wanted = {label for tag in tags for labels in labels_used(tag, relations) for label in labels}
    for listing in listings:
        cast_net(listing, wanted, relations)
    unknown = index_unknown(sources, catalog.images, relations)

    warnings = [*relations.warnings, *(text for listing in listings for text in listing.warnings), *answers.warnings]
    if unlisted := sorted(answers.by_tag.keys() - set(names)):
        quoted = some_of([f'"{name}"' for name in unlisted])
        advice = suggestion(unlisted[0], names) or '. To train such a tag, list it under "tags".'
        warnings.append(f"{corrections.path} corrects {quoted}, which the manifest does not train{advice}")
    return Library(
        catalog=replace(catalog, unknown=unknown, corrections=answers.by_tag, audits=audits),
        relations=relations,
        image_at=image_at,
        sources=list(map(_count, sources)),
        skipped_by_source=[listing.skipped for listing in listings],
        examples=[example for listing in listings for example in listing.examples],
        written=written,
        successors=successors,
        correction_rows=correction_rows,
        warnings=warnings,
    )


def _count(source: HashedListing) -> SourceCount:
    listing = source.listing
    labelled = sum(entry.labels is not None for entry in listing.entries)
    return SourceCount(kind=listing.kind, root=listing.root, images=int(source.files.found.sum()), labelled=labelled)
