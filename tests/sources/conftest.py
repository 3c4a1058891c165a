import pytest


@pytest.fixture
def write(tmp_path):
    """Write files under `tmp_path`: empty ones by name, and others from a mapping of names to content."""

    def write(*empty, content=None):
        for name, text in (dict.fromkeys(empty, "") | (content or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path

    return write
