"""Every error that skyhop raises. Users import them from `skyhop.exceptions`.

    SkyhopError
    ├── InvalidTaskError, InvalidSkyPilotConfigError, InvalidClusterNameError
    ├── NotSupportedError, UserRequestRejectedByPolicy
    ├── ClusterDoesNotExist, ClusterNotUpError, JobNotFoundError
    ├── ResourcesUnavailableError, ResourcesMismatchError, NoCloudAccessError
    ├── VolumeNotFoundError, VolumeInUseError, VolumeTopologyConflictError
    ├── CommandError
    ├── RequestNotFoundError, RequestCancelled
    ├── ApiServerConnectionError, APIVersionMismatchError, NotLoggedInError, PermissionDeniedError
    └── ProviderError
        └── NoCapacity, QuotaExceeded, AccessDenied, InvalidRequest, Unreachable

A message says what happened, where, and what to do next. Each class can be built from its message alone,
which is how it crosses from the server to the client.
"""

from __future__ import annotations

from typing import Literal


class SkyhopError(Exception):
    """The root of the tree."""

    def __str__(self) -> str:
        """Messages quote URLs and other programs' output, and go on into statuses, events and logs."""
        from skyhop.spec.redaction import hide_in_message

        return hide_in_message(super().__str__())


class InvalidTaskError(SkyhopError, ValueError):
    """A task, or a flag that changes one, is not valid."""


class InvalidSkyPilotConfigError(SkyhopError, ValueError):
    """A config file or override is not valid."""


class InvalidClusterNameError(SkyhopError, ValueError):
    """The name cannot be given to a cluster."""


class NotSupportedError(SkyhopError):
    """The request is valid, but skyhop or the back end cannot do it."""


class UserRequestRejectedByPolicy(SkyhopError):
    """The admin policy refused the request, crashed or did not answer."""


class ClusterDoesNotExist(SkyhopError, ValueError):
    """No cluster has that name."""


class ClusterNotUpError(SkyhopError):
    """The cluster exists, but is in no state to do that."""


class JobNotFoundError(SkyhopError):
    """No job has that id."""


class ResourcesUnavailableError(SkyhopError):
    """No back end could provide the resources."""


class ResourcesMismatchError(SkyhopError):
    """The task does not fit the cluster that it was sent to."""


class NoCloudAccessError(SkyhopError):
    """No back end is set up."""


class VolumeNotFoundError(SkyhopError):
    """No volume has that name."""


class VolumeInUseError(SkyhopError):
    """Something else holds the volume."""


class VolumeTopologyConflictError(SkyhopError):
    """The task's volumes and resources name different places."""


class CommandError(SkyhopError):
    """A step on a node failed, such as copying files."""


class RequestNotFoundError(SkyhopError):
    """No request has that id."""


class RequestCancelled(SkyhopError):
    """The request was cancelled before it finished."""


class ApiServerConnectionError(SkyhopError, RuntimeError):
    """The server could not be reached or started."""


class APIVersionMismatchError(SkyhopError, RuntimeError):
    """Client and server are more than one release apart."""


class NotLoggedInError(SkyhopError):
    """The server needs a token, and got none that is valid."""


class PermissionDeniedError(SkyhopError):
    """The caller's role, or the server's settings, do not allow it."""


Scope = Literal["zone", "region", "provider"]


class ProviderError(SkyhopError):
    """A back end said no. `scope` is how much of it failover should skip."""

    def __init__(self, message: str, *, scope: Scope = "region") -> None:
        super().__init__(message)
        self.scope: Scope = scope


class NoCapacity(ProviderError):
    """Another place, or a later time, may have room."""


class QuotaExceeded(ProviderError):
    """There may be room, but this account may not use it."""


class AccessDenied(ProviderError):
    """Credentials are missing or refused, or lack a right."""


class InvalidRequest(ProviderError):
    """The same request can never succeed there."""


class Unreachable(ProviderError):
    """No answer came. The call may or may not have taken effect, and may work later."""
