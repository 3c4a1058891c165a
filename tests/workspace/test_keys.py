import os
import re
import unicodedata

from hypothesis import example, given
from hypothesis import strategies as st

from jtp_dist.workspace.keys import slug


@given(
    st.lists(st.text("aAbé._/ -:(狐\u0301", min_size=1, max_size=5) | st.text(min_size=1, max_size=400), unique=True)
)
@example(["a.b", "a/b", "a b", "a_b", "A_B", "con", ".", ".."])
def test_file_names_never_collide_and_any_disk_takes_them(tags):
    names = [slug(tag) for tag in tags]
    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(tags)
    assert all(re.fullmatch(r"[a-z0-9(][a-z0-9_()-]*|\).*", name) and len(os.fsencode(name)) <= 100 for name in names)
    assert "con" not in names
