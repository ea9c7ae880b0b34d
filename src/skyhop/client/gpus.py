"""Listing and labelling accelerators."""

from __future__ import annotations

import sys
from typing import TextIO

import msgspec

from skyhop.client.caller import caller
from skyhop.client.console import printable
from skyhop.client.requests import RequestId, run_now
from skyhop.client.retries import ConnectionLost, Retries
from skyhop.client.transport import Transport, url
from skyhop.wire.gpus import Inventory, LabelCall, LabelLine, ListCall


def ls(
    accelerator: str | None = None, infra: str | None = None, all_regions: bool = False
) -> RequestId[Inventory]:
    """List the accelerators of every place, or of `infra`, and how many are free.

    `accelerator` is written as in a task, such as `H100:8`, and keeps only the nodes that could hold it. A
    cloud's machines come with their prices, in the cheapest region or in `all_regions`. A place that does not
    answer is marked UNKNOWN.
    """
    call = ListCall(caller(), accelerator, infra, all_regions)
    return run_now(lambda: Transport().call("POST", url("accelerators"), call, reply=Inventory))


def label(context: str | None = None, cleanup: bool = False, output_stream: TextIO | None = None) -> None:
    """Label the Kubernetes nodes whose GPUs have no name, with progress on `output_stream` (stdout).

    With `cleanup`, only remove the pods that an interrupted run left behind.
    """
    call, retries = msgspec.json.encode(LabelCall(caller(), context, cleanup)), Retries()
    while True:
        try:
            with Transport().open("POST", url("accelerators", "label"), call) as body:
                while not (line := msgspec.json.decode(body.line(), type=LabelLine)).done:
                    retries.progressed()
                    if line.text:
                        print(printable(line.text), file=output_stream or sys.stdout, flush=True)
            if line.failure:
                raise line.failure.error()
            return
        except ConnectionLost as error:
            retries.pause(error)
