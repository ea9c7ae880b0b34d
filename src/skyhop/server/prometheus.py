"""Every series of `/metrics`. Imported at the first scrape, since Prometheus's client is slow to load."""

from __future__ import annotations

import resource
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from skyhop._version import __version__
from skyhop.common.histogram import Histogram
from skyhop.server.context import ServerContext
from skyhop.server.metrics import CallMetrics
from skyhop.store import totals
from skyhop.store.totals import Totals
from skyhop.wire.jobs import ManagedJobStatus
from skyhop.wire.statuses import ClusterStatus


async def scrape(ctx: ServerContext, calls: CallMetrics) -> bytes:
    return generate_latest(Scrape(ctx, await ctx.deps.db.run(totals.count), calls))


@dataclass
class Scrape:
    """A Prometheus collector for one scrape."""

    ctx: ServerContext
    totals: Totals
    calls: CallMetrics

    def collect(self) -> Iterable[Metric]:
        return [*self._of_store(), *self._of_controllers(), *self._of_calls(), *self._of_process()]

    def _of_store(self) -> Iterator[Metric]:
        totals = self.totals
        clusters = {status.value: totals.clusters[status] for status in ClusterStatus}
        yield _gauges("skyhop_clusters", "Clusters, with those of jobs and services.", "status", clusters)
        jobs = {status.value: totals.managed_jobs[status] for status in ManagedJobStatus}
        yield _gauges("skyhop_managed_jobs", "Managed jobs on record.", "status", jobs)
        yield GaugeMetricFamily("skyhop_open_jobs", "Unfinished jobs.", totals.open_jobs)
        yield GaugeMetricFamily("skyhop_open_requests", "Unfinished requests.", totals.open_requests)
        yield GaugeMetricFamily(
            "skyhop_leader_epoch", "Rises with each takeover. It is 0 on SQLite.", totals.leader_epoch
        )

    def _of_controllers(self) -> Iterator[Metric]:
        label, controllers = "controller", self.ctx.controllers
        depths = {each.kind: each.queue_depth for each in controllers}
        yield _gauges("skyhop_controller_queue_depth", "Passes due or under way.", label, depths)
        times = {each.kind: each.pass_time for each in controllers}
        yield _histograms("skyhop_controller_pass_duration_seconds", "Time for a pass.", label, times)
        waits = {each.kind: each.database_wait for each in controllers}
        yield _histograms("skyhop_controller_database_wait_seconds", "Waits for a turn.", label, waits)

    def _of_calls(self) -> Iterator[Metric]:
        calls, labels = self.calls, ["method", "route", "status"]
        answered = CounterMetricFamily("skyhop_http_requests_total", "Calls answered.", labels=labels)
        for values, count in calls.answered.items():
            answered.add_metric(values, count)
        yield answered
        yield GaugeMetricFamily(
            "skyhop_http_requests_open", "Calls, streams and tunnels in progress.", calls.open
        )
        yield _histograms(
            "skyhop_http_request_duration_seconds",
            "From a call to the start of its reply.",
            "route",
            calls.times,
        )

    def _of_process(self) -> Iterator[Metric]:
        """Not by the client's own collector, which has nothing to say on macOS."""
        yield _gauges("skyhop_build_info", "The version.", "version", {__version__: 1})
        free = shutil.disk_usage(self.ctx.home.path).free
        yield GaugeMetricFamily("skyhop_state_free_bytes", "Room on the state folder's disk.", free)
        started_at = self.ctx.started_at
        yield GaugeMetricFamily("process_start_time_seconds", "When this process began to lead.", started_at)
        used = resource.getrusage(resource.RUSAGE_SELF)
        cpu_s = used.ru_utime + used.ru_stime
        yield CounterMetricFamily("process_cpu_seconds_total", "User and system time.", cpu_s)
        resident = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)  # the peak, for want of /proc
        with suppress(OSError):
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        yield GaugeMetricFamily("process_resident_memory_bytes", "Memory in use.", resident)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histograms(name: str, meaning: str, label: str, values: Mapping[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=[label])
    for key, histogram in values.items():
        family.add_metric([key], histogram.buckets(), histogram.sum_s)
    return family
