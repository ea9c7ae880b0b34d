import os
import sys

import pytest

from skyhop.placement.plan import Access
from skyhop.providers.contract import ProviderContract, Subject
from skyhop.providers.kubernetes import KubernetesProvider
from skyhop.providers.local import LocalProvider
from tests.kube import kube  # noqa: F401
from tests.ports import free_port

_ECHO = """
import socket, sys
peer, _ = socket.create_server(("127.0.0.1", int(sys.argv[1]))).accept()
while data := peer.recv(65536):
    peer.sendall(data)
"""


def _python_echo():
    port = free_port()
    return [sys.executable, "-c", _ECHO, str(port)], port


class TestLocal(ProviderContract):
    @pytest.fixture
    def subject(self, tmp_path):
        access = Access({"PATH": os.environ["PATH"], "HOME": str(tmp_path)})
        return Subject(LocalProvider, access, echo_server=_python_echo)


@pytest.mark.lab
class TestKubernetes(ProviderContract):
    test_a_stopped_node_keeps_its_disk = None  # a pod cannot stop

    @pytest.fixture
    def subject(self, kube):  # noqa: F811
        echo = ["nc", "-l", "-p", "7000", "-e", "cat"], 7000
        return Subject(KubernetesProvider, kube.access(), echo_server=lambda: echo)
