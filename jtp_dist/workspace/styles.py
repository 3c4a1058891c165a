"""Keep the first guess of each source's style, so that no new caption can change how the others are read."""

from collections.abc import Sequence
from pathlib import Path

from jtp_dist.manifest.settings import Manifest
from jtp_dist.sources.base import Source, TextSource
from jtp_dist.sources.listing import Listing, Style
from jtp_dist.storage.documents import Document, FrozenModel, digest
from jtp_dist.workspace.paths import Workspace


class KeptStyle(FrozenModel):
    path: Path
    place: int  # In the manifest's list of sources.
    reads: str  # The digest of its kind and columns. Other lists need another guess.
    styles: dict[str, Style]  # By the kind of list.


class KeptStyles(Document):
    sources: list[KeptStyle] = []


def with_kept_styles(manifest: Manifest) -> list[Source]:
    """The manifest's sources, each with the styles that a plan has guessed for it."""
    stored = _stored(manifest)
    return [
        source.keeping(kept.styles)
        if isinstance(source, TextSource) and (kept := _of(source, place, stored))
        else source
        for place, source in enumerate(manifest.sources)
    ]


def keep_styles(manifest: Manifest, listings: Sequence[Listing]) -> None:
    """Store today's guesses. A source whose style is set loses its guess, and one that is left out tonight does not."""
    stored = _stored(manifest)
    others = list(stored)
    todays = []
    for place, (source, listing) in enumerate(zip(manifest.sources, listings, strict=True)):
        if isinstance(source, TextSource):
            kept = _of(source, place, stored)
            others = [other for other in others if other is not kept]
            styles = (kept.styles if kept else {}) | listing.styles
            if styles and not source.given_style:
                todays.append(KeptStyle(path=source.path, place=place, reads=_reads(source), styles=styles))
    if todays + others != stored:
        KeptStyles(sources=todays + others).write(Workspace.of(manifest).styles)


def _stored(manifest: Manifest) -> list[KeptStyle]:
    return (KeptStyles.read_if_intact(Workspace.of(manifest).styles) or KeptStyles()).sources


def _of(source: TextSource, place: int, stored: Sequence[KeptStyle]) -> KeptStyle | None:
    """A source is matched by its path, or by its place in the list if it has moved."""
    alike = [kept for kept in stored if kept.reads == _reads(source)]
    same = [kept for kept in alike if kept.path == source.path]
    return next(iter(same or (kept for kept in alike if kept.place == place and not kept.path.exists())), None)


def _reads(source: TextSource) -> str:
    return digest(source.kind, source.model_dump(include={"columns"}, exclude_defaults=True))
