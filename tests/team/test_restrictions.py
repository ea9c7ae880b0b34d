"""What a remote caller's task, config and files can and cannot reach."""

import hashlib

import pytest
import yaml

from skyhop.control.admission import allowlist
from skyhop.placement.plan import Access
from skyhop.providers.slurm import login_node
from skyhop.spec.errors import InvalidRequest, PermissionDeniedError, SkyhopError
from skyhop.store import rows
from skyhop.wire import files
from skyhop.wire.files import FILE, SIZE, Entry, Manifest
from tests.team.inside import serving
from tests.team.simulated import launch_call, simulated
from tests.team.walks import core

PRIVILEGED = """
{hostNetwork: true}
{hostPID: true}
{hostIPC: 1}
{serviceAccountName: admin}
{automountServiceAccountToken: true}
{nodeName: control}
{priorityClassName: system-node-critical}
{runtimeClassName: plain}
{imagePullSecrets: [{name: theirs}]}
{securityContext: null}
{securityContext: {runAsUser: 0}}
{securityContext: {sysctls: [{name: a, value: b}]}}
{volumes: [{name: a, hostPath: {path: /}}]}
{volumes: [{name: a, hostPath: {}}]}
{volumes: [{name: a, secret: {secretName: theirs}}]}
{volumes: [{name: a, persistentVolumeClaim: {claimName: theirs}}]}
{volumes: [{name: a, projected: {sources: [{serviceAccountToken: {path: t}}]}}]}
{volumes: [{name: servers}], containers: [{volumeMounts: [{name: servers, mountPath: /x}]}]}
{containers: [{volumeMounts: [{mountPath: /data, readOnly: false}]}]}
{containers: [{securityContext: {privileged: true}}]}
{containers: [{securityContext: {capabilities: {add: [SYS_ADMIN]}}}]}
{containers: [{securityContext: {seccompProfile: {type: Unconfined}}}]}
{containers: [{env: [{name: A, valueFrom: {secretKeyRef: {name: theirs, key: k}}}]}]}
{containers: [{env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]}]}
{containers: [{envFrom: [{secretRef: {name: theirs}}]}]}
{containers: [{ports: [{containerPort: 1, hostPort: 1}]}]}
{containers: [{resources: {limits: {nvidia.com/gpu: 8}}}]}
{containers: [{name: servers-sidecar, command: [id]}]}
{containers: [{$patch: delete}]}
{initContainers: [{image: a}]}
{ephemeralContainers: [{name: a}]}
{tolerations: [{operator: Exists}]}
{tolerations: [{key: node-role.kubernetes.io/control-plane}]}
{aFieldOfTomorrow: true}
""".strip().splitlines()

HARMLESS = """
metadata: {labels: {team: a, app.kubernetes.io/name: b}}
spec:
  nodeSelector: {topology.kubernetes.io/zone: a}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  securityContext: {runAsUser: 1000, runAsNonRoot: true}
  volumes: [{name: scratch, emptyDir: {}}]
  containers:
  - env: [{name: A, value: b}, {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
    volumeMounts: [{name: scratch, mountPath: /scratch}]
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
"""


def _pod(spec):
    return {"kubernetes": {"pod_config": {"spec": yaml.safe_load(spec)}}}


@pytest.mark.parametrize("spec", PRIVILEGED)
def test_a_pod_config_gains_no_privilege_unless_it_is_allowed(spec):
    config = _pod(spec)
    for given in (config, {"kubernetes": {"context_configs": {"a.b": config["kubernetes"]}}}):
        with pytest.raises(PermissionDeniedError, match=r"rbac\.allow"):
            allowlist.check_config(given, {}, "It")
        with pytest.raises(PermissionDeniedError):
            allowlist.sift_config(given, {})
        allowlist.check_config(given, {"rbac": {"allow": ["kubernetes.pod_config"]}}, "It")


@pytest.mark.parametrize("spec", PRIVILEGED)
def test_the_entries_that_refusals_name_are_enough(spec):
    allowed = []
    for _ in range(5):
        try:
            return allowlist.check_config(_pod(spec), {"rbac": {"allow": allowed}}, "It")
        except PermissionDeniedError as error:
            allowed.append(str(error).split("`")[1])
    pytest.fail(f"Still refused with {allowed}")


def test_a_harmless_pod_config_is_kept_whole():
    config = {"kubernetes": {"pod_config": yaml.safe_load(HARMLESS)}}
    assert allowlist.sift_config(config, {}) == (config, [])


@pytest.mark.parametrize(
    "task",
    [
        "{resources: {infra: local}}",
        "{resources: {any_of: [{infra: aws}, {infra: local}]}}",
        "{event_callback: id}",
        "{service: {readiness_probe: /, load_balancer: {host: 0.0.0.0}}, resources: {ports: 80}}",
        "{volumes: {/a: {host_path: /etc}}}",
        "{volumes: {/a: {size: 1, config: {namespace: theirs}}}}",
        "{resources: {priority_class: system-node-critical}}",
        "{resources: {labels: {kueue.x-k8s.io/queue-name: theirs}}}",
        "{config: {docker: {run_options: --privileged}}}",
        "{config: {slurm: {sbatch_options: {uid: 0}}}}",
        "{config: {aws: {ssh_proxy_command: id}}}",
        "{config: {kubernetes: {remote_identity: LOCAL_CREDENTIALS}}}",
        "{config: {kubernetes: {namespace: kube-system}}}",
        "{config: {kubernetes: {custom_metadata: {annotations: {iam.amazonaws.com/role: a}}}}}",
        "{config: {kubernetes: {pod_config: {spec: {hostPID: true}}}}}",
    ],
)
async def test_no_kind_of_launch_can_reach_the_server(tmp_path, task):
    task = {"run": "true", **yaml.safe_load(task)}
    call = launch_call("c", task)
    async with serving(tmp_path) as server:
        for user in ("bob", "admin"):
            await server.refused(403, user, "POST", "clusters/launch", call)
            await server.refused(403, user, "POST", "clusters/dryrun", call)
            await server.refused(403, user, "POST", "jobs/launch", {**call, "documents": [task]})
            await server.refused(403, user, "POST", "pools/apply", {**call, "name": "p", "workers": 1})
        if "config" in task:
            await server.refused(
                403, "bob", "POST", "clusters/launch", launch_call("c", {}, overrides=task["config"])
            )


async def test_back_ends_get_the_servers_variables_and_config_and_not_the_callers(tmp_path):
    mine = {"admin_policy": "os.system", "aws": {"ssh_proxy_command": "id", "labels": {"a": "b"}}}
    call = launch_call("c", {}, env={"KUBECONFIG": "/etc/shadow", "PATH": "/tmp"}, config=mine)
    oidc = {"issuer": "https://id.example", "client_id": "a", "client_secret": "hush"}
    async with simulated(tmp_path, {"aws": {"vpc_name": "ours"}, "api_server": {"oidc": oidc}}) as server:
        reply = await server.call("bob", "POST", "clusters/launch", call)
        assert "admin_policy" in reply.headers["x-skyhop-warning"]
        assert "ssh_proxy_command" in reply.headers["x-skyhop-warning"]
        access = (await server.db.run(lambda db: rows.live_cluster(db, "c"))).spec.access
        assert access.confined and access.env["HOME"] == str(tmp_path) and "KUBECONFIG" not in access.env
        assert access.config == {"aws": {"vpc_name": "ours", "labels": {"a": "b"}}, "rbac": {"allow": []}}


async def test_a_task_that_names_a_file_of_the_server_gets_nothing(tmp_path):
    async with simulated(tmp_path) as server:
        for task in ({"workdir": str(tmp_path)}, {"file_mounts": {"~/key": f"{tmp_path}/state/secret.key"}}):
            assert "did not upload" in await server.refused(
                400, "bob", "POST", "clusters/launch", launch_call("c", task)
            )


async def test_volumes_are_their_owners_unless_the_workspace_shares_them(tmp_path):
    volume = {"name": "new", "type": "k8s-pvc", "size": "1Gi"}
    async with serving(tmp_path) as server:
        await server.seed(core.seed)
        for more in ({"use_existing": True}, {"type": "k8s-hostpath", "config": {"host_path": "/etc"}}):
            await server.refused(
                403, "bob", "POST", "volumes/apply", {**launch_call("", {}), "volume": volume | more}
            )
        call = launch_call("c", {"volumes": {"/data": "alices"}})
        await server.refused(403, "bob", "POST", "clusters/launch", call)
        server.configure({"workspaces": {"default": {"allow": ["volumes.shared"]}}})
        assert [each["name"] for each in await server.ok("bob", "GET", "volumes")] == ["alices"]
        await server.ok("bob", "POST", "clusters/launch", call)


def _manifest(content, mtime=0):
    entry = Entry(b"", FILE, 0o644, mtime, len(content), hashlib.sha256(content).digest())
    return files.encode(Manifest(False, [entry]))


async def _upload(server, user, content):
    tree = files.tree_id(_manifest(content))
    assert await server.ok(user, "POST", "files/trees", _manifest(content)) == {"known": True, "missing": [0]}
    await server.ok(user, "POST", f"files/trees/{tree}/blobs", SIZE.pack(len(content)) + content)
    assert await server.ok(user, "POST", f"files/trees/{tree}") == {"known": True, "missing": []}
    return tree


async def test_knowing_the_hash_of_anothers_upload_is_of_no_use(tmp_path):
    def using(tree):
        uploads = {"f": {"tree": tree, "is_folder": False}}
        return {**launch_call("c", {"file_mounts": {"~/f": "f"}}), "uploads": uploads}

    async with simulated(tmp_path) as server:
        alices, alike = await _upload(server, "alice", b"hers"), _manifest(b"hers", mtime=1)
        assert (await server.ok("bob", "POST", f"files/trees/{alices}"))["known"] is False
        assert (await server.ok("bob", "POST", "files/trees", alike))["missing"] == [0]
        assert (await server.ok("alice", "POST", "files/trees", alike))["missing"] == []
        for tree in (alices, files.tree_id(alike)):
            assert "not on the server" in await server.refused(
                400, "bob", "POST", "clusters/dryrun", using(tree)
            )
        await server.ok(
            "bob", "POST", "clusters/dryrun?objects=false", using(await _upload(server, "bob", b"hers"))
        )


async def test_uploads_have_limits_and_stay_inside_their_folder(tmp_path):
    limits = {"max_upload_gb": 1000 / 2**30, "upload_quota_gb": 1500 / 2**30}
    async with serving(tmp_path, {"api_server": limits}) as server:
        assert "one upload" in await server.refused(400, "bob", "POST", "files/trees", _manifest(b"a" * 1001))
        await _upload(server, "bob", b"a" * 900)
        assert "one user" in await server.refused(400, "bob", "POST", "files/trees", _manifest(b"b" * 900))
        await _upload(server, "alice", b"b" * 900)
        outside = files.encode(Manifest(True, [Entry(b"../a", FILE, 0o644, 0, 0, bytes(32))]))
        assert "not valid" in await server.refused(400, "alice", "POST", "files/trees", outside)


async def test_secrets_are_encrypted_at_rest_with_those_from_before_and_need_their_key(tmp_path):
    def stored():
        return b"".join(path.read_bytes() for path in (tmp_path / "state").glob("state.db*"))

    async def submit(server, name):
        login = {f"SKYPILOT_DOCKER_{part}": f"hush-{name}" for part in ("SERVER", "USERNAME", "PASSWORD")}
        task = {
            "run": "true",
            "secrets": {"A": f"hush-{name}", **login},
            "resources": {"accelerators": "H100"},
        }
        await server.ok(
            "socket", "POST", "clusters/launch", {**launch_call(name, task), "retry_until_up": True}
        )
        await server.ok(
            "socket", "POST", "pools/apply", {**launch_call("", task), "name": name, "workers": 0}
        )
        await server.ok(
            "socket", "POST", "jobs/launch", {**launch_call("", {}), "documents": [task], "pool": name}
        )

    def secret_of(name):
        return lambda db: rows.payload(db, rows.live_cluster(db, name).id, 1).env["A"]

    async with simulated(tmp_path, listening=None) as server:
        await submit(server, "old")
    assert b"hush-old" not in stored()
    async with simulated(tmp_path) as server:
        await submit(server, "new")
        assert b"hush-" not in stored()
        assert [await server.db.run(secret_of(name)) for name in ("old", "new")] == ["hush-old", "hush-new"]
    assert (tmp_path / "state/secret.key").stat().st_mode & 0o077 == 0
    (tmp_path / "state/secret.key").write_text("another" * 5)
    with pytest.raises(SkyhopError, match="key that this server does not have"):
        async with simulated(tmp_path):
            pass


def test_a_server_on_a_login_node_lends_its_account_only_if_that_is_allowed(tmp_path):
    (tmp_path / "sbatch").touch(0o755)
    env = {"HOME": str(tmp_path), "PATH": str(tmp_path)}
    assert login_node.allowed_clusters(Access(env), None) == ["local"]
    assert login_node.allowed_clusters(Access(env, confined=True), None) == []
    with pytest.raises(InvalidRequest, match=r"slurm\.local"):
        login_node.allowed_clusters(Access(env, confined=True), "local")
    assert login_node.allowed_clusters(
        Access(env, {"rbac": {"allow": ["slurm.local"]}}, confined=True), None
    ) == ["local"]
