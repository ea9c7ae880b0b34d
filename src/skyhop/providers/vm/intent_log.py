"""What the server knows of a machine that the cloud does not show. It is written ahead of each call."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from skyhop.common.files import list_folder
from skyhop.providers.vm.api import Mark
from skyhop.spec.errors import NoCapacity
from skyhop.spec.exhaustion import raise_if_exhausted


class MachineIntent(Struct, frozen=True, omit_defaults=True):
    """Losing it loses no machine: the cloud and the machine itself can tell what matters."""

    token: str = ""
    instance_id: str = ""  # empty while it is not known whether the create took effect
    asked_at: float = 0  # for it to be made, or started again
    listed: bool = False  # the cloud has shown it
    uid: str = ""  # of its node, if that is not the instance's id
    raised: bool = False  # that node has been started on it
    ended: str = ""  # why that node is over
    may_have_report: bool = False  # it went off unwatched, with whatever its jobs did


class IntentLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._notes: dict[Mark, MachineIntent] = {}
        for path in list_folder(folder):
            try:
                if path.suffix == ".json" and (mark := Mark.parse(path.stem)):
                    self._notes[mark] = msgspec.json.decode(path.read_bytes(), type=MachineIntent)
            except (OSError, msgspec.DecodeError) as error:
                raise_if_exhausted(error)  # otherwise the note is lost

    def __getitem__(self, mark: Mark) -> MachineIntent:
        return self._notes.get(mark, MachineIntent())

    def marks(self) -> list[Mark]:
        return [*self._notes]

    def report(self, mark: Mark) -> Path:
        """Where a copy of the node's last report is kept."""
        return self._folder / f"{mark}.report"

    def write_ahead(self, mark: Mark, note: MachineIntent) -> None:
        try:
            self._write(mark, note)
        except OSError as error:
            raise_if_exhausted(error)
            raise NoCapacity(f"Cannot write in {self._folder}: {error.strerror}.", scope="provider") from None
        self._notes[mark] = note

    def update(self, mark: Mark, **changes: object) -> None:
        if (note := replace(self[mark], **changes)) != self[mark]:
            self._notes[mark] = note
            with suppress(OSError):  # it is still right in memory
                self._write(mark, note)

    def drop(self, mark: Mark) -> None:
        self._notes.pop(mark, None)
        for suffix in ("json", "report", "part"):
            with suppress(OSError):
                (self._folder / f"{mark}.{suffix}").unlink()

    def _write(self, mark: Mark, note: MachineIntent) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f"{mark}.draft"
        draft.write_bytes(msgspec.json.encode(note))
        draft.replace(draft.with_suffix(".json"))
