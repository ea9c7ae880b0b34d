"""Plugins as their authors first write them."""

import pytest

from skyhop.providers.registry import Providers, installed
from skyhop.spec.errors import NotSupportedError


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        module = tmp_path.name
        (tmp_path / f"{module}.py").write_text(source)
        (record := tmp_path / "mycloud-1.dist-info").mkdir()
        (record / "METADATA").write_text("Name: mycloud\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[skyhop.providers]\nmycloud = {module}:Mine\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("from skyhop.providers.vm import VMProvider\nclass Mine(VMProvider): pass", "missing_credentials"),
        ("class Mine(:", "SyntaxError"),
    ],
    ids=["unfinished", "unparsable"],
)
def test_a_broken_one_is_refused_and_stops_nothing_else(install, tmp_path, source, said):
    install(source)
    providers = Providers(installed(), "abc", tmp_path)
    assert not providers.is_rented("mycloud")
    with pytest.raises(NotSupportedError, match=said):
        providers["mycloud"]


def test_one_that_came_after_the_server_asks_for_a_restart(install, tmp_path):
    providers = Providers(installed(), "abc", tmp_path)
    install("")
    with pytest.raises(NotSupportedError, match="after the server started"):
        providers["mycloud"]
