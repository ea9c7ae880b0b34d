"""`skyhop k8s`."""

from __future__ import annotations

from typing import Any

import click

from skyhop.cli import flags
from skyhop.cli.tables import print_json
from skyhop.client.caller import caller
from skyhop.client.transport import Transport, url
from skyhop.wire.gpus import ManifestCall


@click.group()
def k8s() -> None:
    """Set up a Kubernetes cluster for skyhop."""


@k8s.command()
@click.option("-n", "--namespace", help="Where tasks run. By default, the context's namespace.")
@click.option("-c", "--context", help="The context to take the namespace from.")
@click.option("--name", help="The name of the role and its binding.  [default: skyhop]")
@click.option("--service-account", help="Make this account and grant to it. The default, under --name.")
@click.option("--user", help="Grant to this user.")
@click.option("--group", help="Grant to this group.")
@click.option("--volumes", is_flag=True, help="Also allow volumes.")
@click.option("--ports", is_flag=True, help="Also allow `ports` through load balancers.")
@click.option("--ingress", is_flag=True, help="Also allow `ports` through an ingress controller.")
@click.option(
    "--nodes", is_flag=True, help="Also allow listing nodes and pods cluster-wide, for `gpus list`."
)
@click.option(
    "--jobs", is_flag=True, help="Also let Kubernetes restart managed jobs while the server is off."
)
@click.option("--identity", is_flag=True, help="Also allow giving pods an account or a kubeconfig.")
@click.option("-o", "--output", type=click.Choice(["yaml", "json"], case_sensitive=False), default="yaml")
@flags.config
def rbac(output: str, **options: Any) -> None:
    """Print the least RBAC that skyhop needs, for `kubectl apply -f -`."""
    _print("rbac", options, output)


@k8s.command()
@click.option("-c", "--context", help="The context whose settings apply.")
@click.option("-o", "--output", type=click.Choice(["yaml", "json"], case_sensitive=False), default="yaml")
@flags.config
def fuse(output: str, **options: Any) -> None:
    """Print the DaemonSet that mounts buckets, for `kubectl apply -f -`."""
    _print("fuse", options, output)


def _print(kind: str, options: dict[str, Any], output: str) -> None:
    import yaml

    call = ManifestCall(caller(), "k8s", kind, {key: value for key, value in options.items() if value})
    objects = Transport().call("POST", url("manifests"), call, reply=list[dict[str, Any]])
    if output == "json":
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        click.echo(yaml.safe_dump_all(objects, sort_keys=False, explicit_start=True), nl=False)
