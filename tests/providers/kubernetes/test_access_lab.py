"""The ways of reaching a real API server, and what a user with few rights can do there."""

import base64
import json
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from skyhop.providers.base import Phase
from skyhop.providers.kubernetes.client import kubeconfig
from skyhop.spec.errors import AccessDenied, Unreachable
from skyhop.spec.types import VolumeSpec
from tests.providers.kubernetes.plans import NON_ROOT, plan_for, shell
from tests.providers.kubernetes.stand_ins import Proxy
from tests.waiting import eventually

pytestmark = pytest.mark.lab


def limited(bench, kube, **options):
    """The kubeconfig of an account with exactly what `k8s rbac` prints."""
    kube.apply(*bench.provider.manifest("rbac", kube.access(), options))
    return kube.write_kubeconfig("limited", user={"token": kube.token("skyhop")})


async def test_the_least_rbac_runs_the_main_flows(bench, kube):
    access = kube.access(limited(bench, kube))
    result = await bench.provider.check(access)
    assert result.status == "enabled"
    assert [finding.fix.split()[-1] for finding in result.findings] == [
        "--jobs`.",
        "--volumes`.",
        "--ports`.",
        "--nodes`.",
    ]
    assert [offer.any_accelerator for offer in await bench.provider.offers(access, None)] == [True]
    with pytest.raises(AccessDenied, match="may not list the nodes"):
        await bench.provider.accelerators(access, None)

    plan = await plan_for(bench, access, nodes=2, gpus=("L4", 1))
    assert "RuntimeClass" in (await bench.provider.prepare(plan)).warnings[0]
    await bench.provider.validate(plan)
    nodes = await bench.running(plan)
    assert kube.get("pod", plan.node_name(0))["spec"]["nodeName"] == "node2"
    assert await shell(bench, plan, "httpd -p 8080; hostname", rank=1) == plan.node_name(1)
    stream = await bench.provider.forward(plan, 1, 8080)
    await stream.write(b"GET / HTTP/1.0\r\n\r\n")
    assert (await stream.read()).startswith(b"HTTP/1.")
    await stream.close()
    await bench.retire(plan, nodes[0].root)
    assert b"retired" in b"".join([part async for part in bench.provider.last_report(plan, 0)])
    assert len(await bench.provider.list(plan)) == 1
    await bench.remove(plan)
    assert kube.names() == []


async def test_the_optional_rights_are_enough_for_their_features(bench, kube):
    path = limited(bench, kube, volumes=True, ports=True, nodes=True, jobs=True, identity=True)
    access = kube.access(path, remote_identity="SERVICE_ACCOUNT")
    assert not [f for f in (await bench.provider.check(access)).findings if "rights" in f.problem]
    assert all(node.free is not None for node in (await bench.provider.accelerators(access, None)).nodes)
    spec = VolumeSpec("data", "k8s-pvc", size_gb=1, config={"storage_class_name": "unseen"})
    volume = await bench.provider.prepare_volume(spec, access)
    await bench.provider.ensure_volume(volume)
    assert not (await bench.provider.observe_volume(volume)).ready
    await eventually(lambda: bench.provider.delete_volume(volume))

    plan = await plan_for(bench, access, resources={"ports": ("80",)})
    await bench.running(plan)
    await bench.provider.open_ports(plan)
    token = await shell(bench, plan, "cat /var/run/secrets/kubernetes.io/serviceaccount/token")
    inside = kube.access(kube.write_kubeconfig("inside", user={"token": token}))
    assert (await bench.provider.check(inside)).status == "enabled"
    await bench.remove(plan)
    assert kube.names() == []


async def test_check_lists_all_that_is_missing_and_pods_alone_still_launch(bench, kube):
    account, role, binding = bench.provider.manifest("rbac", kube.access(), {})
    kube.apply(account, binding)
    access = kube.access(kube.write_kubeconfig("bare", user={"token": kube.token("skyhop")}))
    result = await bench.provider.check(access)
    (blocking,) = [finding for finding in result.findings if finding.blocking]
    assert (result.status, len(result.findings)) == ("disabled", 9)
    assert "create, delete, list, watch on pods; create, get on pods/exec" in blocking.problem
    assert f"skyhop k8s rbac --namespace {kube.name}" in blocking.fix
    plan = await plan_for(bench, access, nodes=2)
    with pytest.raises(AccessDenied, match="cannot list resource"):
        await bench.provider.observe(plan)

    kube.apply(
        role | {"rules": [rule for rule in role["rules"] if rule["resources"][0] in ("pods", "pods/exec")]}
    )
    assert "no DNS names" in (await bench.provider.prepare(plan)).warnings[0]
    await bench.restart()
    await bench.retire(plan, (await bench.running(plan))[0].root)
    assert b"retired" in b"".join([part async for part in bench.provider.last_report(plan, 0)])
    with pytest.raises(AccessDenied, match="forbids portforward"):
        await bench.provider.forward(plan, 1, 80)


async def test_exec_plugin_is_run_again_when_its_token_is_refused(bench, kube):
    good = kube.config()["users"][0]["user"]["token"]
    expiry = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    for name, token in (("first", "revoked"), ("next", good)):
        (kube.folder / name).write_text(
            json.dumps({"status": {"token": token, "expirationTimestamp": expiry}})
        )
    plugin = kube.folder / "login"
    plugin.write_text('#!/bin/sh\ncd "$HOME"; echo "$AWS_PROFILE" >>runs; cat first; cp next first\n')
    plugin.chmod(0o700)
    user = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "./login"}}
    access = kube.access(kube.write_kubeconfig("plugin", user=user), remote_identity="LOCAL_CREDENTIALS")
    plan = await plan_for(bench, replace(access, env=access.env | {"AWS_PROFILE": "team"}))
    await bench.running(plan)
    assert (kube.folder / "runs").read_text() == "team\nteam\n"
    assert "logs in with the plugin" in (await bench.provider.prepare(plan)).warnings[0]


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_through_a_proxy_that_breaks_and_heals(bench, kube, scheme):
    async with Proxy(kube.config()["clusters"][0]["cluster"]["server"]) as proxy:
        cluster = {"proxy-url": f"{scheme}://{proxy.address}"}
        plan = await plan_for(bench, kube.access(kube.write_kubeconfig("proxied", cluster=cluster)))
        before = await bench.running(plan)
        channel = await bench.provider.exec(plan, 0, ["cat"])
        assert len(proxy.asked) >= 2

        proxy.cut()
        with pytest.raises(Unreachable):
            await channel.read()
        await channel.close()
        with pytest.raises(Unreachable, match=r"through proxy 127\.0\.0\.1"):
            await bench.until(plan, lambda nodes: nodes != before)
        proxy.down = False
        await bench.woken(plan)
        assert await bench.provider.observe(plan) == before
        assert await shell(bench, plan, "echo back") == "back"


async def test_untrusted_certificate_and_refused_token_are_named(bench, kube):
    wrong_name = kube.write_kubeconfig("name", cluster={"tls-server-name": "other.test"})
    with pytest.raises(AccessDenied, match="is not trusted: Hostname mismatch"):
        await bench.provider.offers(kube.access(wrong_name), None)
    stale = kube.write_kubeconfig("stale", user={"token": "revoked"})
    (finding,) = (await bench.provider.check(kube.access(stale))).findings
    assert (finding.problem, finding.fix) == (
        f"Kubernetes context '{kube.context}' refused the credentials.",
        "Log in again.",
    )
    kube.write_kubeconfig("stale")
    assert await bench.provider.offers(kube.access(stale), None)


async def test_in_cluster(bench, kube, monkeypatch):
    limited(bench, kube)
    cluster = kube.config()["clusters"][0]["cluster"]
    (kube.folder / "ca.crt").write_bytes(base64.b64decode(cluster["certificate-authority-data"]))
    (kube.folder / "token").write_text(kube.token("skyhop"))
    (kube.folder / "namespace").write_text(kube.name)
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT_DIR", kube.folder)
    host, port = cluster["server"].removeprefix("https://").split(":")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", port)
    plan = await plan_for(bench, kube.access(kube.folder / "absent"))
    assert plan.choice.offer.region == "in-cluster"
    await bench.provider.ensure(plan, [0])
    assert kube.names() == [f"pod/{plan.node_name(0)}"]


async def test_a_plan_keeps_its_place_when_the_kubeconfig_moves_on(bench, kube):
    path = kube.write_kubeconfig("moving")
    plan = await plan_for(bench, kube.access(path))
    await bench.running(plan)
    kube.await_statuses()
    config = kube.config() | {"current-context": "elsewhere"}
    config["contexts"][0]["context"]["namespace"] = "default"
    path.write_text(json.dumps(config))
    await bench.restart()
    assert (await bench.provider.observe(await bench.prepare(plan)))[0].phase is Phase.RUNNING

    config["clusters"][0]["cluster"] = {"server": "https://localhost:1"}
    path.write_text(json.dumps(config))
    with pytest.raises(AccessDenied, match="now points to another Kubernetes cluster"):
        await bench.provider.observe(plan)


async def test_uploaded_kubeconfig_works_and_is_never_rendered(bench, kube):
    config = {"spec": {"securityContext": NON_ROOT}}
    plan = await plan_for(bench, kube.access(remote_identity="LOCAL_CREDENTIALS", pod_config=config))
    assert kube.config()["users"][0]["user"]["token"] not in json.dumps(bench.provider.render(plan))
    await bench.running(plan)
    (kube.folder / "uploaded").write_text(
        await shell(bench, plan, 'test ! -e /var/run/secrets; cat "$KUBECONFIG"')
    )
    assert plan.node_name(0) in kube.kubectl("get", "pods", f"--kubeconfig={kube.folder / 'uploaded'}")
    await bench.remove(plan)
    assert kube.names() == []
