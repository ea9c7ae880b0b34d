"""`skyhop jobs`."""

import click

from skyhop.cli.main import LazyGroup

_COMMANDS = {
    "launch": "jobs.launch:launch",
    "queue": "jobs.queue:queue",
    "logs": "jobs.logs:logs",
    "cancel": "jobs.queue:cancel",
    "pool": "jobs.pool:pool",
    "dashboard": "dashboard:jobs_dashboard",
}


class _JobsGroup(LazyGroup):
    listed = _COMMANDS


@click.group(cls=_JobsGroup)
def jobs() -> None:
    """Run jobs that recover from lost nodes, and clean up after themselves."""
