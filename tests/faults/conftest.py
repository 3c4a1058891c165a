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
def first_night(make_night, request):
    """A job with an empty workspace. Parametrize it with "defaults" to run the default training."""
    return make_night(getattr(request, "param", "first"))


@pytest.fixture
def night(make_night, request):
    """A job with new images and a release that must stay intact, unless a parameter names another night."""
    return make_night(getattr(request, "param", "second"))
