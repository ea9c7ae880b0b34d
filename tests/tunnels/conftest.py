"""One cluster of each kind serves all the tests here: `local`, and two on the lab."""

import pytest

from tests.kube import Namespace
from tests.tunnels.clusters import Cluster, new_user


@pytest.fixture(scope="package")
def local(tmp_path_factory):
    sky = new_user(tmp_path_factory.mktemp("local"))
    try:
        yield Cluster.launch(sky, "here", "--infra", "local", "--num-nodes", 2)
    finally:
        sky.clean_up()


@pytest.fixture(scope="package")
def lab_user(tmp_path_factory):
    namespace = Namespace.create(tmp_path_factory.mktemp("kube"))
    sky = new_user(tmp_path_factory.mktemp("lab"), KUBECONFIG=str(namespace.kubeconfig))
    sky.namespace = namespace
    try:
        yield sky
        sky.clean_up()
    finally:
        namespace.remove()


@pytest.fixture(scope="package")
def busybox(lab_user):
    """No bash, no scp, no home, and a user that the image has never heard of."""
    pod = {"spec": {"securityContext": {"runAsUser": 4321, "runAsGroup": 4321}}}
    return Cluster.on_lab(lab_user, "bare", "lab/busybox:1", pod)


@pytest.fixture(scope="package")
def sshd(lab_user):
    return Cluster.on_lab(lab_user, "full", "lab/sshd:1")


@pytest.fixture(params=["local", pytest.param("busybox", marks=pytest.mark.lab)])
def cluster(request):
    return request.getfixturevalue(request.param)
