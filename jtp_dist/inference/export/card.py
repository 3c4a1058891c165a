"""The model card, as the Hugging Face Hub shows it. It takes no free text from the report, which may name files."""

import re
from collections.abc import Sequence

import jinja2
import yaml

from jtp_dist.inference.published import ServedHeads
from jtp_dist.version import VERSION

# The Hub refuses a card whose `license` is not on its list. Any other is `other`, with a `license_name`.
_HUB_LICENSES = frozenset(
    {"agpl-3.0", "apache-2.0", "bsd-2-clause", "bsd-3-clause", "cc0-1.0", "creativeml-openrail-m", "gpl-2.0", "gpl-3.0"}
    | {"lgpl-3.0", "mit", "mpl-2.0", "openrail", "openrail++", "unlicense", "wtfpl"}
    | {f"cc-by{terms}-4.0" for terms in ("", "-sa", "-nc", "-nd", "-nc-sa", "-nc-nd")}
)


def render(published: ServedHeads, name: str, files: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": _text, "code": _code, "figure": _figure}
    report = published.release.report()
    return environment.get_template("card.md").render(
        metadata=yaml.safe_dump(_metadata(published), sort_keys=False),
        about=published.manifest.about,
        name=name,
        files=files,
        has_older=any(file.startswith("extensions-v1/") for file in files),
        base=published.base_id,
        state=published.release.state,
        release=published.release.number,
        date=report.time.partition("T")[0],
        tags={tag: report.tags[tag] for tag in published.tags},
        version=VERSION,
    )


def _metadata(published: ServedHeads) -> dict[str, object]:
    metadata: dict[str, object] = {"pipeline_tag": "image-classification", "tags": ["jtp-dist", "multi-label"]}
    if published.base.address:
        from jtp_dist.model.hub import HubFile

        if (file := HubFile.parse(published.base.address)).repo_type == "model":
            metadata |= {"base_model": file.repo, "base_model_relation": "adapter"}
    if written := published.manifest.about.license:
        name = re.sub(r"[^a-z0-9.+]+", "-", written.lower()).strip("-")
        other = {"license": "other", "license_name": name.replace("+", "") or "other"}
        metadata |= {"license": name} if name in _HUB_LICENSES else other
    return metadata


def _text(text: str) -> str:
    """One line of Markdown that shows `text` as it is."""
    return re.sub(r"[\\`*_<>\[\]|#&~$]", r"\\\g<0>", " ".join(text.split()))


def _code(text: str) -> str:
    """A code span for a table's cell, in which a bar would end the cell."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return fence + pad + text.replace("|", "\\|") + pad + fence


def _figure(value: float | None, interval: tuple[float, float] | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})" if interval else f"{value:.2f}"
