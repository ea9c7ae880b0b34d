"""Queries give the same answers on both databases, and a dump carries every row between them."""

from contextlib import closing

import pytest
from sqlalchemy import Boolean, Float, Integer, MetaData

from skyhop.store import dump, expiry, managed_rows, rows
from skyhop.store.database import Database
from skyhop.store.managed import ManagedJob
from skyhop.store.records import Request
from skyhop.wire.jobs import JobsQuery, ManagedJobStatus
from skyhop.wire.requests import Event
from skyhop.wire.statuses import RequestStatus

NOW = 1_800_000_000.123456


def add_job(connection, name, user="ada", at=NOW):
    job = ManagedJob(0, name, user, at, (), (), "any", 1, 1)
    managed_rows.add_job(connection, job, "[]")
    return job


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        (JobsQuery(), [3, 2, 1]),
        (JobsQuery(all_users=True, limit=2, offset=1), [3, 2]),
        (JobsQuery(name="a_*"), [1]),
        (JobsQuery(name="100%"), [3]),
        (JobsQuery(job_ids=[4, 2**31 - 1]), [4]),
        (JobsQuery(job_ids=[]), []),
        (JobsQuery(after=NOW + 0.001, before=NOW + 0.002), [2]),
    ],
)
def test_jobs_are_found(db, query, ids):
    def find(connection):
        for index, (name, user) in enumerate([("a_b", "ada"), ("axb", "ada"), ("100%", "ada"), ("é", "bo")]):
            add_job(connection, name, user, NOW + index * 0.0015)
        return [job.id for job in managed_rows.find_jobs(connection, query, "ada")]

    assert db.run_now(find) == ids


def test_requests_see_the_events_that_follow_them(db):
    def play(connection):
        rows.add_events(connection, "s", [Event(NOW, "span", "before")])
        rows.add_request(connection, request := Request("one", "launch", "ada", NOW, "s", "name"))
        rows.add_events(connection, "s", [Event(NOW, "span", "nul \0 and é"), Event(NOW, "span", "last")])
        seen = [event.message for event in rows.events_after(connection, "s", request.after_event)]
        assert seen == ["nul \0 and é", "last"]
        assert rows.open_requests(connection, "s") == [request]
        request.status = RequestStatus.SUCCEEDED
        rows.save_request(connection, request)
        assert list(rows.find_requests(connection, ["o"], finished_too=False)) == []
        expiry.forget_requests(connection, float("inf"))
        assert rows.request(connection, "one") is None

    db.run_now(play)


def fill_every_table(connection):
    found = MetaData()
    found.reflect(connection)
    samples = {Boolean: True, Float: NOW, Integer: 7}
    for table in found.sorted_tables:
        if table.name not in ("alembic_version", "lease"):
            row = {
                column.name: next((v for kind, v in samples.items() if isinstance(column.type, kind)), "é'%s")
                for column in table.columns
            }
            connection.execute(table.insert(), row)
    return len(found.tables) - 2


def copy(source, target):
    batches, counters = source.run_now(lambda c: (list(dump.batches(c)), dump.counters(c)))

    def load(connection):
        loader = dump.Loader(connection)
        for batch in batches:
            loader.add(batch)
        loader.finish(counters)

    target.run_now(load)
    return batches


def test_a_dump_carries_every_table_and_no_id_is_given_twice(db):
    def add_and_forget(connection):
        job = add_job(connection, "gone")
        job.closed_at = 1
        managed_rows.save_job(connection, job, ManagedJobStatus.SUCCEEDED)
        expiry.forget_managed_jobs(connection, 2)
        return job.id

    with closing(Database.open(None)) as first, closing(Database.open(None)) as last:
        tables = first.run_now(fill_every_table)
        assert first.run_now(add_and_forget) == 8
        sent = copy(first, db)
        assert len(sent) == tables
        assert db.run_now(add_and_forget) == 9
        assert copy(db, last) == sent == last.run_now(lambda c: list(dump.batches(c)))
        assert last.run_now(add_and_forget) == 10
