import asyncio

import pytest

from skyhop.providers.kubernetes.client import api
from skyhop.providers.kubernetes.client.informer import Informer
from tests.providers.kubernetes.plans import plan_for

pytestmark = pytest.mark.lab


async def test_the_rest_of_a_long_list_is_put_off_but_not_lost(bench, kube, monkeypatch):
    def make(name):
        kube.apply(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"a": "b"}}}
        )

    for name in "abc":
        make(name)
    connection, _ = bench.provider._connect(await plan_for(bench, kube.access()))
    monkeypatch.setattr(api, "PAGE_SIZE", 2)
    changes = asyncio.Queue()
    informer = Informer(
        connection.api,
        f"/api/v1/namespaces/{kube.name}/configmaps",
        {"labelSelector": "a=b"},
        transform=lambda item: item,
        on_change=lambda item, present: changes.put_nowait((item["metadata"]["name"], present)),
        defer_pages_s=0.5,
    )
    running = asyncio.create_task(informer.run())
    try:
        assert [await changes.get() for _ in "ab"] == [("a", True), ("b", True)]
        assert changes.empty()
        make("d")
        assert {await changes.get() for _ in "cd"} == {("c", True), ("d", True)}
    finally:
        running.cancel()
