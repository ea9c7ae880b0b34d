"""What the rows hold. These are a stored format: add fields with defaults, and never rename one.

Fields are replaced, never changed in place, so that a shallow copy of a record is a true one.
"""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from skyhop.placement.egress import Route
from skyhop.placement.plan import Access, ClusterPlan, MountPoint, RegistryLogin, VolumeMount
from skyhop.placement.rank import Prospect, Refusal
from skyhop.spec.buckets import BucketUse
from skyhop.spec.types import Autostop, Hook, ResourceSpec
from skyhop.store.owner import OwnerRef
from skyhop.wire.requests import Failure
from skyhop.wire.statuses import ClusterStatus, JobStatus, RequestStatus

DEFAULT_GRACE_S = 10

Goal = Literal["up", "stopped", "down"]
# Why a job did not succeed: its own doing, a user's, its node's, or it never started.
Cause = Literal["program", "setup", "memory", "cancelled", "lost", "undelivered"]


class ClusterSpec(Struct, frozen=True, omit_defaults=True):
    """A cluster before it is placed."""

    resources: tuple[ResourceSpec, ...]
    num_nodes: int
    access: Access
    ordered: bool = False
    mount_points: tuple[MountPoint, ...] = ()
    supply_mount_points: bool = False
    volumes: tuple[VolumeMount, ...] = ()
    registry_login: RegistryLogin | None = None
    must_stop: bool = False  # it has an autostop without `down`
    mounts_buckets: bool = False
    # The rest is for clusters that a managed job or a pool drives.
    # "room": wait for as long as some place could have room later. "always": even while none offers the size.
    patience: Literal["room", "always"] | None = None
    input_bytes: int | None = None  # set: have the back end restart its one job, if it can hold this much
    first_place: str | None = None
    last_place: str | None = None
    has_peers: bool = False  # no job starts until it has been told their addresses
    names_peers: bool = False  # in /etc/hosts
    route: Route = Route()  # its data, and the steps of its pipeline that are to come
    crowded_places: tuple[str, ...] = ()  # the more often a place is here, the later it is tried
    apart_from: tuple[str, ...] = ()  # as in `ClusterPlan`


class Copy(Struct, frozen=True):
    tree: str
    destination: str


class Cluster(Struct, omit_defaults=True):
    id: str
    name: str
    user: str
    created_at: float
    wanted: ClusterSpec
    secret: str = ""  # random; the cluster's own keys are derived from it
    owner: str | None = None  # as text; read it through `owner_ref`
    last_use: str = ""
    used_at: float = 0
    jobs_made: int = 0

    # Written by requests.
    goal: Goal = "up"
    goal_at: float = 0
    grace_s: int = DEFAULT_GRACE_S
    retry_until_up: bool = False
    # "clear": someone asked for its dead or stopped nodes back. "raise": nodes are being made or started.
    bringing_up: Literal["clear", "raise"] | None = "raise"
    purged: bool = False
    autostop: Autostop | None = None
    hooks: tuple[Hook, ...] = ()
    hook_env: dict[str, str] = {}
    settings_serial: int = 1  # rises when the three above change, or a node needs them again
    setup_digest: str = ""
    buckets: tuple[BucketUse, ...] = ()  # of all its launches, oldest first
    peer_addresses: dict[str, str] = {}  # by host name; a change also raises `settings_serial`

    # Written by the reconciler.
    status: ClusterStatus = ClusterStatus.INIT
    reason: str = ""
    generation: int = 0
    plan: ClusterPlan | None = None
    refusals: tuple[Refusal, ...] = ()
    retry_at: float = 0
    retries: int = 0
    false_starts: int = 0
    has_options: bool = False  # there was somewhere else to try when it was last placed
    has_room: bool = False  # the back end has found machines for all its nodes
    silent_since: float | None = None
    grace_ends_at: float = 0  # as it is stopped or taken down
    node_uids: dict[int, str] = {}  # a rank that is here was made, and is not made again unasked
    stopped_uids: dict[int, str] = {}  # ranks to start, with the uid that they had
    node_ips: dict[int, str] = {}
    up_uids: tuple[str, ...] = ()  # of the nodes with which it last came up
    node_machines: dict[int, str] = {}  # where the back end names them
    revision: int = 0  # rises when ranks are cleared to be made again
    established: bool = False  # all its nodes have run at once, so it no longer fails over
    was_up: bool = False  # in any generation
    has_run_jobs: bool = False
    copies: tuple[Copy, ...] = ()  # the workdir and file mounts, as last copied
    metered: int = 0  # the nodes in its open usage interval
    applied_serial: int = 0
    peer_problem: str = ""  # why its nodes cannot reach each other by SSH
    opened_ports: tuple[str, ...] = ()
    discards: tuple[ClusterPlan, ...] = ()  # kept until the back end shows nothing of them
    given_up: tuple[ClusterPlan, ...] = ()  # the last one in each place, where the sweep looks for strays
    given_up_at: float = 0
    failure: Failure | None = None  # of the launch, or of the last attempt to revive it
    prospect: Prospect | None = None  # of a launch that failed
    expected_end: bool = True
    ended_at: float | None = None

    @property
    def owner_ref(self) -> OwnerRef | None:
        """The managed job, pool or service that drives it, if no user does."""
        return OwnerRef.parse(self.owner) if self.owner else None


class Payload(Struct, frozen=True, omit_defaults=True):
    """The bulky and the secret parts of a job."""

    setup: str | None = None
    run: str | None = None
    env: dict[str, str] = {}
    copies: tuple[Copy, ...] = ()
    buckets: tuple[BucketUse, ...] = ()

    def __repr__(self) -> str:
        return "Payload(...)"


class Job(Struct, omit_defaults=True):
    id: int  # negative for a launch with nothing to run, which only copies files and is never listed
    user: str
    submitted_at: float
    name: str | None = None
    request_id: str | None = None
    num_nodes: int = 1
    asks: tuple[ResourceSpec, ...] = ()
    is_launch: bool = False
    has_setup: bool = False
    uses_peer_ssh: bool = False
    synced: bool = False

    status: JobStatus = JobStatus.INIT
    reason: str = ""
    resources: str = ""
    milli_devices: int = 0
    share: float = 0  # of a pool's worker
    workdir: str | None = None  # the tree that it needs there
    grace_s: int = DEFAULT_GRACE_S
    ranks: tuple[int, ...] = ()  # the nodes that run it, in the job's rank order
    holders: dict[int, str] = {}  # those and the nodes that only set up, each with its uid
    passed_over: tuple[int, ...] = ()  # nodes that gave it back, and so cannot take it again
    delivered: bool = False
    restarts: int = 0  # by the back end itself
    verdict: JobStatus | None = None  # known before its other ranks have stopped
    cause: Cause | None = None
    exit_code: int | None = None
    failure: Failure | None = None
    node_at_fault: bool = False  # for `failure`, so that another try may succeed
    started_at: float | None = None
    seen_at: float = 0  # a time at which it still ran
    ended_at: float | None = None
    sealed: bool = False  # nothing of it runs, and its log is whole


class Request(Struct, omit_defaults=True):
    id: str
    name: str
    user: str
    created_at: float
    subject: str  # whose events tell its progress
    subject_name: str
    after_event: int = 0
    job_ids: tuple[int, ...] = ()
    settings_serial: int = 0
    made_cluster: bool = False
    status: RequestStatus = RequestStatus.RUNNING
    result: Any = None
    failure: Failure | None = None
    finished_at: float | None = None
