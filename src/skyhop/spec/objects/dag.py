"""A pipeline or job group that is built in Python."""

from __future__ import annotations

import enum
from contextvars import ContextVar
from typing import TYPE_CHECKING

from skyhop.spec.errors import InvalidTaskError

if TYPE_CHECKING:
    from skyhop.spec.objects.task import Task

_open_dags: ContextVar[tuple[Dag, ...]] = ContextVar("open_dags", default=())


class DagExecution(enum.Enum):
    SERIAL = "serial"
    PARALLEL = "parallel"


class Dag:
    """Tasks made inside `with Dag() as dag:` join it, and `a >> b` runs `b` after `a`."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.name: str | None = None
        self.execution: DagExecution | None = None
        self.primary_tasks: list[str] | None = None
        self.termination_delay: str | int | dict[str, str] | None = None
        self.inter_connection: bool | None = None
        self._edges: list[tuple[Task, Task]] = []

    def add(self, task: Task) -> None:
        if task not in self.tasks:
            self.tasks.append(task)

    def remove(self, task: Task) -> None:
        self.tasks.remove(task)
        self._edges = [edge for edge in self._edges if task not in edge]

    def add_edge(self, op1: Task, op2: Task) -> None:
        """Runs `op2` after `op1`."""
        if op1 not in self.tasks or op2 not in self.tasks:
            raise InvalidTaskError(
                "Both tasks must be in the Dag. Make them inside its `with`, or add() them."
            )
        if (op1, op2) not in self._edges:
            self._edges.append((op1, op2))

    def is_chain(self) -> bool:
        return chain_of(self) is not None

    def is_job_group(self) -> bool:
        return self.execution in (DagExecution.PARALLEL, DagExecution.PARALLEL.value)

    def set_execution(self, execution: DagExecution) -> None:
        self.execution = execution

    def __len__(self) -> int:
        return len(self.tasks)

    def __enter__(self) -> Dag:
        _open_dags.set((*_open_dags.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _open_dags.set(_open_dags.get()[:-1])

    def __repr__(self) -> str:
        return f"Dag(name={self.name!r}, tasks={self.tasks!r})"


def current_dag() -> Dag | None:
    return next(reversed(_open_dags.get()), None)


def has_edges(dag: Dag) -> bool:
    return bool(dag._edges)


def chain_of(dag: Dag) -> list[Task] | None:
    """The tasks in the order that they run. None unless the edges join them all in one line."""
    following = dict(dag._edges)
    followers = set(following.values())
    if len(followers) < len(dag._edges):
        return None
    chain = [task for task in dag.tasks if task not in followers][:1]
    while chain and chain[-1] in following:
        chain.append(following[chain[-1]])
    return chain if len(chain) == len(dag.tasks) else None
