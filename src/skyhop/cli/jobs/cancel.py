"""`skyhop jobs cancel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

import skyhop
from skyhop.cli import flags
from skyhop.client.clusters import grace_seconds
from skyhop.client.jobs.listing import wait_for
from skyhop.client.notices import say

_PATIENCE_S = 60


class _JobId(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value)[:1].isalpha():
            self.fail(f"{value!r} is not a job's id. To cancel by name: -n {value}", param, ctx)
        return super().convert(value, param, ctx)


@click.command()
@click.argument("job_ids", nargs=-1, type=_JobId(min=0, max=2**31 - 1))
@click.option("-n", "--name", help="The unfinished jobs of this name, which may hold * and ?.")
@click.option("-p", "--pool", help="All of this pool's.")
@click.option("-a", "--all", "mine", is_flag=True, help="All of yours.")
@click.option("--task", help="Only this task of the job, by name or index.")
@click.option("--graceful", is_flag=True, help="Give 300 s between TERM and KILL, in place of 10.")
@click.option(
    "--graceful-timeout", type=click.IntRange(min=0, max=86400), metavar="SECONDS", help="Give this long."
)
@flags.stack(flags.all_users, flags.yes, flags.asynchronous, flags.config)
def cancel(job_ids: Sequence[int], name: str | None, pool: str | None, mine: bool, **given: Any) -> None:
    """Cancel managed jobs, and wait until nothing is left of them."""
    everyones, task = given["all_users"], given["task"]
    if sum(map(bool, (job_ids, name, pool, mine or everyones))) != 1:
        raise click.UsageError("Give exactly one of: job ids, --name, --pool and --all.")
    which = (
        f"named {name}"
        if name
        else f"of pool {pool}"
        if pool
        else "of all users"
        if everyones
        else "of yours"
    )
    flags.confirm(f"Cancel all managed jobs {which}?", yes=given["yes"] or bool(job_ids))
    graceful = {key: given[key] for key in ("graceful", "graceful_timeout")}
    ids = skyhop.get(skyhop.jobs.cancel(name, job_ids, mine, everyones, pool, **graceful, task=task))
    if not ids:
        click.echo(
            f"Nothing to cancel: {'it has already ended' if job_ids else 'no such job waits or runs'}."
        )
        return
    listed = ", ".join(map(str, ids)) if len(ids) <= 20 else f"{ids[0]} to {ids[-1]}, {len(ids)} in all"
    grace_s = grace_seconds(given["graceful"], given["graceful_timeout"])
    patience_s = 0 if given["asynchronous"] else _PATIENCE_S + (grace_s or 0)
    left = [job for job in wait_for(ids, task, patience_s) if not job.status.is_terminal()]
    click.echo(f"{'Cancelling' if left else 'Cancelled'} job {listed}.")
    if left and patience_s:
        say(f"Job {left[0].job_id} is not gone yet. To see why: skyhop why {left[0].job_id}")
