"""Exposes a cluster's ports, which are those of its head, by a load balancer, an ingress or the pod's IP."""

from __future__ import annotations

import ipaddress
from functools import partial
from urllib.parse import urlsplit

from skyhop.common.tasks import gather_all
from skyhop.providers.error_text import extract_cause
from skyhop.providers.kubernetes import ownership, removal
from skyhop.providers.kubernetes.client import kinds
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.errors import UnknownKind
from skyhop.providers.kubernetes.client.objects import Json, dig, name_of
from skyhop.providers.kubernetes.resolved_config import IngressController, KubePlan
from skyhop.providers.kubernetes.settings import KubeSettings
from skyhop.spec.errors import InvalidRequest, NoCapacity
from skyhop.spec.pod_config import merge_pod_config
from skyhop.spec.ports import host_and_port

MAX_PORTS = 1000
_PRODUCTS = {"k8s.io/ingress-nginx": "nginx", "traefik.io/ingress-controller": "traefik"}
_USUAL_SERVICES = {
    "nginx": ("ingress-nginx/ingress-nginx-controller",),
    "traefik": ("traefik/traefik", "kube-system/traefik"),
}
_MATCHES = {
    "nginx": (("(/|$)(.*)", "ImplementationSpecific"),),
    "traefik": (("", "Exact"), ("/", "Prefix")),  # its Prefix goes by characters, so /80 would take /8080 too
    "other": (("", "Prefix"),),
}
_DEFAULT_CLASS = "ingressclass.kubernetes.io/is-default-class"
_OTHER_MODES = "or set kubernetes.ports to loadbalancer or podip"
_RELAUNCH_HINT = "A cluster keeps its config, so after a change take it down and launch it again."


def _name(kube: KubePlan) -> str:
    return ownership.service_name(kube.plan, "-ports")


def _path_prefix(kube: KubePlan, port: int | str) -> str:
    return f"/skyhop/{kube.namespace}/{kube.plan.backend_name}/{port}"


async def resolve_controller(api: KubeApi, kube: KubePlan) -> None:
    """Sets the ingress controller that the plan's ports need. They may have changed since `prepare`."""
    if kube.settings.ports != "ingress" or not kube.plan.choice.resources.ports:
        kube.resolved.controller = None
    elif kube.resolved.controller is None:
        kube.resolved.controller = await find_controller(api, kube.settings)


async def find_controller(api: KubeApi, settings: KubeSettings) -> IngressController:
    wanted, listed = settings.ingress.class_name, await api.list_if_allowed(kinds.INGRESS_CLASS)
    if listed is None:  # so go by the name
        name = wanted or "nginx"
        return IngressController(name, next((each for each in _PRODUCTS.values() if each in name), "other"))
    classes = [item for item in listed if wanted in (None, name_of(item))]
    if not classes:
        known = ", ".join(map(name_of, listed))
        lack = f"no IngressClass {wanted!r} (it has {known})" if known else "no ingress controller"
        raise InvalidRequest(
            f"Kubernetes context {api.name!r} has {lack}, so ports cannot be opened in ingress mode.",
            hint="Install traefik or ingress-nginx, name a class in kubernetes.ingress.class_name, "
            f"{_OTHER_MODES}.",
        )

    def product_of(item: Json) -> str:
        return _PRODUCTS.get(dig(item, "spec", "controller"), "other")

    def is_default(item: Json) -> bool:
        return bool(dig(item, "metadata", "annotations", _DEFAULT_CLASS) == "true")

    best = max(classes, key=lambda item: (product_of(item) != "other", is_default(item)))
    return IngressController(name_of(best), product_of(best))


def warnings(kube: KubePlan) -> list[str]:
    controller = kube.resolved.controller
    if not controller or controller.product != "other" or kube.settings.ingress.annotations:
        return []
    return [
        f"skyhop cannot tell ingress class {controller.class_name!r} to strip the path prefix, so the "
        "task will see it in each request. Set kubernetes.ingress.annotations to what that controller needs."
    ]


def render(kube: KubePlan) -> list[Json]:
    ports = kube.ports
    if not ports or kube.settings.ports == "podip":
        return []
    if len(ports) > MAX_PORTS:
        raise InvalidRequest(
            f"The task opens {len(ports)} ports.", hint=f"Open at most {MAX_PORTS}, or use podip mode."
        )

    meta, controller = partial(kube.metadata, _name(kube)), kube.resolved.controller
    head = kube.owner_labels | {ownership.RANK: "0"}
    spec = {
        "type": "ClusterIP" if controller else "LoadBalancer",
        "selector": head,
        "ports": [{"name": f"port-{port}", "port": port, "targetPort": port} for port in ports],
    }
    objects = [kinds.SERVICE.new(meta(), spec=spec)]
    if controller and controller.product == "traefik":
        longest_first = [_path_prefix(kube, port) for port in reversed(ports)]  # or /80 would cut /8080 short
        objects.append(kinds.MIDDLEWARE.new(meta(), spec={"stripPrefix": {"prefixes": longest_first}}))
    if controller:
        objects.append(_ingress(kube, controller, meta()))
    return objects


def _ingress(kube: KubePlan, controller: IngressController, meta: Json) -> Json:
    annotations = {}
    if controller.product == "nginx":
        annotations = {
            "nginx.ingress.kubernetes.io/use-regex": "true",
            "nginx.ingress.kubernetes.io/rewrite-target": "/$2",
        }
    for key, value in kube.settings.ingress.annotations.items():
        annotations[key] = value.replace("{prefix}", _path_prefix(kube, "").rstrip("/"))
    meta = merge_pod_config(meta, {"annotations": annotations})
    if controller.product == "traefik":  # after the user's own, which may be what asks for a login
        key = "traefik.ingress.kubernetes.io/router.middlewares"
        chain = (meta["annotations"].get(key), f"{kube.namespace}-{_name(kube)}@kubernetescrd")
        meta["annotations"][key] = ",".join(filter(None, chain))
    paths = [
        {
            "path": _path_prefix(kube, port) + suffix,
            "pathType": path_type,
            "backend": {"service": {"name": _name(kube), "port": {"number": port}}},
        }
        for port in kube.ports
        for suffix, path_type in _MATCHES[controller.product]
    ]
    rule: Json = {"http": {"paths": paths}}
    if (host := urlsplit(_configured_url(kube.settings)).hostname) and not _is_ip(host):
        rule["host"] = host
    return kinds.INGRESS.new(meta, spec={"ingressClassName": controller.class_name, "rules": [rule]})


def _configured_url(settings: KubeSettings) -> str:
    host = (settings.ingress.host or "").rstrip("/")
    return f"http://{host}" if host and "://" not in host else host


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


async def create(api: KubeApi, item: Json, *, dry_run: bool = False) -> bool:
    try:
        return await api.create(item, dry_run=dry_run)
    except UnknownKind:
        if kinds.of(item) is kinds.MIDDLEWARE:
            raise InvalidRequest(
                f"Kubernetes context {api.name!r} lacks traefik's Middleware resource, which strips the "
                "path prefix.",
                hint=f"Install traefik's CRDs, {_OTHER_MODES}.",
            ) from None
        raise


async def apply(api: KubeApi, kube: KubePlan) -> None:
    await resolve_controller(api, kube)
    wanted = {kinds.of(item): item for item in render(kube)}
    found = await removal.find(api, kube.namespace, kube.owner_labels, removal.NETWORK_KINDS)
    existing = {kind: item for kind, item in found if name_of(item) == _name(kube)}
    for kind, item in wanted.items():
        if kind in existing:
            await api.request("PATCH", kind.path(kube.namespace, _name(kube)), item)
        else:
            await create(api, item)
    await gather_all(api.delete(kind, item) for kind, item in existing.items() if kind not in wanted)


def _balancer_address(item: Json | None) -> str | None:
    points = dig(item, "status", "loadBalancer", "ingress") or ()
    return next((host for point in points if (host := point.get("ip") or point.get("hostname"))), None)


async def balancer_endpoints(api: KubeApi, kube: KubePlan) -> dict[int, str]:
    service = await api.get(kinds.SERVICE.path(kube.namespace, _name(kube)))
    if service is None:
        raise NoCapacity(f"The Service {_name(kube)} does not exist.", hint="Launch again to open its ports.")
    if host := _balancer_address(service):
        return {port: host_and_port(host, port) for port in kube.ports}
    message = f"The Service {_name(kube)} in context {api.name!r} has no address yet."
    if event := await api.main_event(service):
        raise NoCapacity(f"{message} Its controller says: {extract_cause(event.get('message', ''))}.")
    raise NoCapacity(
        f"{message} No controller has taken it up, so the cluster probably has no load balancers.",
        hint="Install one such as MetalLB, set kubernetes.ports to ingress or podip, or use "
        f"`skyhop port-forward`. {_RELAUNCH_HINT}",
    )


def _service_url(service: Json) -> str | None:
    ports = service["spec"].get("ports") or [{}]
    http_port = next((p for p in ports if p.get("port") == 80 or p.get("name") in ("http", "web")), ports[0])
    scheme = "https" if http_port.get("port") == 443 else "http"
    if host := _balancer_address(service) or next(iter(service["spec"].get("externalIPs") or ()), None):
        return f"{scheme}://{host_and_port(host, http_port['port'])}".removesuffix(":80")
    named = dig(service, "metadata", "annotations", "skypilot.co/external-ip")
    if http_port.get("nodePort") and (named or service["spec"].get("type") == "NodePort"):
        return f"{scheme}://{host_and_port(named or 'localhost', http_port['nodePort'])}"
    return None


async def _ingress_url(api: KubeApi, kube: KubePlan) -> str | None:
    usual = _USUAL_SERVICES.get(kube.resolved.controller.product, ()) if kube.resolved.controller else ()
    for place in [kube.settings.ingress.service] if kube.settings.ingress.service else usual:
        namespace, _, name = place.rpartition("/")
        service = await api.get(kinds.SERVICE.path(namespace or kube.namespace, name), tolerate=(403, 404))
        if service and (url := _service_url(service)):
            return url
    host = _balancer_address(await api.get(kinds.INGRESS.path(kube.namespace, _name(kube))))
    return f"http://{host_and_port(host, 80)}".removesuffix(":80") if host else None


async def ingress_endpoints(api: KubeApi, kube: KubePlan) -> dict[int, str]:
    await resolve_controller(api, kube)
    url = _configured_url(kube.settings) or await _ingress_url(api, kube)
    if not url:
        raise NoCapacity(
            f"The ingress controller of context {api.name!r} has published no address for {_name(kube)}.",
            hint="Check that it runs, or give its address in kubernetes.ingress.host or its Service in "
            f".service. {_RELAUNCH_HINT}",
        )
    return {port: url + _path_prefix(kube, port) for port in kube.ports}
