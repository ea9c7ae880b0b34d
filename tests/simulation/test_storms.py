from collections import Counter

import pytest

from tests.simulation import node
from tests.simulation.scenario import run_seed


@pytest.mark.parametrize("first", range(0, 48, 8))
def test_nothing_runs_twice_is_lost_leaks_or_sticks(first):
    total = Counter()
    for seed in range(first, first + 8):
        try:
            total += run_seed(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert total["crashes"] > 0
    assert total["runs"] > 8


def test_a_seed_repeats_exactly():
    assert run_seed(3) == run_seed(3)


def test_the_checks_catch_a_node_that_forgets_its_claims(monkeypatch):
    begin = node.Node.begin

    def twice(self, job, stage):
        begin(self, job, stage)
        job.timer.cancel()
        job.run.ended = job.run.began
        begin(self, job, stage)

    monkeypatch.setattr(node.Node, "begin", twice)
    with pytest.raises(AssertionError, match=r"ran twice|success that was not"):
        list(map(run_seed, range(8)))


def test_the_checks_catch_a_back_end_that_keeps_what_it_calls_deleted(monkeypatch):
    async def pretend(*_, **__):
        return True

    monkeypatch.setattr("tests.simulation.cloud.Provider.delete", pretend)
    with pytest.raises(AssertionError, match=r"leaked|at once|never happened"):
        list(map(run_seed, range(8)))
