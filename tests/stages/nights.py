"""A job with one release, which the tests of later nights copy."""

import csv
import random
import shutil

import pytest

from tests.support import TAGS, Job

SETTINGS = {"force": True, "validation_samples": 12, "solve": True, "query": "even", "max_epochs": 0, "candidates": []}
UNCHANGED = dict.fromkeys(TAGS, "unchanged")


class TableJob(Job):
    """300 images, about 60 for each tag, labelled by a table."""

    def rows(self):
        with (self.root / "labels.csv").open() as file:
            return [(path, tags.split()) for path, tags in list(csv.reader(file))[1:]]

    def write(self, rows):
        lines = [f"{path},{' '.join(tags)}\n" for path, tags in rows]
        (self.root / "labels.csv").write_text("path,tags\n" + "".join(lines))

    def grow(self, numbers, tags=None):
        rows = self.rows()
        for number in numbers:
            chance = random.Random(-number)
            shown = [tag for tag in TAGS if chance.random() < 0.2] if tags is None else tags
            rows.append((self.add(number, shown).name, ["drawing", *shown]))
        self.write(rows)

    def why(self, *words):
        return {name: tag["why"] for name, tag in self.plan(*words)["tags"].items() if tag["action"] == "train"}


@pytest.fixture(scope="session")
def first_night(tmp_path_factory):
    source = {"kind": "table", "path": "labels.csv", "images": "pictures", "style": "spaces"}
    job = TableJob(tmp_path_factory.mktemp("first"), 0, sources=[source], defaults=SETTINGS)
    job.write([])
    job.grow(range(300))
    job.run()
    return job


@pytest.fixture
def later_night(first_night, tmp_path):
    shutil.copytree(first_night.root, tmp_path / "job", symlinks=True)
    return TableJob(tmp_path / "job", 0, **first_night.settings)
