"""Exposes a cluster's ports, which are those of its head, by a load balancer, an ingress or the pod's IP."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from skyhop.common.tasks import gather_all
from skyhop.placement.plan import ClusterPlan
from skyhop.providers.error_text import extract_cause
from skyhop.providers.kubernetes import ownership, removal
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.errors import UnknownKind
from skyhop.providers.kubernetes.client.objects import (
    EVENT,
    INGRESS,
    INGRESS_CLASS,
    MIDDLEWARE,
    SERVICE,
    Json,
    dig,
    kind_of,
    name_of,
)
from skyhop.providers.kubernetes.resolved_config import IngressController, KubePlan
from skyhop.providers.kubernetes.settings import KubeSettings
from skyhop.spec.errors import InvalidRequest, NoCapacity
from skyhop.spec.pod_config import merge_pod_config
from skyhop.spec.ports import expand_ports

MAX_PORTS = 1000
_FLAVOURS = {"k8s.io/ingress-nginx": "nginx", "traefik.io/ingress-controller": "traefik"}
_USUAL_SERVICES = {
    "nginx": ("ingress-nginx/ingress-nginx-controller",),
    "traefik": ("traefik/traefik", "kube-system/traefik"),
}
_MATCHES = {
    "nginx": (("(/|$)(.*)", "ImplementationSpecific"),),
    "traefik": (("", "Exact"), ("/", "Prefix")),  # its Prefix goes by characters, so /80 would take /8080 too
    "other": (("", "Prefix"),),
}
_OTHER_MODES = "or set kubernetes.ports to loadbalancer or podip"
_RELAUNCH_HINT = "A cluster keeps its config, so after a change take it down and launch it again."


def port_numbers(plan: ClusterPlan) -> list[int]:
    return expand_ports(plan.choice.resources.ports)


def _service_name(plan: ClusterPlan) -> str:
    return ownership.service_name(plan, "-ports")


def _path_prefix(kube: KubePlan, port: int | str) -> str:
    return f"/skyhop/{kube.namespace}/{kube.plan.backend_name}/{port}"


async def find_controller(api: KubeApi, settings: KubeSettings) -> IngressController:
    wanted = settings.ingress.class_name
    pages = [page["items"] async for page in api.pages(INGRESS_CLASS.path(), tolerate=(403,))]
    if not pages:  # may not look, so go by the name
        name = wanted or "nginx"
        return IngressController(
            name, next((flavour for flavour in _FLAVOURS.values() if flavour in name), "other")
        )
    classes = [item for page in pages for item in page if wanted in (None, name_of(item))]
    if not classes:
        known = ", ".join(name_of(item) for page in pages for item in page)
        lack = f"no IngressClass {wanted!r} (it has {known})" if known else "no ingress controller"
        raise InvalidRequest(
            f"Kubernetes context {api.name!r} has {lack}, so ports cannot be opened in ingress mode.",
            hint="Install traefik or ingress-nginx, name a class in kubernetes.ingress.class_name, "
            f"{_OTHER_MODES}.",
        )

    def flavour(item: Json) -> str:
        return _FLAVOURS.get(dig(item, "spec", "controller"), "other")

    def is_default(item: Json) -> bool:
        return bool(
            dig(item, "metadata", "annotations", "ingressclass.kubernetes.io/is-default-class") == "true"
        )

    best = max(classes, key=lambda item: (flavour(item) != "other", is_default(item)))
    return IngressController(name_of(best), flavour(best))


def warnings(kube: KubePlan) -> list[str]:
    controller = kube.resolved.controller
    if not controller or controller.flavour != "other" or kube.settings.ingress.annotations:
        return []
    return [
        f"skyhop cannot tell ingress class {controller.class_name!r} to strip the path prefix, so the "
        "task will see it in each request. Set kubernetes.ingress.annotations to what that controller needs."
    ]


def render(kube: KubePlan) -> list[Json]:
    ports = port_numbers(kube.plan)
    if not ports or kube.settings.ports == "podip":
        return []
    if len(ports) > MAX_PORTS:
        raise InvalidRequest(
            f"The task opens {len(ports)} ports.", hint=f"Open at most {MAX_PORTS}, or use podip mode."
        )

    def meta() -> Json:
        return kube.metadata(_service_name(kube.plan))

    head = kube.owner_labels | {ownership.RANK: "0"}
    spec = {
        "type": "ClusterIP" if kube.resolved.controller else "LoadBalancer",
        "selector": head,
        "ports": [{"name": f"port-{port}", "port": port, "targetPort": port} for port in ports],
    }
    objects = [SERVICE.new(meta(), spec=spec)]
    if kube.resolved.controller and kube.resolved.controller.flavour == "traefik":
        longest_first = [_path_prefix(kube, port) for port in reversed(ports)]  # or /80 would cut /8080 short
        objects.append(MIDDLEWARE.new(meta(), spec={"stripPrefix": {"prefixes": longest_first}}))
    if kube.resolved.controller:
        objects.append(_ingress(kube, kube.resolved.controller, meta()))
    return objects


def _ingress(kube: KubePlan, controller: IngressController, meta: Json) -> Json:
    annotations = {}
    if controller.flavour == "nginx":
        annotations = {
            "nginx.ingress.kubernetes.io/use-regex": "true",
            "nginx.ingress.kubernetes.io/rewrite-target": "/$2",
        }
    for key, value in kube.settings.ingress.annotations.items():
        annotations[key] = value.replace("{prefix}", _path_prefix(kube, "").rstrip("/"))
    meta = merge_pod_config(meta, {"annotations": annotations})
    if controller.flavour == "traefik":  # after the user's own, which may be what asks for a login
        key = "traefik.ingress.kubernetes.io/router.middlewares"
        chain = (meta["annotations"].get(key), f"{kube.namespace}-{_service_name(kube.plan)}@kubernetescrd")
        meta["annotations"][key] = ",".join(filter(None, chain))
    paths = [
        {
            "path": _path_prefix(kube, port) + suffix,
            "pathType": path_type,
            "backend": {"service": {"name": _service_name(kube.plan), "port": {"number": port}}},
        }
        for port in port_numbers(kube.plan)
        for suffix, path_type in _MATCHES[controller.flavour]
    ]
    rule: Json = {"http": {"paths": paths}}
    if (host := urlsplit(_configured_url(kube.settings)).hostname) and not _is_ip(host):
        rule["host"] = host
    return INGRESS.new(meta, spec={"ingressClassName": controller.class_name, "rules": [rule]})


def _configured_url(settings: KubeSettings) -> str:
    host = (settings.ingress.host or "").rstrip("/")
    return f"http://{host}" if host and "://" not in host else host


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def create(api: KubeApi, item: Json, *, dry_run: bool = False) -> bool:
    try:
        return await api.create(item, dry_run=dry_run)
    except UnknownKind:
        if kind_of(item) is MIDDLEWARE:
            raise InvalidRequest(
                f"Kubernetes context {api.name!r} lacks traefik's Middleware resource, which strips the "
                "path prefix.",
                hint=f"Install traefik's CRDs, {_OTHER_MODES}.",
            ) from None
        raise


async def apply(api: KubeApi, kube: KubePlan) -> None:
    wanted = {kind_of(item): item for item in render(kube)}
    found = await removal.find(api, kube.namespace, kube.owner_labels, (INGRESS, MIDDLEWARE, SERVICE))
    existing = {kind: item for kind, item in found if name_of(item) == _service_name(kube.plan)}
    for kind, item in wanted.items():
        if kind in existing:
            await api.request("PATCH", kind.path(kube.namespace, _service_name(kube.plan)), item)
        else:
            await create(api, item)
    await gather_all(api.delete(kind, item) for kind, item in existing.items() if kind not in wanted)


def _balancer_address(item: Json | None) -> str | None:
    points = dig(item, "status", "loadBalancer", "ingress") or ()
    return next((host for point in points if (host := point.get("ip") or point.get("hostname"))), None)


async def balancer_endpoints(api: KubeApi, kube: KubePlan) -> dict[int, str]:
    service = await api.get(SERVICE.path(kube.namespace, _service_name(kube.plan)))
    if service is None:
        raise NoCapacity(
            f"The Service {_service_name(kube.plan)} does not exist.",
            hint="Launch the task again to open its ports.",
        )
    if host := _balancer_address(service):
        return {port: host_and_port(host, port) for port in port_numbers(kube.plan)}
    query = {"fieldSelector": f"involvedObject.uid={service['metadata']['uid']}"}
    events = await api.items(EVENT.path(kube.namespace), query, tolerate=(403,))
    events.sort(key=lambda event: (event.get("type") == "Warning", event.get("lastTimestamp") or ""))
    message = f"The Service {_service_name(kube.plan)} in context {api.name!r} has no address yet."
    if events:
        raise NoCapacity(f"{message} Its controller says: {extract_cause(events[-1].get('message', ''))}.")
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
    usual = _USUAL_SERVICES.get(kube.resolved.controller.flavour, ()) if kube.resolved.controller else ()
    for place in [kube.settings.ingress.service] if kube.settings.ingress.service else usual:
        namespace, _, name = place.rpartition("/")
        service = await api.get(SERVICE.path(namespace or kube.namespace, name), tolerate=(403, 404))
        if service and (url := _service_url(service)):
            return url
    host = _balancer_address(await api.get(INGRESS.path(kube.namespace, _service_name(kube.plan))))
    return f"http://{host_and_port(host, 80)}".removesuffix(":80") if host else None


async def ingress_endpoints(api: KubeApi, kube: KubePlan) -> dict[int, str]:
    url = _configured_url(kube.settings) or await _ingress_url(api, kube)
    if not url:
        raise NoCapacity(
            f"The ingress controller of context {api.name!r} has published no address for "
            f"{_service_name(kube.plan)}.",
            hint="Check that it runs, or give its address in kubernetes.ingress.host or its Service in "
            f".service. {_RELAUNCH_HINT}",
        )
    return {port: url + _path_prefix(kube, port) for port in port_numbers(kube.plan)}
