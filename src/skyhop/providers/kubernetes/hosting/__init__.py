"""skyhop's own server in a Kubernetes cluster: what `skyhop api deploy` does.

The Helm chart in deploy/chart makes the same objects, and a test holds the two together.
"""

from __future__ import annotations

import os
from functools import partial

import yaml

from skyhop.providers.kubernetes.client import kubeconfig
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.hosting import manifests, values
from skyhop.providers.kubernetes.hosting.installer import Installer, KeyCheck
from skyhop.spec.errors import AccessDenied
from skyhop.wire.deployment import Order


async def carry_out(order: Order, context: str | None, opens_backup: KeyCheck | None = None) -> str:
    """Prints, applies or removes a deployment, and returns what to tell the user."""
    release = values.release(order)
    if order.action == "print":
        objects = manifests.render(release, values.merge_values(release, order, {}))
        return yaml.safe_dump_all(objects, sort_keys=False, explicit_start=True).rstrip()
    context = context or kubeconfig.load(os.environ).current
    if context is None:
        raise AccessDenied(
            "The kubeconfig has no current context.", hint="Set KUBECONFIG, or give --infra k8s/CONTEXT."
        )
    api = KubeApi(partial(kubeconfig.resolve, os.environ, context))
    try:
        installer = Installer(api, release, order, opens_backup)
        return await (installer.remove() if order.action == "remove" else installer.apply())
    finally:
        await api.close()
