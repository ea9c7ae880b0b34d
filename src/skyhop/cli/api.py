"""`skyhop api`: the server, and the requests that it has been sent."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

import skyhop
from skyhop.cli import flags
from skyhop.cli.tables import ago, print_json, print_table
from skyhop.client.notices import say
from skyhop.spec.errors import ApiServerConnectionError
from skyhop.wire.requests import ServerInfo


@click.group()
def api() -> None:
    """Manage the server. Any command starts it, and jobs go on without it."""


@api.command()
@click.option("--foreground", is_flag=True, help="Run it in this process, and log to the terminal too.")
@click.option("--deploy", "--enable-basic-auth", is_flag=True, hidden=True)
@click.option("--host", hidden=True)
@click.option("--port", type=int, hidden=True)
def start(foreground: bool, deploy: bool, host: str | None, port: int | None) -> None:
    """Start the server, unless it runs."""
    skyhop.api_start(deploy=deploy, host=host, port=port, foreground=foreground)
    click.echo(_describe(skyhop.api_info()))


@api.command()
def stop() -> None:
    """Stop the server."""
    click.echo("The server is stopped." if skyhop.api_stop() else "The server is not running.")


@api.command()
@flags.stack(flags.output, flags.config)
def info(output: str) -> None:
    """Say whether the server runs, without starting it."""
    server = _server()
    if output == "json":
        print_json([server or {"name": "server", "status": "stopped"}])
    else:
        click.echo(_describe(server))


@api.command()
@click.argument("request_ids", nargs=-1)
@click.option("-a", "--all-status", is_flag=True, help="Finished requests too.")
@click.option("-l", "--limit", default="50", help="How many at most, or `all`.")
@click.option("-c", "--cluster", shell_complete=flags.complete_cluster, help="Only this cluster's.")
@flags.stack(flags.verbose, flags.output, flags.config)
def status(
    request_ids: Sequence[str], all_status: bool, limit: str, cluster: str | None, verbose: bool, output: str
) -> None:
    """Show the server and its unfinished requests. Ids may be prefixes."""
    if limit.lower() not in ("all", "none") and not (limit.isdecimal() and int(limit)):
        raise click.BadParameter("Give a number above 0, or `all`.", param_hint="--limit")
    server = _server()
    most = min(int(limit), 1_000_000) if limit.isdecimal() else None
    # Only what is asked for by name is worth starting a server for.
    asked = server or request_ids or all_status
    requests = skyhop.api_status(request_ids or None, all_status, most, cluster_name=cluster) if asked else []
    if output == "json":
        print_json(requests)
        return
    click.echo(_describe(server or _server()))
    if requests:
        rows = (
            [
                r.request_id[: None if verbose else 8],
                r.user_name,
                r.name,
                r.cluster_name,
                ago(r.created_at),
                r.status,
            ]
            for r in requests
        )
        print_table(["ID", "USER", "NAME", "CLUSTER", "CREATED", "STATUS"], rows)


@api.command()
@click.argument("request_id", required=False)
@click.option(
    "--server-logs", is_flag=True, help="The server's own log, which is also the default with no id."
)
@click.option("-l", "--log-path", hidden=True)
@click.option("--tail", type=click.IntRange(min=0), help="Only the last so many lines.")
@click.option("--follow/--no-follow", default=None, help="Go on until the request ends, or for ever.")
@flags.config
def logs(
    request_id: str | None, server_logs: bool, log_path: str | None, tail: int | None, follow: bool | None
) -> None:
    """Show a request's progress, or the server's log."""
    if request_id and server_logs:
        raise click.UsageError("Give a request's id or --server-logs, not both.")
    if request_id or log_path:
        skyhop.stream_and_get(request_id, log_path, tail, follow is not False, sys.stdout)
    else:
        if follow:
            say("Following the server's log. Ctrl-C ends that.")
        skyhop.api_server_logs(bool(follow), tail)


@api.command()
@click.argument("request_ids", nargs=-1)
@click.option("-a", "--all", "mine", is_flag=True, help="All of your launches.")
@flags.stack(flags.all_users, flags.yes, flags.config)
def cancel(request_ids: Sequence[str], mine: bool, all_users: bool, yes: bool) -> None:
    """Cancel unfinished launches. A cluster that one was still making is removed."""
    if bool(request_ids) == (mine or all_users):
        raise click.UsageError("Give request ids, or --all.")
    flags.confirm("Cancel all unfinished launches?", yes=yes or bool(request_ids))
    cancelled = skyhop.get(skyhop.api_cancel(request_ids or None, all_users))
    click.echo(
        f"Cancelled {', '.join(each[:8] for each in cancelled)}." if cancelled else "Nothing to cancel."
    )


@api.command(hidden=True, context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
def login() -> None:
    """Log in to a team's server."""
    skyhop.api_login()


@api.command(hidden=True)
def logout() -> None:
    """Log out of a team's server."""
    skyhop.api_logout()


def _server() -> ServerInfo | None:
    try:
        return skyhop.api_info(start=False)
    except ApiServerConnectionError:
        return None


def _describe(server: ServerInfo | None) -> str:
    if server is None:
        return "The server is not running."
    started = ago(server.started_at)
    return f"The server is running: version {server.version}, pid {server.pid}, started {started}."
