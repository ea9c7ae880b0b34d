"""`skyhop api backup`, `restore` and `deploy`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import IO, Any

import click

from skyhop.cli import flags


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--overwrite", is_flag=True, help="Replace FILE, once the new backup is whole.")
def backup(file: Path, overwrite: bool) -> None:
    """Save the server's database, logs, uploads and keys of back ends, while it runs."""
    from skyhop.client import backups

    size = backups.save(file.expanduser(), overwrite=overwrite)
    amount = f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
    click.echo(
        f"Saved {file} ({amount}). It holds secrets. A team server's encryption key is not in it, nor is one "
        "from SKYHOP_ENCRYPTION_KEY: keep that too."
    )


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--replace", is_flag=True, help="Move the state that is in SKYHOP_HOME aside.")
def restore(file: IO[bytes], replace: bool) -> None:
    """Load a backup into this machine's SKYHOP_HOME, and into PostgreSQL if SKYHOP_DB_URL is set.

    The server that it was made of must have stopped for good.
    """
    _offline(file, "restore", *["--replace"] * replace)


@click.command()
@click.option("--infra", required=True, help="k8s, or k8s/CONTEXT.")
@click.option("-n", "--namespace", default="skyhop", show_default=True, help="The server's own.")
@click.option("--name", default="skyhop", show_default=True, help="Of its objects.")
@click.option("--image", help="Built from the Dockerfile. Needed the first time.")
@click.option("--image-pull-secret", "imagePullSecret", metavar="NAME")
@click.option("--db-secret", "dbSecret", metavar="NAME", help="A Secret whose `url` is PostgreSQL's.")
@click.option("--replicas", type=click.IntRange(1, 20), help="More than 1 needs --db-secret.")
@click.option(
    "--claim", metavar="NAME", help="The volume claim, made if it is missing.  [default: NAME-state]"
)
@click.option("--storage-class", "storageClass", metavar="NAME", help="For a new claim.")
@click.option("--storage-size", "storageSize", metavar="SIZE", help="For a new claim.  [default: 20Gi]")
@click.option("--task-namespace", "taskNamespace", metavar="NAME", help="[default: NAMESPACE-tasks]")
@click.option("--rights", metavar="A,B", help="Of `k8s rbac`'s options.  [default: jobs,volumes,ports,nodes]")
@click.option("--service-type", "serviceType", type=click.Choice(["ClusterIP", "NodePort", "LoadBalancer"]))
@click.option("--env-secret", "envSecret", metavar="NAME", help="A Secret of variables for the server.")
@click.option("--server-config", type=click.Path(exists=True, dir_okay=False), help="Its server.yaml.")
@click.option("--cpus", "cpu", metavar="N", help="Requested for each replica.  [default: 500m]")
@click.option("--memory", metavar="SIZE", help="Requested for each replica.  [default: 512Mi]")
@click.option("--restore", "archive", type=click.File("rb"), help="Start from this backup.")
@click.option("--timeout", type=click.IntRange(1), default=300, show_default=True, help="Seconds to wait.")
@click.option("--dryrun", is_flag=True, help="Print the objects of a first installation, and change nothing.")
@click.option("--remove", is_flag=True, help="Remove the server. Its volume and its key stay.")
@click.option("--delete-data", is_flag=True, help="With --remove: delete those too.")
@flags.yes
def deploy(
    infra: str,
    namespace: str,
    name: str,
    server_config: str | None,
    archive: IO[bytes] | None,
    timeout: int,
    dryrun: bool,
    remove: bool,
    delete_data: bool,
    yes: bool,
    **options: Any,
) -> None:
    """Install, upgrade or remove a team server in a Kubernetes cluster.

    An option that is left out keeps the value that it had.
    """
    import msgspec

    from skyhop.wire.deployment import Order

    values = {key: value for key, value in options.items() if value is not None}
    if "rights" in values:
        values["rights"] = values["rights"].replace(",", " ").split()
    if archive and not archive.seekable():
        raise click.UsageError("--restore takes a file, and not a pipe.")
    if delete_data and not remove:
        raise click.UsageError("--delete-data goes with --remove.")
    if remove and (values or server_config or archive or dryrun):
        raise click.UsageError("--remove takes only --infra, --namespace, --name and --delete-data.")
    if remove:
        fate = "DELETE its volume and its key" if delete_data else "keep its volume and its key"
        flags.confirm(f"Remove server {name} from namespace {namespace}, and {fate}?", yes=yes)
    order = Order(
        infra,
        "remove" if remove else "print" if dryrun else "apply",
        name=name,
        namespace=namespace,
        values=values,
        config_file=server_config,
        restore=archive is not None,
        delete_data=delete_data,
        timeout_s=timeout,
    )
    _offline(archive, "deploy", msgspec.json.encode(order).decode())


def _offline(stdin: IO[bytes] | None, *arguments: str) -> None:
    import signal
    import subprocess

    # Ctrl-C is left to the child, which inherits the mask and lifts it once it can end cleanly.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    command = [sys.executable, "-P", "-m", "skyhop.server.offline", *arguments]
    sys.exit(subprocess.run(command, stdin=stdin or subprocess.DEVNULL, check=False).returncode)


COMMANDS = (backup, restore, deploy)
