"""Parts of a queue, on both databases."""

from skyhop.store import rows
from skyhop.store.records import Job, Payload, Request


def test_only_what_is_asked_for_is_read(db):
    def check(connection):
        for number in (-1, 1, 2, 3, 4):
            rows.add_job(connection, "c", Job(number, "ada", 0, request_id=f"r{number}"), Payload())
        rows.save_job(connection, "c", Job(2, "ada", 0, finished=True))
        rows.add_job(connection, "other", Job(5, "ada", 0), Payload())
        for key, name in (
            ("r-1", "start"),
            ("r1", "launch"),
            ("r3", "exec"),
            ("r4", "exec"),
            ("x", "cancel"),
        ):
            rows.add_request(connection, Request(key, name, '"name":"exec"', 0, "c", "dev"))

        some = rows.some_open_jobs(connection, "c", [3, 2, 1, 5])
        assert [job.id for job in some] == [-1, 1, 3]
        assert rows.next_open_ids(connection, "c", 0, 2) == [1, 3]
        assert rows.next_open_ids(connection, "c", 3, 2) == [4]
        assert {each.id for each in rows.open_submissions(connection, some)} == {"r1", "r3"}
        assert {each.id for each in rows.other_open_requests(connection, "c")} == {"r-1", "x"}
        assert [job.id for job in rows.named_or_latest_jobs(connection, "c", [])] == [4]
        assert [job.id for job in rows.named_or_latest_jobs(connection, "c", [2, -1, 2**40])] == [2]
        assert rows.named_or_latest_jobs(connection, "c", [0]) == []

    db.run_now(check)
