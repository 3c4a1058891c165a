from tests.stages.nights import first_night, later_night  # noqa: F401
