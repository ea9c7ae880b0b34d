"""Makes `import sky`, and the modules under it that policies use, give skyhop. Only in a policy's process."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from types import ModuleType
from typing import Any

_HERE = __name__
# Where each module's names are looked for, in order.
_MODULES = {
    "sky": [_HERE, "skyhop"],
    "sky.admin_policy": ["skyhop.spec.policy"],
    "sky.client.sdk": [_HERE, "skyhop"],
    "sky.clouds": ["skyhop.clouds"],
    "sky.dag": ["skyhop.spec.objects"],
    "sky.data.storage": ["skyhop.spec.objects"],
    "sky.data": ["skyhop.spec.objects"],
    "sky.exceptions": ["skyhop.exceptions"],
    "sky.jobs": ["skyhop.jobs"],
    "sky.models": ["skyhop.spec.policy"],
    "sky.provision.kubernetes.utils": [_HERE],
    "sky.resources": ["skyhop.spec.objects"],
    "sky.schemas.api.responses": [_HERE],
    "sky.server.requests.request_names": ["skyhop.spec.policy"],
    "sky.sky_logging": [_HERE],
    "sky.skylet.autostop_lib": ["skyhop.spec.objects"],
    "sky.skylet.job_lib": ["skyhop"],
    "sky.task": ["skyhop.spec.objects"],
    "sky.utils.common": ["skyhop"],
    "sky.utils.config_utils": ["skyhop.spec.policy"],
    "sky.utils.resources_utils": ["skyhop.spec.objects"],
    "sky.utils.status_lib": ["skyhop"],
    "sky.volumes": ["skyhop.volumes"],
}


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        is_special = name.startswith("__") and name != "__version__"
        for source in () if is_special else _MODULES.get(self.__name__, ()):
            if source == _HERE and name in _OWN:
                return _OWN[name]
            if source != _HERE and hasattr(module := importlib.import_module(source), name):
                return getattr(module, name)
        raise AttributeError(f"skyhop, which stands in for `sky` here, has no {self.__name__}.{name}")


def install() -> None:
    """Registers the aliases, even where SkyPilot is installed: the policy is given skyhop's objects."""
    for name in _MODULES:
        _module(name)


def _module(name: str) -> ModuleType:
    if not isinstance(sys.modules.get(name), _Alias):
        sys.modules[name] = module = _Alias(name)
        module.__path__ = []
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_module(parent), child, module)
    return sys.modules[name]


def _status(*args: Any, **kwargs: Any) -> Any:
    """`sky.status` with `accelerators` as the text of a dict, which policies parse, as SkyPilot gives it."""
    sdk: Any = importlib.import_module("skyhop")
    request = sdk.status(*args, **kwargs)
    for record in sdk.get(request):
        record.accelerators = record.accelerators and repr(record.accelerators)
    return request


def _context_names() -> list[str]:
    from skyhop.providers.kubernetes.client import kubeconfig

    return kubeconfig.load(os.environ).contexts


_OWN: dict[str, Any] = {
    "status": _status,
    "get_all_kube_context_names": _context_names,
    "init_logger": logging.getLogger,
    "StatusResponse": Any,  # only ever an annotation
}
