import pytest

from tests.kube import kube
from tests.skyhop_cli import Skyhop

__all__ = ["kube"]


@pytest.fixture
def sky(tmp_path):
    """The command, with a server of its own. Whatever it launched is removed afterwards."""
    command = Skyhop(tmp_path)
    yield command
    command.clean_up()


@pytest.fixture
def sky_k8s(kube, tmp_path):
    """As `sky`, in a fresh namespace of the lab, whose default image is Debian."""
    command = Skyhop(tmp_path, KUBECONFIG=str(kube.kubeconfig))
    command.configure(kubernetes={"default_image": "lab/debian:1", "default_gpu_image": "lab/debian:1"})
    yield command
    command.clean_up()
