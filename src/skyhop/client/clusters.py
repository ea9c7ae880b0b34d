"""Listing, stopping and removing clusters, and their queues."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Literal, cast, get_args

from skyhop.client.caller import bare_caller
from skyhop.client.console import warn
from skyhop.client.requests import ClusterHandle, RequestId, run_now, submit_request
from skyhop.client.transport import Transport, url
from skyhop.spec.errors import InvalidTaskError, NotSupportedError
from skyhop.spec.names import check_cluster_name
from skyhop.spec.types import WAIT_FOR_IGNORED, Autostop, WaitFor
from skyhop.wire.clusters import CancelCall, ClusterCall, ClusterRecord, JobRecord, Story
from skyhop.wire.statuses import JobStatus, StatusRefreshMode

if TYPE_CHECKING:
    from skyhop.spec.objects import AutostopWaitFor

_GRACEFUL_S = 300
_MAX_IDS_IN_URL = 100


def status(
    cluster_names: Sequence[str] | str | None = None,
    refresh: StatusRefreshMode | bool = StatusRefreshMode.NONE,
    all_users: bool = False,
    *,
    include_gone: bool = False,
    _summary_response: bool = False,  # SkyPilot's policies ask for less, to save time that is not spent here
) -> RequestId[list[ClusterRecord]]:
    """List your clusters, or those of `all_users`, newest first. Names may be globs.

    Records follow the back ends by themselves; `refresh` asks the back ends once more. `include_gone` adds
    the clusters that went within the last hour.
    """
    if cluster_names is not None and not cluster_names:
        return run_now(list)
    forced = refresh in (True, StatusRefreshMode.FORCE)
    path = url("clusters", name=cluster_names, refresh=forced, all_users=all_users, gone=include_gone)

    def fetch() -> list[ClusterRecord]:
        records = Transport().call("GET", path, reply=list[ClusterRecord])
        for record in records:
            record.handle = record.handle and ClusterHandle.of(record.handle)
        return records

    return run_now(fetch)


def queue(
    cluster_name: str, skip_finished: bool = False, all_users: bool = False
) -> RequestId[list[JobRecord]]:
    """List a cluster's jobs, newest first. It works after `down`, until the name is used again."""
    path = _cluster_url(cluster_name, "jobs", skip_finished=skip_finished, all_users=all_users)
    return run_now(lambda: Transport().call("GET", path, reply=list[JobRecord]))


def job_status(
    cluster_name: str, job_ids: Sequence[int] | None = None
) -> RequestId[dict[int | None, JobStatus | None]]:
    """Return each job's status by its id, or None if there is no such job. With no ids, the latest job's."""

    def fetch() -> dict[int | None, JobStatus | None]:
        named = [int(each) for each in job_ids or ()]
        few = named if len(named) <= _MAX_IDS_IN_URL else None
        query = _cluster_url(cluster_name, "jobs", all_users=True, id=few, newest=not named)
        jobs = Transport().call("GET", query, reply=list[JobRecord])
        known: dict[int | None, JobStatus] = {job.job_id: job.status for job in jobs}
        ids: Sequence[int | None] = named or [jobs[0].job_id if jobs else None]
        return {each: known.get(each) for each in ids}

    return run_now(fetch)


def why(cluster_name: str) -> RequestId[Story]:
    """Explain a cluster, a service or a managed job: its present reason, and the events that led there."""
    name = str(cluster_name)
    is_job_id = name[:1].isdecimal() and "/" not in name
    path = url("clusters", name, "story") if is_job_id else _cluster_url(name, "story")
    return run_now(lambda: Transport().call("GET", path, reply=Story))


def endpoints(
    cluster: str, port: int | str | None = None, *, timeout: float = 60
) -> RequestId[dict[int, str]]:
    """Return the address of each of the cluster's ports, or of `port`. It waits up to `timeout` seconds."""

    def fetch() -> dict[int, str]:
        path = _cluster_url(cluster, "endpoints", wait_s=timeout)
        found = Transport().call("GET", path, reply=dict[int, str])
        return {number: at for number, at in found.items() if port is None or str(port) == str(number)}

    return run_now(fetch)


def cancel(
    cluster_name: str, all: bool = False, all_users: bool = False, job_ids: Sequence[int] | None = None
) -> RequestId[list[int]]:
    """Cancel a cluster's jobs: `job_ids`, `all` of yours or those of `all_users`.

    By default it cancels the latest job that is running. The result is their ids, once they have ended.
    """
    call = CancelCall(bare_caller(), cluster_name, tuple(map(int, job_ids or ())), all, all_users)
    return submit_request(url("clusters", "cancel"), call)


def start(
    cluster_name: str,
    idle_minutes_to_autostop: int | None = None,
    wait_for: AutostopWaitFor | str | None = None,
    retry_until_up: bool = False,
    down: bool = False,
    force: bool = False,
) -> RequestId[ClusterHandle]:
    """Start a stopped cluster, or replace its lost nodes. No setup runs. The result is its handle.

    `idle_minutes_to_autostop`, `wait_for` and `down` are as for `autostop`. With `retry_until_up` it keeps
    trying until there is room. Every node is checked, `force` or not.
    """
    if down and idle_minutes_to_autostop is None:
        raise InvalidTaskError("`down` needs idle minutes: say how long the cluster may idle, with -i.")
    setting = _autostop(idle_minutes_to_autostop, wait_for, down)
    call = ClusterCall(bare_caller(), cluster_name, setting, retry_until_up)
    return submit_request(url("clusters", "start"), call)


def stop(
    cluster_name: str, purge: bool = False, graceful: bool = False, graceful_timeout: int | None = None
) -> RequestId[None]:
    """Cancel a cluster's jobs and stop its nodes, keeping their disks. `graceful` is as for `down`."""
    if purge:
        raise InvalidTaskError("A cluster that is forgotten cannot be started again. Use down(purge=True).")
    call = ClusterCall(bare_caller(), cluster_name, grace_s=grace_seconds(graceful, graceful_timeout))
    return submit_request(url("clusters", "stop"), call)


def down(
    cluster_name: str, purge: bool = False, graceful: bool = False, graceful_timeout: int | None = None
) -> RequestId[None]:
    """Cancel the jobs and remove the nodes. Logs stay. `purge` forgets the cluster even if removal fails.

    Jobs get 10 s between TERM and KILL; with `graceful`, `graceful_timeout` seconds or else 300.
    """
    grace_s = grace_seconds(graceful, graceful_timeout)
    call = ClusterCall(bare_caller(), cluster_name, purge=purge, grace_s=grace_s)
    request = submit_request(url("clusters", "down"), call)
    refresh_ssh_config(cluster_name)
    return request


def autostop(
    cluster_name: str,
    idle_minutes: int,
    wait_for: AutostopWaitFor | str | None = None,
    down: bool = False,
    hook: str | None = None,
    hook_timeout: int | None = None,
) -> RequestId[None]:
    """Stop the cluster, or take it `down`, after `idle_minutes`. A negative number turns autostop off.

    `wait_for` is what keeps it from being idle: `jobs_and_ssh` (the default), `jobs` or `none`.
    """
    if hook is not None or hook_timeout is not None:
        raise NotSupportedError("`autostop` takes no hook. Put it in the task's `config.hooks`, and launch.")
    call = ClusterCall(bare_caller(), cluster_name, _autostop(idle_minutes, wait_for, down))
    return submit_request(url("clusters", "autostop"), call)


def refresh_ssh_config(only: str | None = None) -> None:
    """Keep `ssh CLUSTER` in step with the clusters that there are."""
    from skyhop.client import ssh_config

    ssh_config.refresh(only)


def parse_wait_for(given: AutostopWaitFor | str | None) -> WaitFor | None:
    return None if given is None else cast(WaitFor, parse_choice("wait_for", given, get_args(WaitFor)))


def parse_update_mode(given: Enum | str) -> Literal["rolling", "blue_green"]:
    return "rolling" if parse_choice("mode", given, ("rolling", "blue_green")) == "rolling" else "blue_green"


def parse_choice(name: str, given: Enum | str, choices: Sequence[str]) -> str:
    """Checks an argument that is one of `choices`, given as an enum or as text in any letter case."""
    word = str(given.value if isinstance(given, Enum) else given).lower().replace("-", "_")
    if word not in choices:
        raise InvalidTaskError(f"{name} must be one of {', '.join(choices)}, not {given!r}.")
    return word


def _autostop(minutes: int | None, wait_for: AutostopWaitFor | str | None, down: bool) -> Autostop | None:
    if minutes is None or minutes < 0:
        if wait_for is not None:
            warn(WAIT_FOR_IGNORED)
        return None
    return Autostop(minutes, down, parse_wait_for(wait_for) or "jobs_and_ssh")


def grace_seconds(graceful: bool, timeout: int | None) -> int | None:
    """The time between TERM and KILL that the flags ask for. None leaves it to the server."""
    return timeout if timeout is not None else _GRACEFUL_S if graceful else None


def _cluster_url(name: str, what: str, **query: object) -> str:
    check_cluster_name(name)
    return url("clusters", name, what, **query)
