"""The tags that `--tags` names."""

from collections.abc import Sequence

from jtp_dist.errors import InputError
from jtp_dist.manifest.settings import Tag
from jtp_dist.manifest.values import suggestion


def choose_names(asked: Sequence[str], known: Sequence[str]) -> list[str]:
    """The tags of `--tags`, or all. A value is one tag, or several with commas between."""
    chosen = set()
    for value in asked:
        names = [value] if value in known else ["_".join(name.split()) for name in value.split(",") if name.strip()]
        for name in names or [value]:
            if name not in known:
                raise InputError(f'--tags: there is no tag "{name}"{suggestion(name, known)}')
            chosen.add(name)
    return [name for name in known if name in chosen or not asked]


def choose_tags(tags: Sequence[Tag], asked: Sequence[str]) -> list[Tag]:
    names = set(choose_names(asked, [tag.name for tag in tags]))
    return [tag for tag in tags if tag.name in names]
