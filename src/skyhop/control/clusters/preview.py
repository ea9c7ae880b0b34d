"""A dry run: what a launch would do, by the same code, with nothing stored or created."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import Connection

from skyhop.control.clusters.choose import choose
from skyhop.control.clusters.intake import Intake
from skyhop.control.clusters.submission import Submission
from skyhop.control.world import World
from skyhop.placement.offers import Choice
from skyhop.placement.rank import place, shape
from skyhop.providers.base import Validates
from skyhop.store import rows
from skyhop.store.records import Cluster
from skyhop.wire.clusters import Candidate, DryRun


async def preview(
    world: World, name: str, submission: Submission, *, request_id: str, user: str, with_objects: bool
) -> DryRun:
    def look(db: Connection) -> tuple[Cluster, bool, list[str]]:
        intake = Intake(db, world.providers, request_id, user, world.clock())
        if submission.is_launch and rows.live_cluster(db, name) is None:
            return intake.new_cluster(name, submission), False, []
        cluster = intake.live(name)
        return cluster, True, intake.check_fit(cluster, submission)

    cluster, exists, warnings = await world.db.run(look)
    others: Sequence[Choice] = ()
    if (plan := cluster.plan) is None:
        chosen = await choose(world.providers, cluster)
        plan, others, warnings = chosen.plan, chosen.others, list(chosen.warnings)
    provider = world.providers[plan.choice.offer.provider]
    if with_objects and not exists and isinstance(provider, Validates):
        await provider.validate(plan)
    candidates = [
        Candidate(place(choice.offer), f"{plan.num_nodes}x({shape(choice)})", choice is plan.choice)
        for choice in (plan.choice, *others)
    ]
    return DryRun(name, exists, candidates, warnings, list(provider.render(plan)) if with_objects else [])
