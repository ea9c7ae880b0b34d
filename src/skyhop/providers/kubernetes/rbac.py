"""RBAC objects that grant what `rights` lists."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from skyhop.providers.kubernetes import rights
from skyhop.providers.kubernetes.objects import (
    CLUSTER_ROLE,
    CLUSTER_ROLE_BINDING,
    ROLE,
    ROLE_BINDING,
    SERVICE_ACCOUNT,
    Json,
    Kind,
)
from skyhop.spec.errors import InvalidRequest
from skyhop.spec.pod_config import copy_data

_SUBJECTS = {"service_account": "ServiceAccount", "user": "User", "group": "Group"}
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def _grant(role: Kind, binding: Kind, meta: Json, rules: list[Json], subjects: list[Json]) -> list[Json]:
    reference = {"apiGroup": role.group, "kind": role.name, "name": meta["name"]}
    return [
        role.new(copy_data(meta), rules=rules),
        binding.new(copy_data(meta), roleRef=reference, subjects=copy_data(subjects)),
    ]


def account_with_role(meta: Json) -> list[Json]:
    """An account that can launch clusters in its own namespace."""
    subject = {"kind": "ServiceAccount", "name": meta["name"], "namespace": meta["namespace"]}
    return [SERVICE_ACCOUNT.new(meta), *_grant(ROLE, ROLE_BINDING, meta, rights.rules(), [subject])]


def least_rbac(namespace: str, options: Mapping[str, Any]) -> list[Json]:
    """See `PrintsManifests` for the options."""
    known = ("context", "namespace", "name", *_SUBJECTS, *rights.OPTIONS)
    if unknown := sorted(options.keys() - set(known)):
        raise InvalidRequest(f"There is no RBAC option {unknown[0]!r}. The options are {', '.join(known)}.")
    name = str(options.get("name") or "skyhop")
    named = {kind: str(options[key]) for key, kind in _SUBJECTS.items() if options.get(key)}
    named = named or {"ServiceAccount": name}
    for text in (namespace, name, named.get("ServiceAccount", name)):
        if not _DNS_LABEL.fullmatch(text):
            raise InvalidRequest(f"{text!r} is not a Kubernetes name. Use up to 63 of a-z, 0-9 and '-'.")
    subjects = [
        {"kind": kind, "name": who}
        | ({"namespace": namespace} if kind == "ServiceAccount" else {"apiGroup": ROLE.group})
        for kind, who in named.items()
    ]
    parts = [option for option in rights.OPTIONS if options.get(option)]
    objects = _grant(
        ROLE, ROLE_BINDING, {"name": name, "namespace": namespace}, rights.rules(parts), subjects
    )
    if account := named.get("ServiceAccount"):
        objects.insert(0, SERVICE_ACCOUNT.new({"name": account, "namespace": namespace}))
    if wide := rights.rules(parts, cluster_wide=True):
        objects += _grant(CLUSTER_ROLE, CLUSTER_ROLE_BINDING, {"name": f"{name}-{namespace}"}, wide, subjects)
    return objects
