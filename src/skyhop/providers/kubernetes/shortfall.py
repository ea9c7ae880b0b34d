"""Sets what a waiting pod asks for against the most that any node which would take it has free."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from skyhop.providers.kubernetes.machines import Machine, requests_of
from skyhop.providers.kubernetes.objects import GIB, Json, dig

Usage = Mapping[str, Mapping[str, float]]
Room = tuple[Sequence[Machine] | None, Usage | None]  # None for what the user may not list

_BYTES = {"memory": "memory", "ephemeral-storage": "disk"}


def noun(resource: str) -> str:
    if resource == "cpu":
        return "CPU"
    return _BYTES.get(resource) or ("GPU" if resource.endswith("/gpu") else resource)


def _amount(resource: str, value: float) -> str:
    return f"{round(value / GIB, 2):g} GB" if resource in _BYTES else f"{round(value, 3):g}"


def describe(spec: Json, lacking: Sequence[str], room: Room) -> str:
    machines, usage = room
    asked = requests_of(spec)
    suitable = [machine for machine in machines or () if _takes(machine, spec)]
    parts = []
    for key in lacking:
        text = f"{noun(key)}: asked for {_amount(key, asked.get(key, 0))}"
        if suitable and usage is not None:
            free = max(m.allocatable.get(key, 0) - usage.get(m.name, {}).get(key, 0) for m in suitable)
            text += f", the most free on one node is {_amount(key, max(free, 0))}"
        elif suitable:
            largest = max(m.allocatable.get(key, 0) for m in suitable)
            text += f", the largest node has {_amount(key, largest)} in all"
        parts.append(text)
    return "Too little " + "; too little ".join(parts) + "."


def _takes(machine: Machine, spec: Json) -> bool:
    required = dig(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    terms = dig(required, "nodeSelectorTerms")
    tolerations = spec.get("tolerations") or ()
    return (
        machine.usable
        and (spec.get("nodeSelector") or {}).items() <= machine.labels.items()
        and (not terms or any(_meets(machine, term) for term in terms))
        and all(
            taint["effect"] == "PreferNoSchedule" or any(_tolerates(t, taint) for t in tolerations)
            for taint in machine.taints
        )
    )


def _tolerates(toleration: Json, taint: Json) -> bool:
    return (
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )


def _meets(machine: Machine, term: Json) -> bool:
    by_label = (_holds(rule, machine.labels.get(rule["key"])) for rule in term.get("matchExpressions") or ())
    return all(by_label) and all(_holds(rule, machine.name) for rule in term.get("matchFields") or ())


def _holds(rule: Json, value: str | None) -> bool:
    operator, values = str(rule["operator"]), list(rule.get("values") or ())
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        difference = int(value or "") - int(values[0])
    except ValueError:
        return False
    return difference > 0 if operator == "Gt" else difference < 0
