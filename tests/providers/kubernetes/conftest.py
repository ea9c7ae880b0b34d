import asyncio
import inspect
from contextlib import AsyncExitStack

import pytest

from skyhop.providers.contract import Bench, Subject
from skyhop.providers.kubernetes import KubernetesProvider
from tests.kube import kube  # noqa: F401
from tests.providers.kubernetes.stand_ins import ApiServer


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs `async def` tests, with the fixtures that live in an event loop opened around them."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None

    async def main():
        async with AsyncExitStack() as stack:
            values = pyfuncitem.funcargs
            if "server" in values:
                await stack.enter_async_context(values["server"])
            for bench in (value for value in values.values() if isinstance(value, Bench)):
                stack.push_async_callback(bench.close, remove=False)  # the namespace takes the rest along
            await pyfuncitem.obj(
                **{name: values[name] for name in inspect.signature(pyfuncitem.obj).parameters}
            )

    asyncio.run(main())
    return True


@pytest.fixture
def bench(kube, tmp_path):  # noqa: F811
    return Bench(Subject(KubernetesProvider, kube.access()), tmp_path)


@pytest.fixture
def server(tmp_path):
    return ApiServer(tmp_path)


@pytest.fixture
def mocked(server, tmp_path):
    return Bench(Subject(KubernetesProvider, server.access()), tmp_path)
