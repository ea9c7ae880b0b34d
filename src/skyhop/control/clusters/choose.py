"""Asks the back ends what they have, and turns the best answer into a plan."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from skyhop.placement.offers import Choice, Offer
from skyhop.placement.plan import ClusterPlan, MountPoint
from skyhop.placement.rank import Prospect, place, rank
from skyhop.providers.base import (
    HasVolumes,
    LoginExpired,
    Prepared,
    Provider,
    RestartsNodes,
    Stoppable,
    SuppliesMountPoints,
    is_confined,
)
from skyhop.providers.registry import Providers
from skyhop.spec.errors import (
    NoCapacity,
    NoCloudAccessError,
    NotSupportedError,
    QuotaExceeded,
    ResourcesUnavailableError,
    SkyhopError,
    Unreachable,
    VolumeInUseError,
)
from skyhop.spec.infra import display_name, format_infra
from skyhop.spec.types import ResourceSpec
from skyhop.store.records import Cluster, Wanted

# Once some place fits, one that comes earlier in the order gets this long to answer.
_STRAGGLER_S = 1.0
NEEDS_SERVER = "If a node is lost, this job recovers only while the server runs."
_NO_BACKEND_ADVICE = "`skyhop check` says what is missing. To run on this machine, add `--infra local`."
_OPTIONAL_FIELDS = (
    "image_id",
    "labels",
    "ports",
    "disk_size",
    "disk_tier",
    "network_tier",
    "local_disk",
    "instance_type",
    "accelerator_args",
    "priority",
    "priority_class",
)

Place = tuple[str, str | None]


@dataclass(frozen=True)
class Chosen(Prepared):
    others: Sequence[Choice] = ()
    has_options: bool = False


class Unplaced(ResourcesUnavailableError):
    def __init__(self, message: str, prospect: Prospect) -> None:
        super().__init__(message)
        self.prospect: Prospect = prospect


async def choose(providers: Providers, cluster: Cluster) -> Chosen:
    """Raises `Unplaced`, with a reason for each place, when none is left to try."""
    wanted = cluster.wanted
    errors: list[tuple[str, SkyhopError]] = []
    places = _places(providers, wanted, errors)
    offers = await _offers(providers, cluster, places, errors)
    ranking = rank(wanted.resources, offers, ordered=wanted.ordered)
    choices = _untried(cluster, ranking.choices)
    for index, choice in enumerate(choices):
        try:
            plan, warnings = await _prepare(providers, cluster, choice)
        except SkyhopError as error:
            errors.append((place(choice.offer), error))
        else:
            return Chosen(plan, warnings, choices[index + 1 :], len(places) > 1 or len(ranking.choices) > 1)
    raise _explain(cluster, ranking.reasons, errors, asked_anyone=bool(places))


async def _prepare(providers: Providers, cluster: Cluster, choice: Choice) -> tuple[ClusterPlan, list[str]]:
    wanted, provider = cluster.wanted, providers[choice.offer.provider]
    plan, warnings = _plan(providers, cluster, choice), ignored(provider, choice.resources)
    if wanted.registry_login and "registry_login" in provider.honours:
        plan = replace(plan, registry_login=wanted.registry_login)
    elif wanted.registry_login:
        warnings.append(
            f"The SKYPILOT_DOCKER_* login is not used to pull images on {display_name(provider.name)}."
        )
    if wanted.names_peers and isinstance(provider, SuppliesMountPoints):
        points = (*plan.mount_points, MountPoint("/etc/hosts", is_folder=False))
        plan = replace(plan, mount_points=points, supply_mount_points=True)
    prepared = await provider.prepare(plan)
    plan, warnings = prepared.plan, [*warnings, *prepared.warnings]
    if wanted.input_bytes is not None:
        if obstacle := await _restart_obstacle(provider, plan, wanted.input_bytes):
            warnings.append(f"{NEEDS_SERVER} {obstacle}")
        else:
            plan = replace(plan, unattended=True)
    return plan, warnings


async def _restart_obstacle(provider: Provider, plan: ClusterPlan, input_bytes: int) -> str | None:
    name = display_name(provider.name)
    if not isinstance(provider, RestartsNodes):
        return f"{name} does not restart nodes by itself."
    if input_bytes > provider.max_input_bytes:
        return (
            f"Its files, compressed, are more than the {provider.max_input_bytes >> 10} KiB that {name} can "
            "hold for it. Leave some out with .skyignore, or keep them on a volume or in the image."
        )
    return await provider.restart_obstacle(plan)


def _explain(
    cluster: Cluster, misfits: Sequence[str], errors: Sequence[tuple[str, SkyhopError]], *, asked_anyone: bool
) -> SkyhopError:
    tried = [f"{format_infra(no.provider, no.region, no.zone)}: {no.message}" for no in cluster.refusals]
    reasons = list(dict.fromkeys([*tried, *misfits, *(f"{where}: {error}" for where, error in errors)]))
    if len(reasons) == len(errors) == 1 and isinstance(errors[0][1], NotSupportedError | VolumeInUseError):
        return errors[0][1]
    listed = "".join(f"\n  {reason}" for reason in reasons)
    if not asked_anyone and not any(isinstance(error, NotSupportedError) for _, error in errors):
        return NoCloudAccessError(f"No back end is set up for this task.{listed}\n{_NO_BACKEND_ADVICE}")
    prospect: Prospect = "unoffered" if misfits or not reasons else "invalid"
    if any(no.may_pass for no in cluster.refusals) or any(may_pass(error) for _, error in errors):
        prospect = "later"
    message = f"Cluster {cluster.name} cannot be placed.{listed or ' No back end has a machine to offer.'}"
    if errors and len(errors) == len(reasons) and not any(asked.cloud for asked in cluster.wanted.resources):
        message += f"\n{_NO_BACKEND_ADVICE}"
    return Unplaced(message, prospect)


def may_pass(error: SkyhopError) -> bool:
    return isinstance(error, NoCapacity | QuotaExceeded | Unreachable | LoginExpired | VolumeInUseError)


def ignored(provider: Provider, asked: ResourceSpec) -> list[str]:
    fields = [name for name in _OPTIONAL_FIELDS if getattr(asked, name) and name not in provider.honours]
    return [f"resources.{name} is ignored on {display_name(provider.name)}." for name in fields]


def check_abilities(
    provider: Provider,
    asked: ResourceSpec,
    *,
    must_stop: bool,
    paths: Iterable[str] = (),
    volumes: bool = False,
) -> None:
    """Says what the back end cannot do, before anything is created."""
    name = display_name(provider.name)
    if must_stop and not isinstance(provider, Stoppable):
        raise NotSupportedError(
            f"{name} cannot stop a cluster, since its nodes keep no disk. Use `skyhop down`, or autostop "
            "with --down (`down: true` in a task file)."
        )
    if volumes and not isinstance(provider, HasVolumes):
        raise NotSupportedError(
            f"{name} has no volumes. Remove `volumes` from the task, or pick another --infra."
        )
    if is_confined(provider, asked):
        for path in paths:
            raise NotSupportedError(
                f"On {name}, the mount destination {path} would be this machine's real {path}. "
                f"Use ~/{posixpath.normpath(path).lstrip('/')} instead."
            )


def _places(providers: Providers, wanted: Wanted, errors: list[tuple[str, SkyhopError]]) -> list[Place]:
    allowed = [name.lower() for name in wanted.access.config.get("allowed_clouds", providers.names)]
    places: dict[Place, None] = {}
    for asked in wanted.resources:
        for name in [asked.cloud] if asked.cloud else [name for name in providers.names if name in allowed]:
            try:
                provider = providers[name]
                if provider.explicit_only and not asked.cloud:
                    continue
                if name not in allowed and not provider.explicit_only:
                    raise NotSupportedError(f"{display_name(name)} is not in the config's allowed_clouds.")
                paths = (point.path for point in wanted.mount_points)
                # A bare host path is for the provider to judge.
                volumes = any(mount.volume or mount.spec.size_gb for mount in wanted.volumes)
                check_abilities(provider, asked, must_stop=wanted.must_stop, paths=paths, volumes=volumes)
                places |= {(name, region): None for region in provider.regions(wanted.access, asked.region)}
            except SkyhopError as error:
                errors.append((name, error))
    return list(places)


async def _offers(
    providers: Providers, cluster: Cluster, places: Sequence[Place], errors: list[tuple[str, SkyhopError]]
) -> list[Offer]:
    """All places are asked at once, and none is waited for that could not change the choice."""
    wanted = cluster.wanted
    answers: dict[Place, Sequence[Offer]] = {}

    async def ask(where: Place) -> None:
        try:
            answers[where] = await providers[where[0]].offers(wanted.access, where[1])
        except SkyhopError as error:
            answers[where] = ()
            errors.append((format_infra(*where, None), error))

    def answered() -> list[Offer]:
        return [offer for where in places for offer in answers.get(where, ())]

    loop = asyncio.get_running_loop()
    tasks = [asyncio.create_task(ask(where)) for where in places]
    deadline = None
    try:
        while pending := [task for task in tasks if not task.done()]:
            if best := _untried(cluster, rank(wanted.resources, answered(), ordered=wanted.ordered).choices):
                ahead = places[: places.index((best[0].offer.provider, best[0].offer.region))]
                first_choice = not wanted.ordered or best[0].resources == wanted.resources[0]
                first_choice &= not wanted.first_place and not wanted.last_place
                deadline = deadline or loop.time() + _STRAGGLER_S
                if (first_choice and answers.keys() >= set(ahead)) or loop.time() >= deadline:
                    break
            await asyncio.wait(
                pending, timeout=deadline and deadline - loop.time(), return_when=asyncio.FIRST_COMPLETED
            )
        for task in tasks:
            if task.done():
                task.result()
    finally:
        for task in tasks:
            task.cancel()
    return answered()


def _untried(cluster: Cluster, choices: Sequence[Choice]) -> list[Choice]:
    wanted = cluster.wanted
    untried = (
        choice for choice in choices if not any(refusal.covers(choice) for refusal in cluster.refusals)
    )
    return sorted(
        untried, key=lambda it: (place(it.offer) != wanted.first_place, place(it.offer) == wanted.last_place)
    )


def _plan(providers: Providers, cluster: Cluster, choice: Choice) -> ClusterPlan:
    wanted = cluster.wanted
    return ClusterPlan(
        installation=providers.installation,
        cluster_id=cluster.id,
        generation=cluster.generation,
        name=cluster.name,
        user=cluster.user,
        num_nodes=wanted.num_nodes,
        choice=choice,
        access=wanted.access,
        mount_points=wanted.mount_points,
        supply_mount_points=wanted.supply_mount_points,
        volumes=wanted.volumes,
    )
