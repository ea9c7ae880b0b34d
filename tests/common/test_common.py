import asyncio
import codecs
import stat

import pytest

from skyhop.common.backoff import Backoff
from skyhop.common.files import decode_text, open_atomic, write_atomic
from skyhop.common.tasks import SharedCall, TaskSet, gather_all


def test_pauses_double_up_to_the_limit():
    backoff = Backoff(1, 10, jitter=0)
    assert [backoff.delay_s(n) for n in (0, 1, 2, 3, 4, 5, 10**9)] == [1, 1, 2, 4, 8, 10, 10]


@pytest.mark.parametrize("keys", [range(1000), [None] * 1000], ids=["keyed", "random"])
def test_jitter_spreads_pauses_below_the_limit(keys):
    pauses = [Backoff(1, 10).delay_s(9, key) for key in keys]
    assert all(8 <= pause <= 10 for pause in pauses)
    assert len({round(pause, 1) for pause in pauses}) >= 19


def test_a_key_always_gets_the_same_pause():
    assert len({Backoff(1, 10).delay_s(3, "a") for _ in range(10)}) == 1


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / ("n" * 255)
    write_atomic(path, b"old")
    with pytest.raises(ZeroDivisionError), open_atomic(path) as file:
        file.write(b"new")
        raise ZeroDivisionError
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"old"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "data",
    [
        *("a: é".encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le")),
        codecs.BOM_UTF16_BE + "a: é".encode("utf-16-be"),
    ],
)
def test_text_is_the_same_however_it_was_saved(data):
    assert decode_text(data) == "a: é"


def test_a_task_set_outlives_a_failure_and_waits_for_its_tasks(caplog):
    ended = []

    async def fail():
        raise OSError("broken")

    async def linger():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            ended.append(True)

    async def main():
        async with TaskSet() as tasks:
            lingering = tasks.spawn(linger())
            await asyncio.wait([tasks.spawn(fail())])
            assert not lingering.done()
        assert ended

    asyncio.run(main())
    assert "broken" in caplog.text


@pytest.mark.anyio
async def test_gather_all_raises_only_when_all_have_ended():
    ended = []

    async def work(fails):
        if fails:
            raise ValueError
        for _ in range(5):
            await asyncio.sleep(0)
        ended.append(True)

    with pytest.raises(ValueError):
        await gather_all(map(work, (True, False)))
    assert ended


@pytest.mark.anyio
async def test_a_shared_call_runs_once_and_keeps_no_error():
    outcomes = iter([ValueError(), 1, 2])

    async def call():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    shared = SharedCall(call, ttl_s=60)
    with pytest.raises(ValueError):
        await shared.get()
    assert [*await asyncio.gather(shared.get(), shared.get()), await shared.get()] == [1, 1, 1]
    shared.expire()
    assert await shared.get() == 2


@pytest.mark.anyio
async def test_gather_all_does_not_raise_an_error_that_is_returned():
    error = ValueError()
    assert await gather_all([asyncio.sleep(0, error)]) == [error]
