"""Reading and steering managed jobs through the command."""

import yaml

from tests.waiting import until


class Jobs:
    def __init__(self, sky, **resources):
        self.sky, self.resources = sky, resources

    def task(self, run, *, resources=None, **fields):
        return {"run": run, "resources": {**self.resources, **(resources or {})}, **fields}

    def file(self, *documents):
        (self.sky.cwd / "job.yaml").write_text(yaml.safe_dump_all(documents, sort_keys=False))
        return "job.yaml"

    def launch(self, *documents, flags=(), code=0):
        return self.sky.run("jobs", "launch", "-y", self.file(*documents), *flags, code=code)

    def submit(self, *documents, flags=()):
        """The id of the job, or of the last."""
        return int(self.launch(*documents, flags=("-d", *flags)).out.split()[-1].rpartition("-")[2])

    def records(self, job_id):
        return [record for record in self.sky.json("jobs", "queue", "--all") if record["job_id"] == job_id]

    def latest(self):
        return self.sky.json("jobs", "queue", "--limit", 1)

    def wait(self, job_id, status, timeout=120, **fields):
        def reached():
            self.last = record = self.records(job_id)[0]
            return record if {"job_status": status, **fields}.items() <= record.items() else None

        try:
            return until(reached, timeout, interval=0.2)
        except AssertionError as error:
            error.add_note(self.sky.run("jobs", "logs", "--controller", "--no-follow", job_id, code=None).out)
            raise

    def lines(self, job_id, *flags):
        result = self.sky.run("jobs", "logs", job_id, *flags, code=None)
        return [line.partition(") ")[2] for line in result.out.splitlines()]

    def wait_for_line(self, job_id, line, times=1):
        until(lambda: self.lines(job_id, "--no-follow").count(line) >= times, 120, interval=0.2)

    def clean_up(self):
        self.sky.run("jobs", "cancel", "-y", "--all-users")
        self.sky.run("jobs", "pool", "down", "-y", "--all")
