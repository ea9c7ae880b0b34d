"""What skyhop knows of Slurm without importing the provider."""

from __future__ import annotations

from skyhop.spec.declarations import ALL_OR_NAMES, IDENTITY, PRICING, TEXT_OR_TEXTS, Declaration
from skyhop.spec.diagnostics import Location
from skyhop.spec.validators import (
    BOOL,
    LABELS,
    NON_EMPTY,
    TEXT,
    Converted,
    Either,
    Fields,
    Integer,
    MapOf,
    Nullable,
    Number,
    OneOf,
    Text,
    Validator,
    unimplemented,
)


def _count_or_time(number: float, at: Location) -> float | str:
    """YAML reads 4:00:00 in base 60, and Slurm would take the result for minutes."""
    written = at.node and at.node.written
    return written if written and ":" in written else number


_COUNT_OR_TIME = Converted(Number(), _count_or_time)
_PARTITION: dict[str, Validator] = {
    "sbatch_options": MapOf(Nullable(Either(Text(r"[^\n]*", "Keep it to one line."), BOOL, _COUNT_OR_TIME))),
    "quota": Fields({"queue": NON_EMPTY, "account": NON_EMPTY}, lenient=True),
    "pricing": unimplemented(PRICING),
}
_CLUSTER: dict[str, Validator] = {
    **_PARTITION,
    "submit_as_user": unimplemented(BOOL),
    "username_map": unimplemented(
        MapOf(Text(r"[a-z_][a-z0-9_.-]*", "Give a Unix user name."), key=NON_EMPTY)
    ),
    "gpu_partition_map": MapOf(TEXT_OR_TEXTS),
    "cpu_partition": TEXT,
    "container_mounts": MapOf(
        Either(TEXT, Fields({"host_path": TEXT, "mode": OneOf("ro", "rw")}, required=["host_path"]))
    ),
    "prometheus": unimplemented(Fields({"url": TEXT, "via": TEXT, "filter": LABELS})),
}
_CONFIG = Fields(
    {
        "allowed_clusters": ALL_OR_NAMES,
        "provision_timeout": Integer(),
        "remote_identity": unimplemented(IDENTITY),
        "cluster_configs": MapOf(
            Fields(
                {
                    "workdir": TEXT,
                    "tmpdir": TEXT,
                    "prometheus_url": unimplemented(TEXT),
                    "partition_configs": MapOf(Fields(_PARTITION)),
                    **_CLUSTER,
                }
            )
        ),
        **_CLUSTER,
    }
)


DECLARATION = Declaration(
    name="slurm",
    title="Slurm",
    provider="skyhop.providers.slurm:SlurmProvider",
    failover_order=30,
    rented=False,
    variables=["SLURM_CONF"],
    config=_CONFIG,
    server_keys=["cluster_configs", "submit_as_user", "username_map"],
    team_keys=[
        "{provision_timeout,max_inline_command_length,cpu_partition}",
        "sbatch_options.{time,time-min,begin,deadline,constraint,exclude,nodelist,comment,contiguous,tmp}",
    ],
    allowances=["slurm.local"],
    zero_memory_means_all=True,
)
