"""The states that users see, with SkyPilot's names."""

from __future__ import annotations

from enum import IntEnum, StrEnum


class ClusterStatus(StrEnum):
    INIT = "INIT"  # launching, or missing a node
    PENDING = "PENDING"  # waiting to try again for resources
    UP = "UP"
    STOPPED = "STOPPED"
    AUTOSTOPPING = "AUTOSTOPPING"
    UNKNOWN = "UNKNOWN"  # the back end does not answer, or has lost touch with a node
    TERMINATING = "TERMINATING"
    GONE = "GONE"  # listed only on request


class JobStatus(StrEnum):
    INIT = "INIT"
    PENDING = "PENDING"
    SETTING_UP = "SETTING_UP"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    FAILED_SETUP = "FAILED_SETUP"
    FAILED_DRIVER = "FAILED_DRIVER"  # it never reached its nodes
    CANCELLED = "CANCELLED"

    def is_terminal(self) -> bool:
        return self not in (JobStatus.INIT, JobStatus.PENDING, JobStatus.SETTING_UP, JobStatus.RUNNING)


class JobExitCode(IntEnum):
    SUCCEEDED = 0
    FAILED = 100
    NOT_FINISHED = 101
    NOT_FOUND = 102
    CANCELLED = 103

    @classmethod
    def from_job_status(cls, status: JobStatus | None) -> JobExitCode:
        if status is None:
            return cls.NOT_FOUND
        if not status.is_terminal():
            return cls.NOT_FINISHED
        codes = {JobStatus.SUCCEEDED: cls.SUCCEEDED, JobStatus.CANCELLED: cls.CANCELLED}
        return codes.get(status, cls.FAILED)


class RequestStatus(StrEnum):
    PENDING = "PENDING"
    WAITING = "WAITING"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    def is_terminal(self) -> bool:
        return self in (RequestStatus.SUCCEEDED, RequestStatus.FAILED, RequestStatus.CANCELLED)


class StatusRefreshMode(StrEnum):
    NONE = "NONE"
    AUTO = "AUTO"
    FORCE = "FORCE"
