import pytest

from jtp_dist.errors import InputError
from jtp_dist.sources import read_source
from jtp_dist.sources.captions import CaptionsSource

PACKET = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
 <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/"
  xmlns:lr="http://ns.adobe.com/lightroom/1.0/" xmlns:digiKam="http://www.digikam.org/ns/1.0/">
  <dc:creator><rdf:Seq><rdf:li>Wolf</rdf:li></rdf:Seq></dc:creator>
  {}
 </rdf:Description>
</rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


def packet(**properties):
    """`dc_subject=["Fox"]` gives the property dc:subject with one item."""
    items = {
        name.replace("_", ":"): "".join(f"<rdf:li>{item}</rdf:li>" for item in own) for name, own in properties.items()
    }
    return PACKET.format("".join(f"<{name}>\n<rdf:Bag>{own}</rdf:Bag></{name}>" for name, own in items.items()))


def read(root):
    return read_source(CaptionsSource(path=root), [], root)


@pytest.mark.parametrize(
    "sidecars",
    [
        {"a.jpg.xmp": packet(dc_subject=["Red Fox"], digiKam_TagsList=["Animals/Red Fox"])},
        {"a.XMP": packet(dc_subject=["Red Fox"], lr_hierarchicalSubject=["Animals|Red Fox"]).encode("utf-16")},
        {
            "a.jpg.xmp": packet(
                dc_subject=["Animals", "Red Fox", "darktable", "format", "jpg", "darktable|changed"],
                lr_hierarchicalSubject=["Animals|Red Fox", "darktable|format|jpg"],
            )
        },
        {"a.jpg.xmp": packet(), "a.xmp": packet(dc_subject=["Red Fox", "Animals"])},
        {"a.xmp": PACKET.format("<lr:hierarchicalSubject>Animals|Red&#32;Fox</lr:hierarchicalSubject>")},
        {"a.xmp": packet(dc_subject=["Animals"]) + " " * 2**21, "a.txt": "red fox, animals"},
    ],
)
def test_each_programs_sidecar_gives_its_keywords(write, sidecars):
    listing = read(write("a.jpg", content=sidecars))
    assert (set(listing.entries[0].labels), listing.skipped) == ({"animals", "red_fox"}, {})


def test_a_sidecar_without_a_persons_keywords_makes_no_negative(write):
    automatic = packet(dc_subject=["darktable", "format", "jpg"], lr_hierarchicalSubject=["darktable|format|jpg"])
    root = write("a.jpg", "b.jpg", "c.jpg", content={"a.jpg.xmp": automatic, "b.xmp": packet()})
    with pytest.raises(InputError, match="no keywords"):
        read(root)
    write(content={"c.xmp": packet(dc_subject=["AC/DC"])})
    assert [entry.labels for entry in read(root).entries] == [None, None, ("ac/dc",)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (packet(dc_subject=["Fox"])[:-60], "not valid XMP"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "not valid XMP"),
        (" " * (2**23 + 1), "limit of 8 MiB"),
    ],
    ids=["cut short", "entities", "too large"],
)
def test_a_bad_sidecar_is_named(write, text, cause):
    listing = read(write("a.jpg", "b.jpg", content={"a.xmp": text, "b.xmp": packet(dc_subject=["Fox"])}))
    assert listing.entries[0].labels is None
    assert "a.xmp" in listing.warnings[0] and cause in listing.warnings[0]
