import itertools

import pytest

from tests.faults.harness import Nights


@pytest.fixture(scope="session")
def nights(tmp_path_factory):
    return Nights(tmp_path_factory.mktemp("nights"))


@pytest.fixture
def make_night(nights, tmp_path):
    made, numbers = [], itertools.count()

    def make(which):
        made.append(nights.copy(which, tmp_path / str(next(numbers))))
        return made[-1]

    yield make
    for night in made:
        night.close()


@pytest.fixture
def first_night(make_night):
    return make_night("first")


@pytest.fixture
def night(make_night):
    """The second night, so that there is a release to keep whole."""
    return make_night("second")
