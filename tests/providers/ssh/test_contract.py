import pytest

from skyhop.providers.contract import ProviderContract
from tests.providers.ssh.subjects import pool_subject

pytestmark = pytest.mark.lab


class TestProcesses(ProviderContract):
    @pytest.fixture
    def subject(self, hosts, tmp_path):
        return pool_subject(tmp_path, 1, 2)


class TestDocker(ProviderContract):
    @pytest.fixture
    def subject(self, hosts, tmp_path):
        return pool_subject(tmp_path, 3, image="docker:lab/nonroot:1")

    # These need two hosts, and one has Docker.
    test_preparing_and_rendering_create_nothing = None
    test_ensure_makes_only_what_is_missing = None
