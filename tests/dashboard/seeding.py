"""A history that would take too long to run, written straight into the state of a server that is off."""

import secrets
import time
from contextlib import closing, contextmanager

from skyhop.placement.plan import Access
from skyhop.store import managed_rows, rows, usage
from skyhop.store.database import Database
from skyhop.store.logs import LogStore
from skyhop.store.managed import Attempt, ManagedJob, TaskRun
from skyhop.store.records import Cluster, ClusterSpec, Job, Payload
from skyhop.store.signals import Signals
from skyhop.wire.jobs import ManagedJobStatus
from skyhop.wire.statuses import ClusterStatus, JobStatus


@contextmanager
def history(home):
    home.make()
    with closing(Database.open(home.path / "state.db", threaded=False)) as db:
        yield History(home, db)


class History:
    def __init__(self, home, db):
        self._home, self._db, self._now = home, db, time.time()

    def jobs(self, names, user="tester", status=ManagedJobStatus.SUCCEEDED, **fields):
        """Finished ones. Returns the id of the last."""
        now = self._now

        def write(db):
            for name in names:
                task = TaskRun(name, "1x[CPU]", status=status, verdict=status, ended_at=now, **fields)
                job = ManagedJob(
                    0, name, user, now - 60, (task,), ("",), "", 1, 300, turn=None, closed_at=now
                )
                managed_rows.add_job(db, job, "[]")
                managed_rows.save_job(db, job, status)
            return job.id

        return self._db.run_now(write)

    def job_with_log(self, name, blocks, user="tester"):
        now, wanted = self._now, ClusterSpec((), 1, Access())
        gone = {
            "goal": "down",
            "status": ClusterStatus.GONE,
            "ended_at": now,
            "owner": "job/0",
            "jobs_made": 1,
        }
        cluster = Cluster(secrets.token_hex(8), name, user, now - 60, wanted, **gone)
        ran = {"node_uids": {0: ""}, "started_at": now - 50, "ended_at": now, "finished": True}
        job = Job(1, user, now - 60, status=JobStatus.SUCCEEDED, **ran)

        def write(db):
            rows.add_cluster(db, cluster)
            rows.add_job(db, cluster.id, job, Payload())
            rows.save_job(db, cluster.id, job)

        self._db.run_now(write)
        log = LogStore(self._home.path / "logs", Signals()).get(cluster.id, "1")
        for block in blocks:
            log.append("run", b"", log.size, block)
        return self.jobs([name], user, history=(Attempt(cluster.id, name, 1, now - 60),))

    def rental(self, user, hours_ago, hours, price, gpus=0, infra="aws/us-east-1"):
        """Of one node."""
        start, cluster_id = self._now - 3600 * hours_ago, secrets.token_hex(8)
        paid = {"accelerators": {"H100": gpus} if gpus else {}, "price": price}
        interval = usage.Interval(cluster_id, "rented", user, "default", start, 1, infra, "", 8, 32, **paid)
        self._db.run_now(
            lambda db: (usage.begin(db, interval), usage.end(db, cluster_id, start + 3600 * hours))
        )


def numbered_lines(count):
    """Of 100 bytes each, with a colour in each: `line 00000000 ...`."""
    line = b"line \x1b[32m%08d\x1b[0m " + b"." * 76 + b"\n"
    for start in range(0, count, 10_000):
        yield b"".join(line % number for number in range(start, min(count, start + 10_000)))
