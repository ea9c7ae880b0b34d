import pytest

from skyhop.spec.errors import InvalidSkyPilotConfigError
from skyhop.spec.ssh_pools import HostSpec, load_pools


@pytest.fixture
def load(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "pools.yaml").write_bytes(text.encode(encoding))
        return load_pools(str(tmp_path / "pools.yaml"))

    return read


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_host_falls_back_on_its_pool(load, encoding, newline):
    text = """
lab:
  user: alice
  identity_file: ~/key
  password: 0123
  hosts:
    - 10.0.0.1
    - {ip: box, user: bob, password: "no", port: 2200}
    - carol@[fd00::1]:2222
    - fd00::2
    - {user: nobody}
"""
    pools, warnings = load(text.replace("\n", newline), encoding)
    assert pools == {
        "lab": (
            HostSpec("10.0.0.1", None, "alice", "~/key", "0123"),
            HostSpec("box", 2200, "bob", "~/key", "no"),
            HostSpec("fd00::1", 2222, "carol", "~/key", "0123"),
            HostSpec("fd00::2", None, "alice", "~/key", "0123"),
        )
    }
    assert len(warnings) == 1 and "pools.yaml:11:7: lab.hosts[4]: This host has no `ip`" in warnings[0]
    assert "0123" not in repr(pools)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no pools"),
        ("hosts: [a]", "belongs under a pool's name"),
        ("- a", "Expected a map"),
        ("lab:", "Expected a map"),
        ("lab: {user: a}", "'hosts' is missing"),
        ("lab: {hosts: []}", "has no hosts"),
        ("lab: {hosts: a}", "square brackets"),
        ("lab: {hosts: [a, A]}", "in this pool twice"),
        ("lab: {hosts: [a]}\nlab: {hosts: [b]}", "pools.yaml:2:1"),
        ("lab: {hosts: ['a b']}", "not a host"),
        ("lab: {hosts: [-oProxyCommand=x]}", "not a host"),
        ("lab: {hosts: ['a:99999']}", "not a host"),
        ("lab: {hosts: ['me:hunter2@a']}", "not a host"),
        ("lab: {hosts: [a], user: 'a;b'}", "Give a user name"),
        ("lab: {hosts: [a], password: [hunter2]}", "password in quotes"),
        ("my/lab: {hosts: [a]}", "Name a pool"),
        (f"lab: {{hosts: {[f'h{n}' for n in range(1001)]}}}", "1,?000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_and_no_password_is(load, text, message):
    with pytest.raises(InvalidSkyPilotConfigError, match=message) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)


def test_the_commands_say_what_is_missing(sky):
    assert "ssh_node_pools.yaml: There is no such file. List" in sky.run("ssh", "up", code=1).err
    (sky.cwd / "pools.yaml").write_text("lab: {hosts: [127.0.0.1]}")
    assert "Did you mean 'lab'" in sky.run("ssh", "up", "-f", "pools.yaml", "--infra", "ssh/labs", code=1).err
    assert "No SSH pool named lab is up" in sky.run("ssh", "down", "--infra", "lab", code=1).err
    assert "--async is ignored" in sky.run("ssh", "down", "--async").err
