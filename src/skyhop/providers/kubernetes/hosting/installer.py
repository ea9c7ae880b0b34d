"""Makes, changes and removes a deployed server's objects. Every step is safe to repeat."""

from __future__ import annotations

import base64
import copy
import os
import secrets
from collections.abc import Callable

import msgspec

from skyhop.providers.kubernetes.api import Api
from skyhop.providers.kubernetes.hosting import manifests, rollout
from skyhop.providers.kubernetes.hosting.manifests import CONFIG_MAP, DEPLOYMENT, KEY, MODE, PORT, TOKEN
from skyhop.providers.kubernetes.hosting.values import Release, Values, settle
from skyhop.providers.kubernetes.objects import (
    CLAIM,
    CLUSTER_ROLE,
    CLUSTER_ROLE_BINDING,
    NAMESPACE,
    SECRET,
    Json,
    dig,
    kind_of,
    labels_of,
    name_of,
)
from skyhop.spec.errors import InvalidRequest, Unreachable
from skyhop.wire.deployment import Order

_VALUES = "skyhop/values"  # on the Secret, which outlives a removal and is made before the rest
_ONLY_IF_MISSING = (NAMESPACE.name, SECRET.name, CLAIM.name)
_KEY_VARIABLE = "SKYHOP_ENCRYPTION_KEY"
_KINDS = {kind.name: kind for kind in (CONFIG_MAP, DEPLOYMENT)}

KeyTest = Callable[[str | None], bool]


class Installer:
    def __init__(self, api: Api, release: Release, order: Order, opens_backup: KeyTest | None) -> None:
        self._api, self._release, self._order = api, release, order
        self._opens_backup = opens_backup
        self._keys_path = SECRET.path(release.namespace, f"{release.name}-keys")

    async def apply(self) -> str:
        api, release, order = self._api, self._release, self._order
        deployment, keys = await self._installed()
        before = _stored_values(keys)
        values = settle(release, order, before)
        await self._check(values, deployment, keys)
        key = self._backups_key(keys) or secrets.token_hex(32)
        *others, wanted = objects = manifests.render(release, values, key, f"sky_{secrets.token_hex(20)}")
        for item in objects:
            await self._refuse_anothers(item)
        for item in (NAMESPACE.new({"name": release.namespace}), *others):
            await self._put(item)
        if before:
            old = manifests.render(release, msgspec.convert(before, Values))
            await self._delete([item for item in old if _path(item) not in map(_path, objects)])
        if order.restore:
            await rollout.restore(api, manifests.restorer(release, values), order.timeout_s)
        await self._annotate(CLAIM.path(release.namespace, values.claim), MODE, values.mode)
        await self._annotate(self._keys_path, _VALUES, msgspec.json.encode(values).decode())
        await self._put(wanted)
        await rollout.wait_for_deployment(api, release, values.claim, order.timeout_s)
        return self._directions(values)

    async def remove(self) -> str:
        release, order = self._release, self._order
        deployment, keys = await self._installed()
        if deployment is None and keys is None:
            return f"There is no server {release.name} in namespace {release.namespace}."
        values = settle(release, order, {"image": "any", **_stored_values(keys)})
        objects = manifests.render(release, values)
        wide = {"name": manifests.grant_name(release)}
        await self._delete([CLUSTER_ROLE.new(wide), CLUSTER_ROLE_BINDING.new(wide), *objects])
        await rollout.wait_for_no_pods(self._api, release, order.timeout_s)
        tasks = f"Whatever runs in namespace {values.task_namespace} goes on."
        if not order.delete_data:
            kept = f"Claim {values.claim} and secret {release.name}-keys are kept, for the next deploy."
            return f"Removed the server. {kept} {tasks}"
        for path in (CLAIM.path(release.namespace, values.claim), self._keys_path):
            await self._api.request("DELETE", path, tolerate=(404,))
        untouched = " Its PostgreSQL database is untouched." if values.db_secret else ""
        return f"Removed the server, its volume and its key.{untouched} {tasks}"

    async def _installed(self) -> tuple[Json | None, Json | None]:
        name, namespace = self._release
        deployment = await self._api.get(DEPLOYMENT.path(namespace, name))
        if dig(deployment, "metadata", "annotations", "meta.helm.sh/release-name"):
            raise InvalidRequest(
                f"Server {name} was installed by Helm. Use `helm upgrade` or `helm uninstall -n {namespace} "
                f"{name}`. The volume and the key outlive that, and this command takes them over."
            )
        return deployment, await self._api.get(self._keys_path)

    async def _check(self, values: Values, deployment: Json | None, keys: Json | None) -> None:
        """All that can be known before anything is changed."""
        name, namespace = self._release
        remove = f"`skyhop api deploy --infra k8s -n {namespace} --name {name} --remove`"
        claim = await self._api.get(CLAIM.path(namespace, values.claim))
        if self._order.restore and deployment:
            raise InvalidRequest(f"Server {name} is running. Before a restore, remove it with {remove}.")
        for item in () if self._order.restore else (deployment, claim):
            if (mode := dig(item, "metadata", "annotations", MODE)) not in (None, values.mode):
                flag = "--db-secret ''" if values.mode == "SQLite" else f"--db-secret {values.db_secret}"
                raise InvalidRequest(
                    f"Server {name} is installed on {mode}, and you asked for {values.mode}. To change that, "
                    f"run `skyhop api backup FILE`, then {remove}, then this command with {flag} and "
                    "--restore FILE."
                )
        _check_claim(values, claim, None if self._order.restore else deployment)
        for secret in filter(None, (values.db_secret, values.env_secret, values.image_pull_secret)):
            found = await self._api.get(SECRET.path(namespace, secret))
            if found is None or (secret == values.db_secret and not dig(found, "data", "url")):
                content = "--from-literal url=postgresql://..." if secret == values.db_secret else "..."
                raise InvalidRequest(
                    f"Namespace {namespace} has no secret {secret}{' with a `url`' * bool(found)}. Make it: "
                    f"kubectl -n {namespace} create secret generic {secret} {content}"
                )

    def _backups_key(self, keys: Json | None) -> str:
        """Checked early, since a Secret made with a wrong key would stand in the next try's way."""
        if self._opens_backup is None:
            return ""
        name = self._release.name
        given = os.environ.get(_KEY_VARIABLE, "").strip()
        stored = base64.b64decode(dig(keys, "data", KEY) or "").decode(errors="replace").strip()
        if given and stored and given != stored:
            raise InvalidRequest(
                f"{_KEY_VARIABLE} differs from the key in secret {name}-keys. Unset it to use that one, or "
                "delete the secret if nothing that it encrypted is needed."
            )
        if not self._opens_backup(given or stored or None):
            raise InvalidRequest(
                f"The backup's secrets are encrypted, and their key is not here. Set {_KEY_VARIABLE} to the "
                f"old server's key: its secret.key, or `{KEY}` of its Secret. Nothing was changed."
            )
        return given

    async def _refuse_anothers(self, item: Json) -> None:
        found = None if item["kind"] in _ONLY_IF_MISSING else await self._api.get(_path(item))
        if found and not self._owns(found):
            raise InvalidRequest(
                f"There is a {item['kind']} {name_of(item)} that is not skyhop's. Give another --name."
            )

    def _owns(self, item: Json) -> bool:
        return manifests.labels(self._release).items() <= labels_of(item).items()

    async def _put(self, item: Json) -> None:
        api, path = self._api, _path(item)
        if item["kind"] == NAMESPACE.name and await api.get(path, tolerate=(403, 404)):
            return
        for _ in range(10):  # a controller may write between the read and the write
            if (found := await api.get(path)) is None:
                done = await api.request("POST", path.rpartition("/")[0], item, tolerate=(409,))
            elif item["kind"] in _ONLY_IF_MISSING:
                return
            else:
                done = await api.request("PUT", path, _over(found, item), tolerate=(409,))
            if done:
                return
        raise Unreachable(f"{item['kind']} {name_of(item)} keeps changing. Try again.")

    async def _annotate(self, path: str, key: str, value: str) -> None:
        await self._api.request("PATCH", path, {"metadata": {"annotations": {key: value}}})

    async def _delete(self, objects: list[Json]) -> None:
        """Never the data, and never what is not ours."""
        for item in reversed(objects):
            if item["kind"] in _ONLY_IF_MISSING:
                continue
            unseen = (404,) if "namespace" in item["metadata"] else (403, 404)
            if (found := await self._api.get(_path(item), tolerate=unseen)) and self._owns(found):
                await self._api.delete(_KINDS.get(item["kind"]) or kind_of(item), found)

    def _directions(self, values: Values) -> str:
        name, namespace = self._release
        kubectl, field = f"kubectl -n {namespace}", f"jsonpath='{{.data.{TOKEN}}}'"
        token = f"Its first token:  {kubectl} get secret {name}-keys -o {field} | base64 -d"
        if self._order.restore:  # the Secret's token counts only in a database that had no user
            token = "The backup's users and tokens work as before."
        return (
            f"Server {name} is ready: {values.replicas} replica{'s' * (values.replicas > 1)} on "
            f"{values.mode}, with tasks in namespace {values.task_namespace}.\n"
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
            raise InvalidRequest(f"The server's state is in claim {mounted}. {move}")
    if dig(claim, "metadata", "deletionTimestamp"):
        raise InvalidRequest(f"Claim {values.claim} is being deleted. Try again when it is gone.")
    is_other_class = values.storage_class not in ("", dig(claim, "spec", "storageClassName"))
    if is_other_class and dig(claim, "status", "phase") == "Pending":
        raise InvalidRequest(
            f"Claim {values.claim} still waits for a volume of another class, and a class cannot be changed. "
            f"It holds nothing: run `kubectl -n {dig(claim, 'metadata', 'namespace')} delete pvc "
            f"{values.claim}`, and then this again."
        )
    if claim and values.replicas > 1 and "ReadWriteMany" not in claim["spec"]["accessModes"]:
        raise InvalidRequest(
            f"Replicas share a volume, and claim {values.claim} is not ReadWriteMany. {move}"
        )


def _over(found: Json, item: Json) -> Json:
    """`item`, with the annotations that others have added, such as `kubectl rollout restart`."""
    changed = copy.deepcopy(item)
    for keys in (("metadata",), ("spec", "template", "metadata")):
        if notes := dig(found, *keys, "annotations"):
            meta = dig(changed, *keys)
            meta["annotations"] = notes | meta.get("annotations", {})
    changed["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"]
    return changed


def _stored_values(keys: Json | None) -> Json:
    return msgspec.json.decode(dig(keys, "metadata", "annotations", _VALUES) or "{}", type=dict)


def _path(item: Json) -> str:
    kind = _KINDS.get(item["kind"]) or kind_of(item)
    return kind.path(item["metadata"].get("namespace"), name_of(item))
