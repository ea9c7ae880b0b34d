"""Run AI work on the compute a team already has.

The names here, in `skyhop.exceptions` and in `skyhop.providers.base` are public. Other modules are not.
"""

from skyhop._version import __version__ as __version__

# Each is imported on first use, so that a command pays only for what it needs.
_EXPORTS = {
    "skyhop.client.api": "api_info api_login api_start api_stop check",
    "skyhop.client.clusters": "autostop cancel down endpoints job_status queue start status stop why",
    "skyhop.client.launching": "exec launch preview",
    "skyhop.client.logs": "download_logs tail_logs",
    "skyhop.client.requests": "RequestId api_cancel api_status get stream_and_get",
    "skyhop.spec.objects": (
        "AWS DO GCP IBM OCI SCP SSH AutostopWaitFor Azure Cudo Dag Fluidstack Hyperbolic K8s Kubernetes "
        "Lambda Local Mithril Nebius Paperspace PrimeIntellect Resources RunPod Seeweb Shadeform Slurm "
        "Storage StorageMode StoreType Task Vast Verda Volume Vsphere Yotta "
    ),
    "skyhop.spec.policy": (
        "AdminPolicy AdminPolicyRequestName Config MutatedUserRequest RequestOptions UserRequest "
    ),
    "skyhop.wire.statuses": "ClusterStatus JobStatus RequestStatus StatusRefreshMode",
}
_SUBMODULES = ("exceptions", "gpus", "jobs", "ssh", "volumes")
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'skyhop' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
