"""Every config key, with its validator. `unimplemented` and `ignored` accept a key with one warning."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from skyhop.spec import declarations
from skyhop.spec.declarations import IDENTITY, NAME_BY_CLUSTER, SSH_KEYS, TEXT_OR_TEXTS
from skyhop.spec.diagnostics import Location, did_you_mean
from skyhop.spec.infra import CLOUDS_WITHOUT_PROVIDER, parse_cloud
from skyhop.spec.validators import (
    ANY_MAP,
    ANYTHING,
    BOOL,
    NO_INSTALL,
    NON_EMPTY,
    TEXT,
    TEXTS,
    Converted,
    Fields,
    Integer,
    ListOf,
    MapOf,
    Nullable,
    Number,
    OneOf,
    ParsedBy,
    Text,
    Validator,
    WithWarning,
    ignored,
    unimplemented,
)

# What only a server may set, besides what providers declare. `*` stands for any one key.
_SERVER_KEYS = (
    "admin_policy",
    "allowed_clouds",
    "api_server",
    "daemons",
    "db",
    "jobs.controller.consolidation_mode",
    "jobs.controller.controller_logs_gc_retention_hours",
    "jobs.controller.task_logs_gc_retention_hours",
    "jobs.max_concurrent_launches",
    "data.allowed_endpoints",
    "data.rclone",
    "data.server_credentials",
    "metrics",
    "rbac",
    "serve.controller.consolidation_mode",
    "workspace_config",
    "workspaces",
)
# Under a server's key, but read by the client alone, to find the server.
CLIENT_KEYS = ("api_server.endpoint", "api_server.service_account_token")


_STORAGE_CLOUDS = ("cloudflare", "coreweave", "huggingface", "vastdata")
_NO_CONTROLLER = "skyhop has no controller machine, because its server runs jobs and services"
_NO_PROVIDER = "Ignored: this is for a back end that skyhop does not run yet."
_NO_WORKERS = "skyhop's server has no such background workers"


def _allowed_cloud(text: str) -> str:
    return text.lower() if text.lower() in _STORAGE_CLOUDS else parse_cloud(text) or _no_wildcard()


def _no_wildcard() -> str:
    raise ValueError("List the back ends by name, or remove the key to allow them all.")


_DEPLOY = "`skyhop api deploy --infra k8s` keeps that server up"
_CONTROLLER: dict[str, Validator] = {
    "controller": ignored(
        Fields(
            {
                "resources": ANY_MAP,
                "autostop": ANYTHING,
                "high_availability": BOOL,
                "consolidation_mode": BOOL,
                "controller_logs_gc_retention_hours": Integer(),
                "task_logs_gc_retention_hours": Integer(),
            }
        ),
        f"{_NO_CONTROLLER}. For `high_availability`, {_DEPLOY}",
    ),
    "bucket": ignored(TEXT, "skyhop's server keeps a job's files itself"),
    "force_disable_cloud_bucket": ignored(BOOL, "skyhop's server keeps a job's files itself"),
}
_JOBS = Fields(
    {
        "max_concurrent_launches": Integer(1),
        "lost_after_seconds": Number(1),
        "status_check": ignored(
            Fields({"min_elapsed_seconds": Number(0), "min_retries": Integer(0)}),
            "jobs.lost_after_seconds says when skyhop gives a node up",
        ),
        **_CONTROLLER,
    }
)
_ANY_URL = Text(r"https?://\S+", "Start it with http:// or https://.", secret=True)
_URL = Text(r"https?://[^\s@?#]+", "Write http:// or https://, a host and perhaps a path.", secret=True)
_BY_KIND_OF_EVENT = ignored(Number(), "cluster_event_retention_hours covers every kind of event")
_API_SERVER = Fields(
    {
        "logs_retention_hours": Number(),
        "max_log_gb": Number(),
        "log_quota_gb": Number(),
        "endpoint": _ANY_URL,
        "service_account_token": Nullable(Text(r"sky_\S+", "A token starts with sky_.", secret=True)),
        "public_url": _URL,
        "oidc": Fields(
            {
                "issuer": _URL,
                "client_id": NON_EMPTY,
                "client_secret": Text(r"\S+", "Give it with no spaces.", secret=True),
                "allowed_domains": TEXTS,
            },
            required=["issuer", "client_id"],
        ),
        "requests_per_second": Number(1),
        "max_upload_gb": Number(0),
        "upload_quota_gb": Number(0),
        "audit_retention_days": Number(1),
        "requests_retention_hours": Number(),
        "cluster_event_retention_hours": Number(),
        "cluster_debug_event_retention_hours": _BY_KIND_OF_EVENT,
        "cluster_terminal_event_retention_hours": _BY_KIND_OF_EVENT,
        "launch_attempt_retention_hours": _BY_KIND_OF_EVENT,
        "daemon_log_max_bytes": ignored(Integer(0), _NO_WORKERS),
    }
)
_DATA = Fields(
    {
        "s3": Fields({"endpoint": _URL, "region": NON_EMPTY, "profile": NON_EMPTY}),
        "gcs": Fields({"endpoint": _URL, "project": NON_EMPTY}),
        "azure": Fields({"endpoint": _URL}),
        "credentials": OneOf("auto", "mine", "node"),
        "flush_timeout_seconds": Integer(1, 86400),
        "mount_cached": Fields({"sequential_upload": BOOL}),
        "allowed_endpoints": ListOf(_URL),
        "server_credentials": BOOL,
        "rclone": Fields({"url": _URL, "sha256": Text(r"[0-9a-f]{64}", "Give 64 hexadecimal digits.")}),
    }
)
_READ_ACCESS = OneOf("allowed_users", "all")


_NEBIUS_REGION = Fields(
    {
        **dict.fromkeys(("project_id", "subnet_id", "fabric"), TEXT),
        "disk_encrypted": BOOL,
        "filesystems": ListOf(
            Fields(
                {"filesystem_id": TEXT, "mount_path": TEXT, "attach_mode": OneOf("READ_WRITE", "READ_ONLY")}
            )
        ),
    }
)
_NEBIUS = Fields(
    {
        **SSH_KEYS,
        **dict.fromkeys(("use_static_ip_address", "disk_encrypted", "use_personal_pricing"), BOOL),
        "tenant_id": TEXT,
        "domain": TEXT,
        "security_group_name": NAME_BY_CLUSTER,
        "remote_identity": IDENTITY,
        "region_configs": MapOf(_NEBIUS_REGION),
    },
    lenient=True,
)
_VAST = Fields({"datacenter_only": BOOL, "create_instance_kwargs": ANY_MAP, "remote_identity": IDENTITY})


class _UnlessPlugin(WithWarning):
    """SkyPilot's section for a cloud that is not built in. A plugin of that name declares its own."""

    def convert(self, value: Any, at: Location) -> Any:
        declared = plugin_section(str(at.path[-1]))
        return declared.read(value, at) if declared else super().convert(value, at)


def _workspace_section(section: dict[str, Any], at: Location) -> dict[str, Any]:
    """A back end's own section, with `disabled` and the account to use."""
    own = {"disabled": BOOL, "profile": NON_EMPTY, "project_id": NON_EMPTY}
    rest = {key: value for key, value in section.items() if key not in own}
    checked = {
        key: validator.read(section[key], at / key) for key, validator in own.items() if key in section
    }
    name = str(at.path[-1])
    validator = SECTIONS.get(name) or plugin_section(name) or ANY_MAP
    return {**(validator.read(rest, at) or {} if rest else {}), **checked}


# What `rbac.allow` may name, besides config keys and what providers declare.
_ALLOWANCES = ["sidecars", "labels", "priority_class", "service.host", "event_callback"]


def _allowance(entry: str, at: Location) -> str:
    """Only the first two words are checked: below them, a back end may take any key."""
    first, *rest = entry.split(".")
    validator, words = SECTIONS.get(first) or plugin_section(first), [*_ALLOWANCES]
    for provider in declarations.installed().values():
        words += [provider.name, *provider.allowances] if provider.runs_on_server else provider.allowances
    if entry in words or first == "volumes" or {*"*{"} & {*entry}:
        return entry
    known = [*words, *SECTIONS, "volumes"]
    if isinstance(validator, Fields) and rest:
        first, known = f"{first}.{rest[0]}", [*words, *(f"{first}.{key}" for key in validator.validators)]
    elif validator:
        return entry
    if first not in known:
        at.warn(f"There is no {first!r:.100}, so this allows nothing.{did_you_mean(first, known)}")
    return entry


_ALLOW = ListOf(Converted(TEXT, _allowance))
_WORKSPACE_SECTION = Converted(ANY_MAP, _workspace_section)
_WORKSPACE = Fields(
    {
        "private": BOOL,
        "allowed_users": TEXTS,
        "read_access": _READ_ACCESS,
        "allowed_clouds": ListOf(ParsedBy(_allowed_cloud, numbers=False)),
        "gpu_quota": Integer(0),
        "allow": _ALLOW,
        **dict.fromkeys(
            [*declarations.built_in(), *CLOUDS_WITHOUT_PROVIDER, *_STORAGE_CLOUDS], _WORKSPACE_SECTION
        ),
    },
    others=lambda name: _WORKSPACE_SECTION if name in declarations.installed() else None,
)

SECTIONS: dict[str, Validator] = {
    "allowed_clouds": ListOf(ParsedBy(_allowed_cloud, numbers=False)),
    "admin_policy": Text(
        r"[a-zA-Z_]\w*(?:\.[a-zA-Z_]\w*)+|https?://\S+", "Write package.module.Class, or a URL.", secret=True
    ),
    **{name: each.config for name, each in declarations.built_in().items() if each.config},
    "nebius": _UnlessPlugin(_NEBIUS, _NO_PROVIDER),
    "vast": _UnlessPlugin(_VAST, _NO_PROVIDER),
    "docker": Fields({"run_options": TEXT_OR_TEXTS}),
    "jobs": _JOBS,
    "serve": Fields(_CONTROLLER),
    "api_server": _API_SERVER,
    "nvidia_gpus": Fields({"disable_ecc": BOOL}),
    "db": Text(r"(?i:postgres(?:ql)?(?:\+\w+)?)://\S*", "Start it with postgresql://.", secret=True),
    "workspace": unimplemented(TEXT),
    "active_workspace": TEXT,
    "workspaces": MapOf(Nullable(_WORKSPACE), key=NON_EMPTY),
    "workspace_config": Fields({"read_access": _READ_ACCESS}),
    "rbac": Fields(
        {
            "default_role": OneOf("admin", "user", "viewer"),
            "allow": _ALLOW,
            "gpu_quotas": MapOf(Integer(0)),
            "restrict_config_to_admins": ignored(BOOL, "no route shows or changes the server's config"),
            "roles": ignored(ANY_MAP, "the three roles are fixed"),
        }
    ),
    "logs": unimplemented(
        Fields({"store": OneOf("gcp", "aws"), "gcp": ANY_MAP, "aws": ANY_MAP}, required=["store"])
    ),
    "data": _DATA,
    "dashboard": unimplemented(Fields({"external_links": ListOf(ANY_MAP)})),
    "metrics": unimplemented(
        Fields({"prometheus": Fields({"namespace": TEXT, "service": TEXT, "port": Integer(1, 65535)})})
    ),
    "provision": Fields({"ssh_timeout": Integer(1), "install_conda": ignored(BOOL, NO_INSTALL)}),
    "daemons": ignored(ANY_MAP, _NO_WORKERS),
    "plugins": ignored(ANY_MAP, "skyhop does not load SkyPilot's plugins"),
}


def plugin_section(key: str) -> Validator | None:
    plugin = declarations.installed().get(key)
    return plugin.config if plugin else None


def server_keys(sections: Iterable[str]) -> list[str]:
    """The dotted keys that only a server may set, in a config that has these sections."""
    keys = [*_SERVER_KEYS]
    for name in sections:
        may_be_plugin = name not in SECTIONS or name in CLOUDS_WITHOUT_PROVIDER
        if provider := (declarations.installed() if may_be_plugin else declarations.built_in()).get(name):
            keys += [f"{name}.{key}" for key in provider.server_keys]
    return keys


CONFIG = Fields(SECTIONS, others=plugin_section, advice={"spot": "It is now called 'jobs'."})
