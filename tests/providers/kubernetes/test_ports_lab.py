import json
import socket
import subprocess

import aiohttp
import pytest

from skyhop.spec.errors import InvalidRequest, NoCapacity
from tests.providers.kubernetes.plans import plan_for, shell, with_ports
from tests.waiting import eventually

pytestmark = pytest.mark.lab

_TRAEFIK_KINDS = (
    "IngressRoute", "IngressRouteTCP", "IngressRouteUDP", "Middleware", "MiddlewareTCP", "ServersTransport",
    "ServersTransportTCP", "TLSOption", "TLSStore", "TraefikService",
)  # fmt: skip


async def serve(bench, plan, *ports):
    await bench.running(plan)
    for port in ports:
        await shell(
            bench,
            plan,
            f"mkdir -p /w{port}; echo page {port} >/w{port}/index.html; httpd -p {port} -h /w{port}",
        )


async def fetch(url):
    async def attempt():
        try:
            async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(2)) as response:
                return response.ok and (await response.text()).strip()
        except (aiohttp.ClientError, TimeoutError):
            return None

    return await eventually(attempt, 30)


async def test_load_balancer_and_pod_ip(bench, kube):
    provider = bench.provider
    plan = await plan_for(
        bench, kube.access(custom_metadata={"labels": {"team": "a"}}), resources={"ports": ("80",)}
    )
    await serve(bench, plan, 80, 81)
    with pytest.raises(NoCapacity, match="probably has no load balancers"):
        await provider.endpoints(plan)

    plan = with_ports(plan, "80-81")
    await provider.open_ports(plan)
    (service,) = kube.get("services", "-l", "team=a")["items"]
    assert await fetch(f"http://172.30.0.11:{service['spec']['ports'][1]['nodePort']}") == "page 81"
    for point, host in (({"hostname": "lb.test"}, "lb.test"), ({"ip": "172.30.0.200"}, "172.30.0.200")):
        kube.patch_status("service", service["metadata"]["name"], {"loadBalancer": {"ingress": [point]}})
        assert await provider.endpoints(plan) == {80: f"{host}:80", 81: f"{host}:81"}
    await provider.open_ports(with_ports(plan))
    assert kube.names("services") == []

    direct = await plan_for(
        bench, kube.access(ports="podip"), resources={"ports": ("80",)}, cluster_id=plan.cluster_id
    )
    await provider.open_ports(direct)
    assert kube.names("services") == []
    assert await fetch(f"http://{(await provider.endpoints(direct))[80]}") == "page 80"


def _definition(kind):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.traefik.io"},
        "spec": {
            "group": "traefik.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture
def traefik(kube):
    """A real controller on loopback that serves this namespace alone. Gives its port."""
    definitions = json.dumps(
        {"apiVersion": "v1", "kind": "List", "items": list(map(_definition, _TRAEFIK_KINDS))}
    )
    kube.kubectl("apply", "-f", "-", stdin=definitions)  # they stay, as another run may be using them
    kube.kubectl("wait", "--for=condition=Established", "crd/middlewares.traefik.io")
    meta, spec = {"name": kube.name}, {"controller": "traefik.io/ingress-controller"}
    kube.apply({"apiVersion": "networking.k8s.io/v1", "kind": "IngressClass", "metadata": meta, "spec": spec})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        f"--entrypoints.web.address=127.0.0.1:{port}",
        f"--providers.kubernetesingress.namespaces={kube.name}",
        f"--providers.kubernetescrd.namespaces={kube.name}",
        "--providers.providersthrottleduration=100ms",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    ]
    env = kube.access().env
    with open(kube.folder / "traefik.log", "wb") as log:
        process = subprocess.Popen(["traefik", *flags], env=env, cwd=kube.folder, stdout=log, stderr=log)
    yield port
    process.kill()
    process.wait()


async def test_page_through_traefik_with_the_least_rights(bench, kube, traefik):
    kube.apply(*bench.provider.manifest("rbac", kube.access(), {"ingress": True}))
    path = kube.write_kubeconfig("limited", user={"token": kube.token("skyhop")})
    ingress = {"class_name": kube.name, "host": f"localhost:{traefik}"}
    plan = await plan_for(
        bench, kube.access(path, ports="ingress", ingress=ingress), resources={"ports": ("80",)}
    )
    await serve(bench, plan, 80, 8080)
    plan = with_ports(plan, "80", "8080")
    await bench.provider.open_ports(plan)
    endpoints = await bench.provider.endpoints(plan)
    assert endpoints[80] == f"http://localhost:{traefik}/skyhop/{kube.name}/{plan.backend_name}/80"
    assert await fetch(f"{endpoints[8080]}/index.html") == "page 8080"
    assert await fetch(endpoints[80]) == "page 80"
    await bench.remove(plan)
    assert kube.names("pods,services,ingresses,middlewares") == []


async def test_nginx_ingress_is_accepted_and_its_address_is_found(bench, kube):
    access = kube.access(ports="ingress", ingress={"class_name": kube.name, "service": f"{kube.name}/front"})
    with pytest.raises(InvalidRequest, match=r"no (ingress controller|IngressClass).*Install traefik"):
        await plan_for(bench, access, resources={"ports": ("80",)})
    meta, spec = {"name": kube.name}, {"controller": "k8s.io/ingress-nginx"}
    kube.apply({"apiVersion": "networking.k8s.io/v1", "kind": "IngressClass", "metadata": meta, "spec": spec})
    plan = await plan_for(bench, access, resources={"ports": ("80",)})
    await bench.provider.open_ports(plan)
    (ingress,) = kube.get("ingresses")["items"]
    assert ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/rewrite-target"] == "/$2"
    with pytest.raises(NoCapacity, match=r"has published no address.*launch it again"):
        await bench.provider.endpoints(plan)

    kube.patch_status(
        "ingress", ingress["metadata"]["name"], {"loadBalancer": {"ingress": [{"hostname": "in.test"}]}}
    )
    assert (await bench.provider.endpoints(plan))[80].startswith("http://in.test/skyhop/")
    kube.kubectl("create", "service", "nodeport", "front", "--tcp=80")
    node_port = kube.get("service", "front")["spec"]["ports"][0]["nodePort"]
    assert (await bench.provider.endpoints(plan))[80].startswith(f"http://localhost:{node_port}/skyhop/")
