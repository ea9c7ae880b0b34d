"""Reads from a pod and its events what state it is in, why, and how long that is worth waiting for."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skyhop.providers.base import Phase, WillNotStart
from skyhop.providers.kubernetes import kube_nodes
from skyhop.providers.kubernetes.client.objects import Json, condition, dig, is_finished
from skyhop.spec.errors import InvalidRequest, NoCapacity, ProviderError

PULL_PATIENCE_S = 30.0
SCALE_UP_PATIENCE_S = 900.0
_HOPELESS_S = 1.5  # time for the scheduler to notice an object that was made a moment ago
_PREEMPTION_S = 300.0
_RUNTIME_TROUBLE_S = 120.0
_MOUNT_S = 600.0
_START_S = 3600.0  # which includes pulling a large image


class PendingTimeouts(NamedTuple):
    """In seconds; infinite for no limit."""

    scheduling_s: float
    admission_s: float
    hopeful: bool  # nodes may yet appear, or the user has chosen how long to wait
    has_queue: bool = False  # an autoscaler or a queue takes note of pods that wait


class PodEvent(NamedTuple):
    reason: str
    message: str
    count_: int = 1


@dataclass(frozen=True)
class Diagnosis:
    """The node fails with `error` once `clock` has run for `patience_s`. Causes may share a clock."""

    phase: Phase
    text: str = ""
    advice: str = ""
    error: type[ProviderError] = NoCapacity
    patience_s: float = math.inf
    clock: str = ""
    steady: bool = False  # keep the first text of this clock: later ones differ only in noise
    out_of_memory: bool = False
    wants_room: bool = False  # would say more, given the nodes' free resources


def diagnose(
    pod: Json,
    events: Sequence[PodEvent],
    limits: PendingTimeouts,
    room: kube_nodes.NodeCapacity | None = None,
) -> Diagnosis:
    """`events` are those of the pod and its claims, oldest first."""
    status = pod.get("status") or {}
    main = main_status(pod)
    if dig(pod, "metadata", "deletionTimestamp"):
        return Diagnosis(Phase.TERMINATING, _disruption(pod) or "The pod is being deleted.")
    if has_ended(pod):
        evicted = _latest(events, "Evicted")
        return (
            Diagnosis(Phase.EXITED, _sentence(f"Evicted: {evicted.message}"))
            if evicted
            else _ended(pod, main)
        )
    if is_silent(pod):
        return Diagnosis(Phase.SILENT, _lost_touch(dig(pod, "spec", "nodeName")))
    if dig(main, "state", "running") and status.get("podIP"):
        return Diagnosis(Phase.RUNNING)
    if gates := dig(pod, "spec", "schedulingGates"):
        return _gated(pod, gates, limits)
    if not dig(pod, "spec", "nodeName"):
        return _unscheduled(pod, events, limits, room)
    return _starting(pod, events)


def main_status(pod: Json) -> Json:
    name = pod["spec"]["containers"][0]["name"]
    return next((s for s in dig(pod, "status", "containerStatuses") or () if s["name"] == name), {})


def has_ended(pod: Json) -> bool:
    return bool(dig(main_status(pod), "state", "terminated")) or is_finished(pod)


def is_silent(pod: Json) -> bool:
    """When a node stops reporting, its pods lose Ready and nothing else, which no kubelet would write."""
    ready = condition(pod, "Ready")
    return dig(pod, "status", "phase") == "Unknown" or (
        ready.get("status") in ("False", "Unknown")
        and ready.get("reason") != "ReadinessGatesNotReady"
        and condition(pod, "ContainersReady").get("status") == "True"
    )


def _lost_touch(node: str) -> str:
    return f"Kubernetes has lost touch with node {node}, which is NotReady."


def _sentence(text: object) -> str:
    return " ".join(str(text or "").split())[:600].rstrip(".") + "."


def _fatal(phase: Phase, text: str, advice: str, error: type[ProviderError] = InvalidRequest) -> Diagnosis:
    return Diagnosis(phase, text, advice, error, patience_s=0, clock="fatal")


def _disruption(pod: Json) -> str:
    target = condition(pod, "DisruptionTarget")
    if target.get("status") != "True":
        return ""
    node = dig(pod, "spec", "nodeName")
    what = {
        "PreemptionByScheduler": "Preempted by a pod of higher priority",
        "DeletionByTaintManager": f"Evicted, since node {node} is lost or has a NoExecute taint",
        "DeletionByPodGC": f"Node {node} is gone",
    }.get(target.get("reason", ""), f"Evicted from node {node}")
    return _sentence(f"{what}: {target.get('message', target.get('reason'))}")


def _no_shell(pod: Json, phase: Phase) -> Diagnosis:
    image = pod["spec"]["containers"][0].get("image")
    advice = "Use an image with `sh`, such as the `debug` variant of a distroless one, or add BusyBox to it."
    return _fatal(phase, f"The image {image} has no shell: `sh` is not on its PATH.", advice)


def _lacks_shell(message: str) -> bool:
    return bool(re.search(r"[\"`]sh[\"`].*not found", message))


def _ended(pod: Json, main: Json) -> Diagnosis:
    status = pod["status"]
    end = dig(main, "state", "terminated") or {}
    if reason := status.get("reason"):  # the kubelet's own decision
        text = _sentence(f"{reason}: {status.get('message', '').strip()}".rstrip(": "))
        if reason == "Evicted" or end.get("startedAt"):
            return Diagnosis(Phase.EXITED, text)
        return _fatal(
            Phase.EXITED, f"Node {pod['spec'].get('nodeName')} refused the pod. {text}", "", NoCapacity
        )
    for init in status.get("initContainerStatuses") or ():
        failed = dig(init, "state", "terminated") or {}
        if failed.get("exitCode") and not end.get("startedAt"):
            if _lacks_shell(failed.get("message", "")):
                return _no_shell(pod, Phase.EXITED)
            text = f"The init container {init['name']} failed with exit code {failed['exitCode']}"
            said = (failed.get("message") or failed.get("reason") or "").strip()[-300:]
            return _fatal(Phase.EXITED, _sentence(f"{text}: {said}"), "Check kubernetes.pod_config.")
    return _exited(pod, end)


def _exited(pod: Json, end: Json) -> Diagnosis:
    message, code = end.get("message", ""), end.get("exitCode")
    if code == 143:
        return Diagnosis(Phase.EXITED, _disruption(pod) or "The pod was told to stop.")
    if code and end.get("reason") == "OOMKilled":  # the runtime says so even if only a job was ever killed
        limit = dig(pod["spec"]["containers"][0], "resources", "limits", "memory")
        where = f"at the container's limit of {limit}" if limit else "on the node"
        return Diagnosis(
            Phase.EXITED, f"OOMKilled: out of memory {where}. Ask for more memory.", out_of_memory=True
        )
    if end.get("reason") in ("StartError", "ContainerCannotRun"):
        if _lacks_shell(message):
            return _no_shell(pod, Phase.EXITED)
        text = _sentence(f"The container could not start: {message}")
        return _fatal(Phase.EXITED, text, "Check the image and kubernetes.pod_config.")
    if code and message.rstrip().endswith("exec format error"):
        advice = "Use a multi-platform image, or choose nodes by the label kubernetes.io/arch."
        return _fatal(Phase.EXITED, "The image is built for another kind of CPU than the node has.", advice)
    if disruption := _disruption(pod):
        return Diagnosis(Phase.EXITED, disruption)
    return Diagnosis(Phase.EXITED, f"The container ended with exit code {code}." if code else "")


def _gated(pod: Json, gates: list[Json], limits: PendingTimeouts) -> Diagnosis:
    queue = dig(pod, "metadata", "labels", "kueue.x-k8s.io/queue-name")
    holder = f"queue {queue}" if queue else ", ".join(gate["name"] for gate in gates)
    advice = "Try again later, or raise kubernetes.kueue.admission_timeout."
    return Diagnosis(
        Phase.PENDING, f"Waiting to be admitted by {holder}.", advice, NoCapacity, limits.admission_s, "gate"
    )


def _latest(events: Sequence[PodEvent], *reasons: str) -> PodEvent | None:
    return next((event for event in reversed(events) if event.reason in reasons), None)


def _unscheduled(
    pod: Json, events: Sequence[PodEvent], limits: PendingTimeouts, room: kube_nodes.NodeCapacity | None
) -> Diagnosis:
    verdict = condition(pod, "PodScheduled")  # still about the gates, just after a queue has lifted them
    said = "" if verdict.get("reason") == "SchedulingGated" else verdict.get("message", "")
    lacking = sorted(set(re.findall(r"Insufficient ([\w./-]*\w)", said.partition("preemption:")[0])))
    text, advice, hopeless = _unschedulable(pod, said, events)
    if lacking:
        text = f"{kube_nodes.describe(pod['spec'], lacking, room or (None, None))} {text}".strip()
        advice, hopeless = "Ask for less, or wait longer by raising kubernetes.provision_timeout.", False
    patience = limits.scheduling_s
    if scaling := _latest(events, "TriggeredScaleUp", "Nominated"):
        text = f"Waiting for the autoscaler to add a node: {_sentence(scaling.message)}"
        patience = max(patience, SCALE_UP_PATIENCE_S)
    elif node := dig(pod, "status", "nominatedNodeName"):
        text = f"Waiting for room to be made on node {node}."
        patience = max(patience, _PREEMPTION_S)
    elif missing := re.search(r'persistentvolumeclaim "([^"]+)" (not found|is being deleted)', said):
        text = f"The volume's claim {missing[1]} {missing[2].replace('not found', 'does not exist')}."
        advice = "Create it with `skyhop volumes apply`."
        return Diagnosis(Phase.PENDING, text, advice, InvalidRequest, _HOPELESS_S, "no-claim")
    elif hopeless and not limits.hopeful:
        return Diagnosis(Phase.PENDING, text, advice, NoCapacity, _HOPELESS_S, "no-such-node")
    elif declined := _latest(events, "NotTriggerScaleUp"):
        text += " The autoscaler will add none: " + _sentence(declined.message.split(":", 1)[-1].strip())
    elif not said:  # a busy scheduler has not said no
        patience = max(patience, _RUNTIME_TROUBLE_S)
    return Diagnosis(
        Phase.PENDING, text, advice, NoCapacity, patience, "scheduling", wants_room=bool(lacking)
    )


_PASSING_TAINTS = re.compile(
    r"node\.kubernetes\.io/|cloudprovider|not-ready|karpenter\.sh/|ByClusterAutoscaler"
)


def _unschedulable(pod: Json, said: str, events: Sequence[PodEvent]) -> tuple[str, str, bool]:
    """The scheduler's message without its changing counts, advice, and whether waiting is futile."""
    if not said:
        return "Waiting for the scheduler.", "Check that the cluster's scheduler is running.", False
    if "unbound immediate PersistentVolumeClaims" in said or "available persistent volumes" in said:
        claims = [
            c for v in pod["spec"].get("volumes") or () if (c := dig(v, "persistentVolumeClaim", "claimName"))
        ]
        detail = _latest(events, "ProvisioningFailed", "FailedBinding", "ExternalProvisioning")
        text = f"A volume is not bound yet (claim {', '.join(claims)})"
        text = _sentence(f"{text}: {detail.message}" if detail else text)
        return text, "Check its storage class, size and access mode.", False
    listed = re.split(r"\.? (?:no new claims|preemption:)", said.split("available: ", 1)[-1])[0].rstrip(".")
    clauses = [re.sub(r"^\d+ (node\(s\) )?", "", clause) for clause in re.split(r", (?=\d+ )", listed)]
    texts, advice, futile = [], [], []
    for clause in sorted(clause for clause in clauses if not clause.startswith("Insufficient")):
        if "untolerated taint" in clause:
            texts.append(
                "have a taint that the pod does not tolerate"
                + clause.partition("taint")[2].removeprefix("(s)")
            )
            advice.append("Add a toleration in kubernetes.pod_config.")
            futile.append(not _PASSING_TAINTS.search(clause))
        elif "node affinity/selector" in clause:
            texts.append(f"do not match the pod's selector ({_wanted_labels(pod['spec'])})")
            advice.append(
                "Check the accelerator's name with `skyhop gpus list`, and any selector in the config."
            )
            futile.append(True)
        else:
            texts.append(f"are ruled out ({clause})")
            futile.append(False)
    text = f"Nodes {'; others '.join(dict.fromkeys(texts))}." if texts else ""
    if "Insufficient" in listed:
        text = text.replace("Nodes", "Other nodes", 1)
    return text, " ".join(dict.fromkeys(advice)), all(futile)


def _wanted_labels(spec: Json) -> str:
    required = dig(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    terms = [
        " and ".join(
            f"{rule['key']} {rule['operator']} {','.join(rule.get('values') or ())}".strip()
            for rule in (*(term.get("matchExpressions") or ()), *(term.get("matchFields") or ()))
        )
        for term in dig(required, "nodeSelectorTerms") or ()
    ]
    either = " or ".join(terms[:3]) + (" or others" if len(terms) > 3 else "")
    exact = [f"{key}={value}" for key, value in (spec.get("nodeSelector") or {}).items()]
    return ", ".join(filter(None, (*exact, either)))


_NO_SUCH_IMAGE = re.compile(
    r"code = NotFound|: not found|(manifest|name) unknown|does not exist|no match(ing)? (for plat|manifest)"
    r"|invalid reference format",
    re.IGNORECASE,
)
_PULL_DENIED = re.compile(
    r"unauthorized|access denied|denied:|403 Forbidden|no basic auth|authentication req", re.I
)


def _starting(pod: Json, events: Sequence[PodEvent]) -> Diagnosis:
    status = pod.get("status") or {}
    inits = status.get("initContainerStatuses") or []
    for container in (*inits, main_status(pod)):
        if cause := _container_trouble(pod, container, events):
            return cause
    trouble = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
    last = _latest(events, *trouble, "Pulling", "Pulled", "Created", "Started", "NodeNotReady")
    if last and last.reason in trouble:
        return _node_trouble(last)
    node = pod["spec"]["nodeName"]
    text = f"Starting on node {node}."
    # Kubernetes itself would wait five minutes and more before it gave such a pod up.
    if last and last.reason == "NodeNotReady":
        return Diagnosis(Phase.PENDING, _lost_touch(node), "", NoCapacity, _RUNTIME_TROUBLE_S, "lost")
    if not last and not inits and not main_status(pod):
        advice = "Its kubelet has not taken the pod up, so the node may be down."
        return Diagnosis(Phase.PENDING, text, advice, NoCapacity, _RUNTIME_TROUBLE_S, "untaken")
    if running := next(
        (init["name"] for init in inits if dig(init, "state", "running") and not init.get("ready")), None
    ):
        text = f"Waiting for the init container {running}."
    elif last and last.reason == "Pulling":
        text = _sentence(last.message)
    return Diagnosis(
        Phase.PENDING, text, "`kubectl describe` on the node may say more.", NoCapacity, _START_S, "start"
    )


def _node_trouble(event: PodEvent) -> Diagnosis:
    if event.reason == "FailedCreatePodSandBox":
        text = _sentence(f"The node cannot set up the pod: {event.message.rpartition('desc = ')[2]}")
        if "no runtime for" in event.message:
            return _fatal(
                Phase.PENDING, text, "Set runtimeClassName in kubernetes.pod_config; '' removes it."
            )
        advice = "Tell the cluster's administrator."
        return Diagnosis(Phase.PENDING, text, advice, NoCapacity, _RUNTIME_TROUBLE_S, "sandbox", steady=True)
    text = _sentence(f"A volume cannot be mounted: {event.message}")
    if re.search(
        r'(secret|configmap) "[^"]+" not found|hostPath type check failed|non-existent', event.message
    ):
        return _fatal(Phase.PENDING, text, "Create what is missing, or fix the volume's definition.")
    return Diagnosis(
        Phase.PENDING, text, "Check the volume and its driver.", NoCapacity, _MOUNT_S, "mount", steady=True
    )


def _container_trouble(pod: Json, container: Json, events: Sequence[PodEvent]) -> Diagnosis | None:
    waiting = dig(container, "state", "waiting") or {}
    reason, message = waiting.get("reason"), waiting.get("message", "")
    if reason in ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable"):
        return _pull_trouble(container.get("image", ""), message, events)
    if reason in (None, "ContainerCreating", "PodInitializing"):
        return None
    if _lacks_shell(message):
        return _no_shell(pod, Phase.PENDING)
    text = _sentence(f"The container {container['name']} cannot start ({reason}): {message}")
    advice = "Check the task's image_id and kubernetes.pod_config."
    certain = (
        "InvalidImageName",
        "ErrImageNeverPull",
        "CreateContainerConfigError",
        "SignatureValidationFailed",
    )
    if reason in certain and "timed out" not in message:
        return _fatal(Phase.PENDING, text, advice)
    return Diagnosis(Phase.PENDING, text, advice, WillNotStart, _RUNTIME_TROUBLE_S, "container", steady=True)


def _pull_trouble(image: str, message: str, events: Sequence[PodEvent]) -> Diagnosis:
    failures = [event for event in events if "Failed to pull image" in event.message]
    detail = (failures[-1].message if failures else message).rpartition("ErrImagePull: ")[2]
    # The runtime repeats the image's name at each layer of its error.
    brief = re.sub(r'(?i)rpc error: code = \w+ desc = |failed to [a-z ]+ "[^"]*": ', "", detail)
    text = _sentence(f"Cannot pull the image {image}: {brief}")
    if _PULL_DENIED.search(detail):
        advice = "Check its name. A private image needs a login: SKYPILOT_DOCKER_*, or imagePullSecrets."
        return _fatal(Phase.PENDING, text, advice)
    if _NO_SUCH_IMAGE.search(detail):
        return _fatal(Phase.PENDING, text, "Check its name and tag, and that it is built for the node's CPU.")
    # The status keeps showing the last failure while the next try, which may be a long download, goes on.
    begun = sum(
        event.count_ for event in events if event.reason == "Pulling" and f'"{image}"' in event.message
    )
    retrying = begun > max(1, sum(event.count_ for event in failures))
    advice = "Check its name, and that the nodes can reach its registry."
    patience = _START_S if retrying else PULL_PATIENCE_S
    return Diagnosis(Phase.PENDING, text, advice, WillNotStart, patience, "pull", steady=True)
