import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from skyhop.providers.registry import Providers


def test_two_threads_that_ask_at_once_get_the_same_provider(tmp_path):
    both_building = threading.Barrier(2)

    def build(_):
        with suppress(threading.BrokenBarrierError):
            both_building.wait(0.1)
        return object()

    providers = Providers({"slow": build}, "test", tmp_path)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(providers.__getitem__, ["slow", "slow"])
    assert first is second
