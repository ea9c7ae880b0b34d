import asyncio
import base64
import json
import os
import ssl
import sys
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from skyhop.placement.plan import Access
from skyhop.providers.kubernetes.client import credentials, kubeconfig
from skyhop.providers.kubernetes.client.credentials import CredentialCache
from skyhop.providers.kubernetes.settings import settings_for
from skyhop.spec.errors import AccessDenied, Unreachable
from tests.providers.kubernetes.stand_ins import write_kubeconfig

URL = "https://127.0.0.1:1"


def env_of(*paths):
    return {"KUBECONFIG": os.pathsep.join(map(str, paths))}


def test_files_merge_with_the_first_winning_and_a_broken_one_left_out(tmp_path):
    (tmp_path / "sub").mkdir()
    broken = tmp_path / "broken"
    broken.write_text("users:\n- token: [hunter2\n")
    first = write_kubeconfig(tmp_path / "first", {"a": URL})
    second = write_kubeconfig(
        tmp_path / "sub" / "second", {"a": f"{URL}2", "b/c": f"{URL}3/"}, {"tokenFile": "t"}, "b/c"
    )
    env = env_of(tmp_path / "absent", broken, first, "", second, os.devnull)
    config = kubeconfig.load(env)
    assert (config.current, config.contexts) == ("a", ["a", "b/c"])
    assert config.problems == (f"The kubeconfig {broken} is not valid YAML at line 3.",)
    assert kubeconfig.resolve(env, "a").cluster.server == URL
    other = kubeconfig.resolve(env, "b/c")
    assert (other.cluster.server, other.user.token_file) == (f"{URL}3", str(tmp_path / "sub" / "t"))
    with pytest.raises(AccessDenied, match=r"not valid YAML.*no context 'z'.*known: a, b/c"):
        kubeconfig.resolve(env, "z")
    assert "secret" not in repr((config, kubeconfig.resolve(env, "a")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    text = "contexts:\r\n- name: 7\r\n  context: {cluster: c}\r\n"
    text += "clusters:\r\n- {name: c, cluster: {server: localhost}}\r\n"
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube" / "config").write_bytes(text.encode(encoding))
    assert kubeconfig.resolve({"HOME": str(tmp_path)}, "7").namespace == "default"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"- " * 200_000, "nested more than 50 deep"),
        (b"just text", "not a YAML map"),
        (b"\xff\x00\x01", "not valid YAML"),
        (b"a: 2024-99-99", "not valid YAML"),
        (b"contexts: [{name: a, context: {cluster: c}}]", "no cluster 'c'"),
        (
            b"contexts: [{name: a, context: {cluster: c}}]\nclusters: [{name: c}]",
            "missing required field `server`",
        ),
        (
            b"contexts: [{name: a, context: {cluster: c}}]\nclusters: [{name: c, cluster: {server: 'x:y'}}]",
            "HOST",
        ),
    ],
    ids=range(7),
)
def test_bad_files_are_named(tmp_path, content, said):
    (tmp_path / "config").write_bytes(content)
    with pytest.raises(AccessDenied, match=said):
        kubeconfig.resolve(env_of(tmp_path / "config"), "a")


async def test_contexts_and_their_config(mocked, server):
    write_kubeconfig(server.kubeconfig, dict.fromkeys(("a", "b", "ssh-pool"), server.url), current="b")
    regions = mocked.provider.regions
    assert regions(server.access(), None) == ["b"]
    assert regions(server.access(allowed_contexts="all"), None) == ["a", "b"]
    assert regions(server.access(allowed_contexts=["b", "a"]), None) == ["b", "a"]
    assert await mocked.provider.offers(server.access(), "a")
    with pytest.raises(AccessDenied, match=r"not in kubernetes\.allowed_contexts"):
        await mocked.provider.offers(server.access(allowed_contexts=["b"]), "a")

    general = {"namespace": "g", "provision_timeout": 1, "remote_identity": {"a*": "robot"}}
    config = {"kubernetes": general | {"context_configs": {"a": {"namespace": "c", "provision_timeout": 2}}}}
    access = Access({}, config, {"kubernetes": {"provision_timeout": 3}})
    seen = [
        (s.namespace, s.provision_timeout, s.remote_identity) for s in (settings_for(access, c) for c in "ab")
    ]
    assert seen == [("c", 3, "robot"), ("g", 3, "NO_UPLOAD")]


async def test_no_kubeconfig_at_all(mocked, tmp_path):
    access = Access({"HOME": str(tmp_path)})
    result = await mocked.provider.check(access)
    assert (result.status, result.findings[0].problem) == (
        "disabled",
        f"There is no context in {tmp_path}/.kube/config.",
    )
    with pytest.raises(AccessDenied, match="No Kubernetes context"):
        await mocked.provider.offers(access, *mocked.provider.regions(access, None))


def login(tmp_path, script, **plugin):
    user = {
        "exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
        | plugin
    }
    return CredentialCache(
        kubeconfig.resolve(env_of(write_kubeconfig(tmp_path / "config", {"a": URL}, user)), "a")
    )


async def test_plugin_runs_once_for_many_and_again_on_expiry(tmp_path, monkeypatch):
    expiry = datetime.now(UTC) + timedelta(minutes=15)
    reply = json.dumps({"status": {"token": "t", "expirationTimestamp": expiry.isoformat()}})
    script = f"""echo "$KUBERNETES_EXEC_INFO" >>"$RUNS"; echo '{reply}'"""
    user = login(
        tmp_path, script, env=[{"name": "RUNS", "value": f"{tmp_path}/runs"}], provideClusterInfo=True
    )
    held = await asyncio.gather(*(user.get() for _ in range(10)))
    assert held[9].headers == (("Authorization", "Bearer t"),)
    assert json.loads((tmp_path / "runs").read_text())["spec"]["cluster"]["server"] == URL
    monkeypatch.setattr(credentials.time, "time", expiry.timestamp)
    await user.get()
    assert len((tmp_path / "runs").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("script", "plugin", "said"),
    [
        ("", {"command": "no-such-login", "installHint": "Get it\nthere."}, "cannot be run.*Get it there"),
        ("echo session expired >&2; exit 3", {}, r"exit code 3: session expired\. Log in again"),
        ("echo hunter2", {}, "did not print an ExecCredential with a token or a certificate.$"),
    ],
)
async def test_plugin_failures(tmp_path, script, plugin, said):
    with pytest.raises(AccessDenied, match=said):
        await login(tmp_path, script, **plugin).get()


async def test_plugin_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "PLUGIN_TIMEOUT_S", 0.1)
    with pytest.raises(Unreachable, match="run it in a terminal"):
        await login(tmp_path, "sleep 600").get()


async def test_plugin_that_hangs_while_its_browser_holds_its_output(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "PLUGIN_TIMEOUT_S", 0.3)
    browser = f"{sys.executable} -Sc 'import os, time; os.setsid(); time.sleep(6)'"
    with pytest.raises(Unreachable, match="run it in a terminal"):
        await asyncio.wait_for(login(tmp_path, f"{browser} & wait").get(), 5)


def self_signed():
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    now, hour, pem = datetime.now(UTC), timedelta(hours=1), serialization.Encoding.PEM
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - hour, now + hour)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
    )
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return builder.sign(key, hashes.SHA256()).public_bytes(pem), key.private_bytes(pem, *plain)


@pytest.mark.parametrize("source", ["kubeconfig", "plugin"])
async def test_client_certificate(mocked, server, tmp_path, source):
    certificate, key = self_signed()
    (tmp_path / "both.pem").write_bytes(certificate + key)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=certificate.decode())
    tls.load_cert_chain(tmp_path / "both.pem")
    tls.verify_mode = ssl.CERT_REQUIRED
    url = await server.also_over(tls)
    inline = base64.b64encode(certificate).decode()
    issued = json.dumps(
        {"status": {"clientCertificateData": certificate.decode(), "clientKeyData": key.decode()}}
    )
    user = {
        "kubeconfig": {"client-certificate-data": inline, "client-key": "both.pem"},
        "plugin": {"exec": {"apiVersion": "v1", "command": "printf", "args": ["%s", issued]}},
    }[source]
    config = json.loads(write_kubeconfig(server.kubeconfig, {"a": url}, user).read_text())
    with pytest.raises(AccessDenied, match="is not trusted: self"):
        await mocked.provider.offers(server.access(), None)
    config["clusters"][0]["cluster"]["certificate-authority-data"] = inline
    server.kubeconfig.write_text(json.dumps(config))
    assert await mocked.provider.offers(server.access(), None)
