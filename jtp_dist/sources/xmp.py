"""Read the keywords in an XMP sidecar, as digiKam, darktable and Lightroom write them."""

from defusedxml import DefusedXmlException, ElementTree

from jtp_dist.storage.decoding import NotText

MAX_BYTES = 8 * 2**20  # A sidecar also holds the history of the edits, with their masks.

_ITEM = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}li"
# Each property, with what stands between the levels of its keywords. No XML holds a zero.
_LEVELS = {
    "{http://purl.org/dc/elements/1.1/}subject": "\0",
    "{http://ns.adobe.com/lightroom/1.0/}hierarchicalSubject": "|",
    "{http://www.digikam.org/ns/1.0/}TagsList": "/",
}


def keywords(text: str, where: str) -> tuple[str, ...]:
    """Return the keywords, with each level of a hierarchy as one. `where` names the file in an error."""
    try:
        document = ElementTree.fromstring(text.strip(), forbid_dtd=True)
    except (ElementTree.ParseError, DefusedXmlException) as error:
        raise NotText(f"{where} is not valid XMP ({str(error)[:200]}). Write the metadata again.") from None
    paths: list[list[str]] = []
    for name, mark in _LEVELS.items():
        # A list of one may be written as plain text, or as an attribute.
        written = [element.get(name) for element in document.iter()]
        written += [item.text for element in document.iter(name) for item in (element, *element.iter(_ITEM))]
        paths += [keyword.split(mark) for keyword in written if keyword and keyword.strip()]
    # darktable gives every image keywords such as `darktable|format|jpg`, and repeats their levels as subjects.
    automatic = {level for path in paths if path[0] == "darktable" and len(path) > 1 for level in path}
    own = (path for path in paths if path[0].partition("|")[0] != "darktable" and not automatic.issuperset(path))
    return tuple(dict.fromkeys(level for path in own for level in path))
