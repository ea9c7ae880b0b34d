"""A pod's credentials: its identity to the API server (`remote_identity`), and its registry login."""

from __future__ import annotations

import base64

import msgspec
from msgspec.structs import replace

from skyhop.placement.plan import ClusterPlan, RegistryLogin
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


def _kubeconfig_secret_name(plan: ClusterPlan) -> str:
    return f"{plan.backend_name}-kubeconfig"


def pod_patch(plan: ClusterPlan, settings: KubeSettings) -> Json:
    """What the identity adds to a pod's spec."""
    if uploads_kubeconfig(settings):
        main = {
            "env": [{"name": "KUBECONFIG", "value": f"{_FOLDER}/config"}],
            "volumeMounts": [{"name": "kubeconfig", "mountPath": _FOLDER, "readOnly": True}],
        }
        return {
            "containers": [main],
            "volumes": [{"name": "kubeconfig", "secret": {"secretName": _kubeconfig_secret_name(plan)}}],
        }
    if settings.remote_identity.upper() == "NO_UPLOAD":
        return {}
    return {"serviceAccountName": ACCOUNT if creates_account(settings) else settings.remote_identity}


def render(kube: KubePlan) -> list[Json]:
    """The identity's objects. The Secret's content is left out, since a dry run prints it."""
    if creates_account(kube.settings):  # shared by the namespace's clusters, and so never removed
        labels = ownership.owner_labels(kube.plan.installation)
        return rbac.render_account(ownership.metadata(ACCOUNT, kube.namespace, kube.settings, labels))
    if uploads_kubeconfig(kube.settings):
        meta = kube.metadata(_kubeconfig_secret_name(kube.plan))
        return [kinds.SECRET.new(meta, stringData={"config": "<the kubeconfig of this context>"})]
    return []


def warnings(context: KubeContext, settings: KubeSettings) -> list[str]:
    if not uploads_kubeconfig(settings) or not context.user.exec:
        return []
    return [
        f"Context {context.name!r} logs in with the plugin {context.user.exec.command!r}, so the uploaded "
        "kubeconfig works only in an image that has that plugin and its credentials. "
        "Prefer remote_identity: SERVICE_ACCOUNT."
    ]


def fill_kubeconfig_secret(secret: Json, context: KubeContext) -> Json:
    """Adds a kubeconfig of that one context, with every file that it names inlined."""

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
    name, namespace = context.name, secret["metadata"]["namespace"]
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    }
    return secret | {"stringData": {"config": msgspec.json.encode(document).decode()}}


REGISTRY_SECRET_TYPE = "kubernetes.io/dockerconfigjson"
_REGISTRY_KEY = ".dockerconfigjson"
_HUB = "docker.io"  # what an image with no host is pulled from


def registry_secret_name(plan: ClusterPlan) -> str:
    return f"{plan.backend_name}-registry"


def _registry_host(login: RegistryLogin) -> str:
    server = login.server.rpartition("://")[2].strip("/")
    return _HUB if not server or f".{server.partition('/')[0]}".endswith(f".{_HUB}") else server


def qualify_image(image: str, login: RegistryLogin | None) -> str:
    """Puts the login's registry in front of an image that names none."""
    first, slash, _ = image.partition("/")
    has_host = slash and ("." in first or ":" in first or first == "localhost")
    registry = _registry_host(login) if login else _HUB
    return image if has_host or registry == _HUB else f"{registry}/{image}"


def render_registry_secret(kube: KubePlan) -> list[Json]:
    """The pull Secret, without its content, since a dry run prints it."""
    meta, data = kube.metadata(registry_secret_name(kube.plan)), {_REGISTRY_KEY: "<the registry login>"}
    secret = kinds.SECRET.new(meta, type=REGISTRY_SECRET_TYPE, stringData=data)
    return [secret] if kube.plan.registry_login else []


def fill_registry_secret(secret: Json, login: RegistryLogin) -> Json:
    auth = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    config = {"auths": {_registry_host(login).partition("/")[0]: {"auth": auth}}}
    return secret | {"stringData": {_REGISTRY_KEY: msgspec.json.encode(config).decode()}}
