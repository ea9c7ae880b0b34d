"""A pod's credentials: its identity to the API server (`remote_identity`), and its registry login."""

from __future__ import annotations

import base64

import msgspec
from msgspec.structs import replace

from skyhop.providers import images
from skyhop.providers.kubernetes import ownership, rbac
from skyhop.providers.kubernetes.client import kinds
from skyhop.providers.kubernetes.client.credentials import read_token
from skyhop.providers.kubernetes.client.kubeconfig import KubeContext
from skyhop.providers.kubernetes.client.objects import Json
from skyhop.providers.kubernetes.pod.mounts import NODE_ROOT
from skyhop.providers.kubernetes.resolved_config import KubePlan
from skyhop.providers.kubernetes.settings import KubeSettings

ACCOUNT = "skyhop-service-account"
_FOLDER = f"{NODE_ROOT}/kube"


def creates_account(settings: KubeSettings) -> bool:
    return settings.remote_identity.upper() == "SERVICE_ACCOUNT"


def uploads_kubeconfig(settings: KubeSettings) -> bool:
    return settings.remote_identity.upper() == "LOCAL_CREDENTIALS"


def pod_patch(kube: KubePlan) -> Json:
    """What the identity adds to a pod's spec."""
    settings = kube.settings
    if uploads_kubeconfig(settings):
        main = {
            "env": [{"name": "KUBECONFIG", "value": f"{_FOLDER}/config"}],
            "volumeMounts": [{"name": "kubeconfig", "mountPath": _FOLDER, "readOnly": True}],
        }
        volume = {"name": "kubeconfig", "secret": {"secretName": kube.secret_name("kubeconfig")}}
        return {"containers": [main], "volumes": [volume]}
    if settings.remote_identity.upper() == "NO_UPLOAD":
        return {}
    return {"serviceAccountName": ACCOUNT if creates_account(settings) else settings.remote_identity}


def render(kube: KubePlan, context: KubeContext | None = None) -> list[Json]:
    """The objects. Secrets have their content only if `context` is given, since a dry run prints them."""
    objects = []
    if creates_account(kube.settings):  # shared by the namespace's clusters, and so never removed
        labels = ownership.owner_labels(kube.plan.installation)
        objects = rbac.render_account(ownership.metadata(ACCOUNT, kube.namespace, kube.settings, labels))
    if uploads_kubeconfig(kube.settings):
        text = (
            _portable_kubeconfig(context, kube.namespace) if context else "<the kubeconfig of this context>"
        )
        meta = kube.metadata(kube.secret_name("kubeconfig"))
        objects.append(kinds.SECRET.new(meta, stringData={"config": text}))
    if login := kube.plan.registry_login:
        data = {".dockerconfigjson": images.docker_config(login) if context else "<the registry login>"}
        meta = kube.metadata(kube.secret_name("registry"))
        objects.append(kinds.SECRET.new(meta, type="kubernetes.io/dockerconfigjson", stringData=data))
    return objects


def warnings(context: KubeContext, settings: KubeSettings) -> list[str]:
    if not uploads_kubeconfig(settings) or not context.user.exec:
        return []
    return [
        f"Context {context.name!r} logs in with the plugin {context.user.exec.command!r}, so the uploaded "
        "kubeconfig works only in an image that has that plugin and its credentials. "
        "Prefer remote_identity: SERVICE_ACCOUNT."
    ]


def _portable_kubeconfig(context: KubeContext, namespace: str) -> str:
    """A kubeconfig of that one context, with every file that it names inlined."""

    def inlined(data: str | None, path: str | None) -> str | None:
        return base64.b64encode(pem).decode() if (pem := context.pem(data, path, "certificate")) else None

    cluster, user = context.cluster, context.user
    authority = inlined(cluster.certificate_authority_data, cluster.certificate_authority)
    cluster = replace(cluster, certificate_authority=None, certificate_authority_data=authority)
    user = replace(
        user,
        token=read_token(context),
        token_file=None,
        client_certificate=None,
        client_key=None,
        client_certificate_data=inlined(user.client_certificate_data, user.client_certificate),
        client_key_data=inlined(user.client_key_data, user.client_key),
    )
    name = context.name
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    }
    return msgspec.json.encode(document).decode()
