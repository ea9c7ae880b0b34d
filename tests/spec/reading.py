"""Short ways for the tests to read a task."""

import pytest

from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.task import loads_dag
from skyhop.spec.task_fields import Overrides


def parsed(text, **overrides):
    return loads_dag(text, overrides=Overrides(**overrides), check_paths=None, source="t.yaml")


def task(text, **overrides):
    (only,) = parsed(text, **overrides).dag.tasks
    return only


def errors(text, **overrides):
    with pytest.raises(InvalidTaskError) as caught:
        parsed(text, **overrides)
    return str(caught.value)
