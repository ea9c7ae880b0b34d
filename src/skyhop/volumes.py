"""Named volumes: storage that outlives clusters."""

from skyhop.client.volumes import apply, delete, ls, validate
from skyhop.spec.objects import Volume
from skyhop.wire.volumes import VolumeRecord, VolumeStatus

__all__ = ["Volume", "VolumeRecord", "VolumeStatus", "apply", "delete", "ls", "validate"]
