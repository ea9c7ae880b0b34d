"""Converts between the SDK's objects and parsed tasks."""

from __future__ import annotations

import itertools

from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.objects.dag import Dag, DagExecution, chain_of, has_edges
from skyhop.spec.objects.task import Task, from_spec, log_once
from skyhop.spec.task import parse_dag
from skyhop.spec.task_dump import dump_header
from skyhop.spec.types import DagSpec


def to_spec(task_or_dag: Task | Dag, *, check_paths: bool = False) -> DagSpec:
    """Checks the object as a task file is checked, and freezes it."""
    if isinstance(task_or_dag, Task):
        tasks = [task_or_dag]
        documents = [task_or_dag.to_yaml_config()]
    elif isinstance(task_or_dag, Dag):
        dag = task_or_dag
        tasks = _tasks_in_order(dag)
        header = {
            "name": dag.name,
            "execution": dag.execution or DagExecution.SERIAL,
            "primary_tasks": dag.primary_tasks,
            "termination_delay": dag.termination_delay,
            "inter_connection": dag.inter_connection,
        }
        documents = [{key: value for key, value in header.items() if value is not None}]
        documents += [task.to_yaml_config() for task in tasks]
    else:
        raise TypeError(f"Expected a Task or a Dag, not {type(task_or_dag).__name__}. Use Task(run=...).")
    parsed = parse_dag(documents, substitute=all(task._substitute for task in tasks), check_paths=check_paths)
    log_once(tasks, parsed.warning_keys)
    return parsed.dag


def _tasks_in_order(dag: Dag) -> list[Task]:
    if not dag.tasks:
        raise InvalidTaskError("The Dag has no tasks. Make them inside `with Dag():`, or add() them.")
    if dag.is_job_group():
        if has_edges(dag):
            raise InvalidTaskError("The tasks of a job group run together, so `>>` cannot order them.")
        return dag.tasks
    chain = chain_of(dag)
    if chain is None:
        raise InvalidTaskError(
            "The Dag is not one chain. Order all its tasks, as in `a >> b >> c`, "
            "or run them together with set_execution(DagExecution.PARALLEL)."
        )
    return chain


def dag_from_spec(spec: DagSpec) -> Dag:
    header = dump_header(spec)
    with Dag() as dag:
        tasks = [from_spec(task) for task in spec.tasks]
    dag.name = spec.name
    dag.execution = DagExecution(spec.execution)
    dag.primary_tasks = header.get("primary_tasks")
    dag.termination_delay = header.get("termination_delay")
    dag.inter_connection = spec.inter_connection
    if not dag.is_job_group():
        for earlier, later in itertools.pairwise(tasks):
            dag.add_edge(earlier, later)
    return dag
