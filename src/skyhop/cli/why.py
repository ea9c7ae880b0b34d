"""`skyhop why`, and the timeline of a cluster."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from itertools import pairwise

import click

import skyhop
from skyhop.cli import flags
from skyhop.cli.tables import paint_status, print_json
from skyhop.client.console import inform, printable
from skyhop.wire.clusters import Story
from skyhop.wire.requests import Event


@click.command()
@flags.cluster
@click.option("--timeline", type=click.Path(dir_okay=False), help="Also write a Chrome trace here.")
@flags.stack(flags.output, flags.config)
def why(cluster: str, timeline: str | None, output: str) -> None:
    """Say why a cluster, a service, or a managed job with this name or id, waits, failed or is gone."""
    story = skyhop.get(skyhop.why(cluster))
    if output == "json":
        print_json([story])
    else:
        print_events(story.events)
        gap = "\n" * any(event.kind != "span" for event in story.events)
        click.echo(f"{gap}{story.name} is {paint_status(story.status)}. {printable(story.reason)}".rstrip())
    if timeline:
        write_timeline(story, timeline)


def print_events(events: Sequence[Event]) -> None:
    for event in events:
        if event.kind != "span":
            stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.at))
            text = "Warning: " * (event.kind == "warning") + printable(event.message)
            click.echo(f"{stamp}  " + text.replace("\n", "\n" + " " * (len(stamp) + 2)))


def write_timeline(story: Story, path: str) -> None:
    """Phases and waits go on the first row; each kind of work, and of waiting for a lock, has its own."""
    marks = [event for event in story.events if event.kind in ("phase", "wait")]
    spans = [event for event in story.events if event.kind == "span"]
    last = Event(max((event.at + event.duration_s for event in story.events), default=0), "phase", "")
    bars = [("phases", event, after.at - event.at) for event, after in pairwise([*marks, last])]
    bars += [(event.message, event, event.duration_s) for event in spans]
    rows = {name: number for number, name in enumerate(dict.fromkeys(row for row, _, _ in bars), 1)}
    trace: list[dict[str, object]] = [
        {"name": event.message, "cat": event.kind, "ph": "X", "pid": 1, "tid": rows[row]}
        | {"ts": round(event.at * 1e6), "dur": round(seconds * 1e6)}
        for row, event, seconds in bars
    ]
    trace += [
        {"name": "thread_name", "ph": "M", "pid": 1, "tid": n, "args": {"name": row}}
        for row, n in rows.items()
    ]
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": trace}, file)
    inform(f"Wrote {path}. Open it in chrome://tracing or Perfetto.")
