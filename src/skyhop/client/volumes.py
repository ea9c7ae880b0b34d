"""Applying, listing and deleting volumes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from skyhop.client.caller import bare_caller, caller
from skyhop.client.requests import RequestId, get, run_now, submit_request
from skyhop.client.transport import Transport, url
from skyhop.wire.volumes import ApplyCall, DeleteCall, VolumeRecord

if TYPE_CHECKING:
    from skyhop.spec.objects import Volume


def validate(volume: Volume) -> None:
    """Raise if the volume's description is wrong in itself. The back end judges it when it is applied."""
    volume.validate()


def apply(volume: Volume, creation_yaml: str | None = None) -> RequestId[None]:
    """Make a volume, or with `use_existing` register one. One of that name that exists stays as it is."""
    from skyhop.spec.volume import dump_volume, parse_volume

    call = ApplyCall(caller(), dump_volume(parse_volume(volume.to_yaml_config())), creation_yaml)
    return submit_request(url("volumes", "apply"), call)


def ls(refresh: bool = False, names: Sequence[str] | str | None = None) -> RequestId[list[VolumeRecord]]:
    """List volumes. Names may be globs. `refresh` asks the back ends, and so finds others' pods too."""
    if names is not None and not names:
        return run_now(list)
    path = url("volumes", name=names, refresh=refresh)
    return run_now(lambda: Transport().call("GET", path, reply=list[VolumeRecord]))


def delete(names: Sequence[str] | str, purge: bool = False) -> RequestId[None]:
    """Delete volumes and their data; one that was only registered is forgotten, and its data stays.

    `purge` forgets a volume even if its back end cannot delete it. Each volume has a request of its own, so
    with several names this returns once they are done, and the result is the first error if there is one.
    """
    requests: list[RequestId[None]] = [
        submit_request(url("volumes", "delete"), DeleteCall(bare_caller(), name, purge))
        for name in dict.fromkeys([names] if isinstance(names, str) else names)
    ]

    def wait_for_all() -> None:
        for finished in [run_now(partial(get, each)) for each in requests]:
            get(finished)

    return requests[0] if len(requests) == 1 else run_now(wait_for_all)
