"""Creates, updates and removes a deployed server's objects, and waits for its pods. It is safe to repeat."""

from __future__ import annotations

import asyncio
import base64
import copy
import os
import secrets
import sys
import time
from collections.abc import Awaitable, Callable

import msgspec

from skyhop.common.text import plural
from skyhop.providers.error_text import extract_cause
from skyhop.providers.kubernetes import ownership
from skyhop.providers.kubernetes.client import kinds, streams
from skyhop.providers.kubernetes.client.api import KubeApi
from skyhop.providers.kubernetes.client.objects import Json, condition, dig, is_terminating, is_true, name_of
from skyhop.providers.kubernetes.hosting import manifests
from skyhop.providers.kubernetes.hosting.manifests import KEY, MODE, PORT, TOKEN
from skyhop.providers.kubernetes.hosting.values import Release, Values, merge_values
from skyhop.spec.errors import CommandError, InvalidRequest, Unreachable
from skyhop.wire.deployment import Order

_VALUES = "skyhop/values"  # on the Secret, which outlives a removal and is made before the rest
_DATA_KINDS = (kinds.NAMESPACE.name, kinds.SECRET.name, kinds.CLAIM.name)
_KEY_VARIABLE = "SKYHOP_ENCRYPTION_KEY"
_POLL_S = 0.5
# By size, since an older Kubernetes cannot end a process's input. It is all read even after a failure,
# because an exec whose input is stuck never ends.
_RESTORE = 'head -c "$1" | { skyhop api restore --replace -; code=$?; cat >/dev/null; exit $code; }'

KeyCheck = Callable[[str | None], bool]


class Installer:
    def __init__(self, api: KubeApi, release: Release, order: Order, opens_backup: KeyCheck | None) -> None:
        self._api, self._release, self._order = api, release, order
        self._opens_backup = opens_backup
        self._keys_path = kinds.SECRET.path(release.namespace, f"{release.name}-keys")

    async def apply(self) -> str:
        release, order = self._release, self._order
        deployment, keys = await self._get_installed()
        before = _stored_values(keys)
        values = merge_values(release, order, before)
        await self._check(values, deployment, keys)
        key = self._check_backup_key(keys) or secrets.token_hex(32)
        *others, wanted = objects = manifests.render(release, values, key, f"sky_{secrets.token_hex(20)}")
        for item in objects:
            await self._check_ownership(item)
        for item in (kinds.NAMESPACE.new({"name": release.namespace}), *others):
            await self._put(item)
        if before:
            old = manifests.render(release, msgspec.convert(before, Values))
            await self._delete([item for item in old if _path(item) not in map(_path, objects)])
        if order.restore:
            await self._restore(manifests.render_restore_pod(release, values))
        await self._annotate(kinds.CLAIM.path(release.namespace, values.claim), MODE, values.mode)
        await self._annotate(self._keys_path, _VALUES, msgspec.json.encode(values).decode())
        await self._put(wanted)
        await self._wait("the server", lambda: self._rollout_blocker(values.claim))
        return self._next_steps(values)

    async def remove(self) -> str:
        release, order = self._release, self._order
        deployment, keys = await self._get_installed()
        if deployment is None and keys is None:
            return f"There is no server {release.name} in namespace {release.namespace}."
        values = merge_values(release, order, {"image": "any", **_stored_values(keys)})
        objects = manifests.render(release, values)
        wide = {"name": manifests.grant_name(release)}
        await self._delete([kinds.CLUSTER_ROLE.new(wide), kinds.CLUSTER_ROLE_BINDING.new(wide), *objects])
        await self._wait("the removal", self._removal_blocker)
        tasks = f"Whatever runs in namespace {values.task_namespace} goes on."
        if not order.delete_data:
            kept = f"Claim {values.claim} and secret {release.name}-keys are kept, for the next deploy."
            return f"Removed the server. {kept} {tasks}"
        for path in (kinds.CLAIM.path(release.namespace, values.claim), self._keys_path):
            await self._api.request("DELETE", path, tolerate=(404,))
        untouched = " Its PostgreSQL database is untouched." if values.db_secret else ""
        return f"Removed the server, its volume and its key.{untouched} {tasks}"

    async def _get_installed(self) -> tuple[Json | None, Json | None]:
        name, namespace = self._release
        deployment = await self._api.get(kinds.DEPLOYMENT.path(namespace, name))
        if dig(deployment, "metadata", "annotations", "meta.helm.sh/release-name"):
            raise InvalidRequest(
                f"Server {name} was installed by Helm.",
                hint=f"Use `helm upgrade` or `helm uninstall -n {namespace} {name}`. The volume and the key "
                "outlive that, and this command takes them over.",
            )
        return deployment, await self._api.get(self._keys_path)

    async def _check(self, values: Values, deployment: Json | None, keys: Json | None) -> None:
        """Refuses what cannot work, before anything is changed."""
        name, namespace = self._release
        remove = f"`skyhop api deploy --infra k8s -n {namespace} --name {name} --remove`"
        claim = await self._api.get(kinds.CLAIM.path(namespace, values.claim))
        if self._order.restore and deployment:
            raise InvalidRequest(
                f"Server {name} is running.", hint=f"Before a restore, remove it with {remove}."
            )
        for item in () if self._order.restore else (deployment, claim):
            if (mode := dig(item, "metadata", "annotations", MODE)) not in (None, values.mode):
                flag = "--db-secret ''" if values.mode == "SQLite" else f"--db-secret {values.db_secret}"
                raise InvalidRequest(
                    f"Server {name} is installed on {mode}, and you asked for {values.mode}.",
                    hint=f"To change that, run `skyhop api backup FILE`, then {remove}, then this command "
                    f"with {flag} and --restore FILE.",
                )
        _check_claim(values, claim, None if self._order.restore else deployment)
        for secret in filter(None, (values.db_secret, values.env_secret, values.image_pull_secret)):
            found = await self._api.get(kinds.SECRET.path(namespace, secret))
            if found is None or (secret == values.db_secret and not dig(found, "data", "url")):
                content = "--from-literal url=postgresql://..." if secret == values.db_secret else "..."
                raise InvalidRequest(
                    f"Namespace {namespace} has no secret {secret}{' with a `url`' if found else ''}.",
                    hint=f"Make it: kubectl -n {namespace} create secret generic {secret} {content}",
                )

    def _check_backup_key(self, keys: Json | None) -> str:
        """Checks that a key opens the backup, and returns the one given.

        A Secret made with a wrong key would block the next try.
        """
        if self._opens_backup is None:
            return ""
        name = self._release.name
        given = os.environ.get(_KEY_VARIABLE, "").strip()
        stored = base64.b64decode(dig(keys, "data", KEY) or "").decode(errors="replace").strip()
        if given and stored and given != stored:
            raise InvalidRequest(
                f"{_KEY_VARIABLE} differs from the key in secret {name}-keys.",
                hint="Unset it to use that one, or delete the secret if nothing that it encrypted is needed.",
            )
        if not self._opens_backup(given or stored or None):
            raise InvalidRequest(
                f"The backup's secrets are encrypted, and their key is not here. Set {_KEY_VARIABLE} to the "
                f"old server's key: its secret.key, or `{KEY}` of its Secret. Nothing was changed."
            )
        return given

    async def _check_ownership(self, item: Json) -> None:
        found = None if item["kind"] in _DATA_KINDS else await self._api.get(_path(item))
        if found and not self._owns(found):
            message = f"There is a {item['kind']} {name_of(item)} that is not skyhop's."
            raise InvalidRequest(message, hint="Give another --name.")

    def _owns(self, item: Json) -> bool:
        return ownership.has_labels(item, manifests.labels(self._release))

    async def _put(self, item: Json) -> None:
        api, path = self._api, _path(item)
        if item["kind"] == kinds.NAMESPACE.name and await api.get(path, tolerate=(403, 404)):
            return
        for _ in range(10):  # a controller may write between the read and the write
            if (found := await api.get(path)) is None:
                done = await api.request("POST", path.rpartition("/")[0], item, tolerate=(409,))
            elif item["kind"] in _DATA_KINDS:
                return
            else:
                done = await api.request("PUT", path, _with_foreign_annotations(found, item), tolerate=(409,))
            if done:
                return
        raise Unreachable(f"{item['kind']} {name_of(item)} keeps changing.", hint="Try again.")

    async def _annotate(self, path: str, key: str, value: str) -> None:
        await self._api.request("PATCH", path, {"metadata": {"annotations": {key: value}}})

    async def _delete(self, objects: list[Json]) -> None:
        """Deletes these objects, except those that hold data or are not ours."""
        for item in reversed(objects):
            if item["kind"] in _DATA_KINDS:
                continue
            unseen = (404,) if "namespace" in item["metadata"] else (403, 404)
            if (found := await self._api.get(_path(item), tolerate=unseen)) and self._owns(found):
                await self._api.delete(kinds.of(item), found)

    async def _restore(self, pod: Json) -> None:
        """Runs `skyhop api restore` in `pod`, on the file that is this process's stdin."""
        api, namespace, name = self._api, self._release.namespace, name_of(pod)
        path = kinds.POD.path(namespace, name)

        async def delete_pod() -> str | None:
            found = await api.request("DELETE", path, {"gracePeriodSeconds": 1}, tolerate=(404,))
            return "its pod is ending" if found else None

        async def blocker() -> str | None:
            return _explain_unready(await api.get(path, tolerate=()) or {})

        await self._wait("an earlier restore", delete_pod)
        await api.create(pod)
        try:
            await self._wait("the restore", blocker)
            argv = ["sh", "-c", _RESTORE, "sh", str(os.fstat(sys.stdin.fileno()).st_size)]
            process = await streams.execute(api, namespace, name, manifests.CONTAINER, argv, tty=False)
            try:
                while piece := await asyncio.to_thread(sys.stdin.buffer.read, 1 << 20):
                    await process.write(piece)
                if await process.wait():
                    cause = (await process.read_stderr()).decode(errors="replace").strip()
                    raise CommandError(f"The restore failed in the cluster. {cause.removeprefix('Error: ')}")
                print((await process.read()).decode(errors="replace").strip(), file=sys.stderr)
            finally:
                await process.close()
        finally:
            await delete_pod()

    async def _wait(self, what: str, blocker: Callable[[], Awaitable[str | None]]) -> None:
        """Waits until `blocker` gives no reason to, and prints each reason once."""
        timeout_s, kubectl = self._order.timeout_s, f"kubectl -n {self._release.namespace}"
        deadline, printed = time.monotonic() + timeout_s, set()
        while reason := await blocker():
            if time.monotonic() > deadline:
                raise Unreachable(
                    f"Gave up waiting for {what} after {timeout_s:g} s: {reason.rstrip('.')}.",
                    hint=f"`{kubectl} describe pods` and `logs` say more. It is safe to run this again.",
                )
            if reason not in printed:
                print(f"Waiting for {what}: {reason}", file=sys.stderr, flush=True)
            printed.add(reason)
            await asyncio.sleep(_POLL_S)

    async def _rollout_blocker(self, claim: str) -> str | None:
        name, namespace = self._release
        found = await self._api.get(kinds.DEPLOYMENT.path(namespace, name), tolerate=()) or {}
        status, wanted = found.get("status", {}), found["spec"]["replicas"]
        counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas", "readyReplicas")}
        if status.get("observedGeneration") == found["metadata"]["generation"] and counts == {wanted}:
            return None
        reasons = map(_explain_unready, await self._server_pods())
        refused = condition(found, "ReplicaFailure").get("message")
        unbound = await _explain_unbound(self._api, namespace, claim)
        return refused or unbound or next(filter(None, reasons), "the rollout is under way")

    async def _removal_blocker(self) -> str | None:
        return "its pods are ending" if await self._server_pods() else None

    async def _server_pods(self) -> list[Json]:
        query = ownership.selector(manifests.labels(self._release))
        return await self._api.items(kinds.POD.path(self._release.namespace), query)

    def _next_steps(self, values: Values) -> str:
        name, namespace = self._release
        kubectl, field = f"kubectl -n {namespace}", f"jsonpath='{{.data.{TOKEN}}}'"
        token = f"Its first token:  {kubectl} get secret {name}-keys -o {field} | base64 -d"
        if self._order.restore:  # the Secret's token counts only in a database that had no user
            token = "The backup's users and tokens work as before."
        replicas = plural(values.replicas, "replica")
        return (
            f"Server {name} is ready: {replicas} on {values.mode}, with tasks in namespace "
            f"{values.task_namespace}.\n"
            f"{token}\n"
            f"For a new token:  {kubectl} exec deployment/{name} -- skyhop tokens create --user admin\n"
            f"To reach it:      {kubectl} port-forward service/{name} {PORT}, or an ingress to that service\n"
            f"To log in:        skyhop api login -e http://127.0.0.1:{PORT}"
        )


def _check_claim(values: Values, claim: Json | None, deployment: Json | None) -> None:
    move = "To move to another, back up, remove the server, and deploy with --claim NEW --restore FILE."
    volumes = dig(deployment, "spec", "template", "spec", "volumes") or ()
    for mounted in filter(None, (dig(volume, "persistentVolumeClaim", "claimName") for volume in volumes)):
        if mounted != values.claim:
            raise InvalidRequest(f"The server's state is in claim {mounted}.", hint=move)
    if is_terminating(claim):
        raise InvalidRequest(f"Claim {values.claim} is being deleted.", hint="Try again when it is gone.")
    is_other_class = values.storage_class not in ("", dig(claim, "spec", "storageClassName"))
    if is_other_class and dig(claim, "status", "phase") == "Pending":
        raise InvalidRequest(
            f"Claim {values.claim} still waits for a volume of another class, and a class cannot be changed. "
            f"It holds nothing: run `kubectl -n {dig(claim, 'metadata', 'namespace')} delete pvc "
            f"{values.claim}`, and then this again."
        )
    if claim and values.replicas > 1 and "ReadWriteMany" not in claim["spec"]["accessModes"]:
        raise InvalidRequest(
            f"Replicas share a volume, and claim {values.claim} is not ReadWriteMany.", hint=move
        )


def _with_foreign_annotations(found: Json, item: Json) -> Json:
    """`item`, with the annotations that others have added, such as `kubectl rollout restart`."""
    changed = copy.deepcopy(item)
    for keys in (("metadata",), ("spec", "template", "metadata")):
        if annotations := dig(found, *keys, "annotations"):
            meta = dig(changed, *keys)
            meta["annotations"] = annotations | meta.get("annotations", {})
    changed["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"]
    return changed


def _stored_values(keys: Json | None) -> Json:
    return msgspec.json.decode(dig(keys, "metadata", "annotations", _VALUES) or "{}", type=dict)


def _path(item: Json) -> str:
    return kinds.of(item).path(item["metadata"].get("namespace"), name_of(item))


async def _explain_unbound(api: KubeApi, namespace: str, name: str) -> str | None:
    claim = await api.get(kinds.CLAIM.path(namespace, name))
    if dig(claim, "status", "phase") != "Pending":
        return None
    if not (listed := await api.get(kinds.STORAGE_CLASS.path(), tolerate=(403,))):
        return None
    wanted, known = dig(claim, "spec", "storageClassName"), [name_of(each) for each in listed["items"]]
    if wanted in known:
        return None
    lack = f"there is no storage class {wanted}" if wanted else "no storage class is the default"
    return f"claim {name} has no volume, and {lack}. --storage-class can be: {', '.join(known) or 'none yet'}"


def _explain_unready(pod: Json) -> str | None:
    if is_true(pod, "Ready") or is_terminating(pod):
        return None
    status: Json = next(iter(dig(pod, "status", "containerStatuses") or ()), {})
    ends = (dig(status, state, "terminated", "message") for state in ("state", "lastState"))
    if output := next(filter(None, ends), None):
        return f"pod {name_of(pod)} failed: {output.strip().splitlines()[-1]}"
    cause = dig(status, "state", "waiting", "message") or condition(pod, "PodScheduled").get("message")
    return f"pod {name_of(pod)}: {extract_cause(cause)}" if cause else f"pod {name_of(pod)} is not ready yet"
