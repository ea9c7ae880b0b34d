"""`skyhop api`: the server, and the requests that it has been sent."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress

import click

import skyhop
from skyhop.cli import deployment, flags
from skyhop.cli.tables import ago, duration, print_json, print_table
from skyhop.client import remote, server_clock
from skyhop.client.login import identity
from skyhop.client.notices import plain, say
from skyhop.client.transport import Transport, url
from skyhop.spec.errors import ApiServerConnectionError, NotLoggedInError, SkyhopError
from skyhop.wire import listening
from skyhop.wire.home import Home
from skyhop.wire.requests import ServerInfo
from skyhop.wire.team import Identity


@click.group()
def api() -> None:
    """Manage the server. Any command starts it, and jobs go on without it."""


@api.command()
@click.option("--foreground", is_flag=True, help="Run it in this process, and log to the terminal too.")
@click.option("--deploy", is_flag=True, help="Serve a team over TCP too. Every call there needs a login.")
@click.option("--host", help=f"The address to listen on, with --deploy.  [default: {listening.DEFAULT_HOST}]")
@click.option("--port", type=int, help=f"The port; 0 is any free one.  [default: {listening.DEFAULT_PORT}]")
@click.option("--enable-basic-auth", is_flag=True, hidden=True)
def start(
    foreground: bool, deploy: bool, host: str | None, port: int | None, enable_basic_auth: bool
) -> None:
    """Start this machine's server, unless it runs."""
    skyhop.api_start(
        deploy=deploy, host=host, port=port, foreground=foreground, enable_basic_auth=enable_basic_auth
    )
    click.echo(_describe_local(Transport(server="local").call("GET", url("health"), reply=ServerInfo)))
    _note_remote()


@api.command()
def stop() -> None:
    """Stop this machine's server."""
    click.echo("The server is stopped." if skyhop.api_stop() else "The server is not running.")
    _note_remote()


@api.command()
@flags.stack(flags.output, flags.config)
def info(output: str) -> None:
    """Say which server commands go to, whether it runs, and who you are there. It starts none."""
    server, team = _server(), remote.find()
    about: dict[str, object] = dict(server.items()) if server else {"name": "server", "status": "stopped"}
    lines = [_describe(server)]
    if team:
        about |= {"endpoint": team.url, "user": None, "role": None}
        try:
            me = identity()
            about |= {"user": me.name, "role": me.role}
            lines.append(_describe_login(me))
        except NotLoggedInError as error:
            lines.append(f"You are not logged in. {error}")
    elif server and (public := listening.recall(Home())):
        about["endpoint"] = public.url()
    if output == "json":
        print_json([about])
    else:
        click.echo(plain("\n".join(lines)))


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


@api.command()
@click.option("-e", "--endpoint", metavar="URL", help="The server, with its path prefix if it has one.")
@click.option("-t", "--token", "--service-account-token", help="Without it: OIDC, or else it is asked for.")
@click.option("--relogin", is_flag=True, help="Even if the token that is kept still works.")
@click.option(
    "--no-browser", is_flag=True, help="Print the OIDC address, and ask for the code that it gives."
)
@flags.config
def login(endpoint: str | None, token: str | None, relogin: bool, no_browser: bool) -> None:
    """Log in to a team's server. Commands then go there."""
    click.echo(plain(_describe_login(skyhop.api_login(endpoint, relogin, token, no_browser))))


@api.command()
def logout() -> None:
    """Log out of a team's server. Commands then go to this machine's."""
    team = remote.find()
    skyhop.api_logout()
    click.echo(f"Logged out of {team.url}." if team else "You are not logged in to a team's server.")


for _command in deployment.COMMANDS:
    api.add_command(_command)


def _server() -> ServerInfo | None:
    try:
        return skyhop.api_info(start=False)
    except ApiServerConnectionError:
        if remote.find():
            raise
        return None


def _describe(server: ServerInfo | None) -> str:
    if server and (team := remote.find()):
        started = ago(server.started_at)
        return f"The server at {team.url} is running: version {server.version}, started {started}."
    return _describe_local(server)


def _describe_local(server: ServerInfo | None) -> str:
    if server is None:
        return "The server is not running."
    started, public = ago(server.started_at), listening.recall(Home())
    where = f" It listens on {public.url(public.host)}." if public else ""
    return f"The server is running: version {server.version}, pid {server.pid}, started {started}.{where}"


def _describe_login(me: Identity) -> str:
    ending = (
        f" Your token expires in {duration(me.expires_at - server_clock.now())}." if me.expires_at else ""
    )
    return f"You are {me.name}, with the role {me.role}.{ending}"


def _note_remote() -> None:
    with suppress(SkyhopError):
        if team := remote.find():
            say(f"That is this machine's. Other commands go to {team.url}, because of {team.source}.")
