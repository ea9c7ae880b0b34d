"""The files and flags that people type, damaged: each is read, or refused with an error that names it."""

import asyncio
import os
import struct

import pytest
import yaml

from skyhop.client.files.ignore import Repository
from skyhop.client.files.patterns import Patterns
from skyhop.client.forwarding import parse_ports
from skyhop.credentials.buckets import find_login
from skyhop.placement.plan import Access
from skyhop.providers import logins
from skyhop.providers.kubernetes.client import kubeconfig
from skyhop.providers.prices import catalog
from skyhop.providers.remote import openssh
from skyhop.providers.remote.destination import SshDestination
from skyhop.providers.slurm import login_node
from skyhop.spec.config import file_layer, flag_layer
from skyhop.spec.errors import SkyhopError
from skyhop.spec.schema import json_schema
from skyhop.spec.ssh_pools import load_pools
from skyhop.spec.task import loads_dag, parse_task
from skyhop.spec.text_files import read_env_file
from skyhop.spec.volume import load_volume
from skyhop.store import pg_connect
from tests.fuzz.junk import ROUNDS, WORDS, mangled, roughly, spoiled, tally

KUBECONFIG = b"""\
current-context: c
contexts: [{name: c, context: {cluster: k, user: u, namespace: n}}]
clusters:
- name: k
  cluster: {server: "https://[::1]:6443", certificate-authority: ca.crt, proxy-url: "socks5://u:p@h:1080"}
users: [{name: u, user: {token: t, exec: {apiVersion: v1, command: ./login, args: [a],
  env: [{name: A, value: b}]}}}]
"""
SSH_CONFIG = b"""\
Host a b*
  HostName %h.example
  Port 2222
  User u
  IdentityFile ~/.ssh/%r
  ProxyJump j@[::1]:22,other
  ConnectTimeout 5
"""
CATALOG = b"""\
instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size
g6,us-east-1,0.8,4,16,1,L4,24,False,100
g6,us-east-1,0.3,4,16,1,L4,24,True,
"""


def _text(path):
    return path.read_bytes().decode(errors="surrogateescape")


def _resolve(path):
    kubeconfig._merge.cache_clear()  # these edits are quicker than the clock
    return kubeconfig.resolve({"KUBECONFIG": str(path)}, "c")


def _beside(path, **env):
    return Access({name: str(path.parents[up]) for name, up in env.items()})


YAML_FILES = {
    "config": (
        b"allowed_clouds: [k8s, aws]\nkubernetes:\n  provision_timeout: 10\n  pod_config:\n    spec:\n"
        b"      containers: [{name: a, env: [{name: A, value: b}]}]\nworkspaces: {w: {private: true}}\n",
        lambda path: file_layer(str(path)),
    ),
    "service": (
        b"service:\n  ports: 80\n  readiness_probe: {path: /, post_data: '[1]', headers: {A: b}}\n"
        b"  replica_policy: {min_replicas: 1, max_replicas: 3, target_qps_per_replica: 2.5}\nrun: a\n",
        lambda path: loads_dag(_text(path), check_paths=None),
    ),
    "pool": (
        b"pool: {min_workers: 1, max_workers: 3, upscale_delay_seconds: 5}\nvolumes: {/v: {size: 1Gi}}\n",
        lambda path: loads_dag(_text(path), check_paths=None),
    ),
    "volume": (
        b"name: v\ntype: k8s-pvc\ninfra: k8s/c\nsize: 10Gi\nlabels: {a: b}\nconfig: {namespace: n}\n",
        load_volume,
    ),
    "ssh_node_pools": (
        b"p:\n  user: u\n  password: 0123\n  hosts:\n  - u@a:22\n  - {ip: '::1', port: 2}\n",
        lambda path: load_pools(str(path)),
    ),
    "kubeconfig": (KUBECONFIG, _resolve),
}
FILES = YAML_FILES | {
    "env": (b"# c\nexport A=1\nB=\"x\\n${A}\" # d\nC='${B:-e}'\n", read_env_file),
    "credentials": (b"[default]\nkey = a\n  b\n# c\n[profile x]\nregion: r\n", logins.read_ini),
    ".aws/credentials": (
        b"[default]\naws_access_key_id = a\naws_secret_access_key = b\ns3 =\n  endpoint_url = http://h\n",
        lambda path: find_login(_beside(path, HOME=1).env, {}, "s3"),
    ),
    ".slurm/config": (SSH_CONFIG, lambda path: login_node.configured_hosts(_beside(path, HOME=1))),
    "ssh_config": (
        SSH_CONFIG,
        lambda path: openssh.route(SshDestination("a", config_files=(str(path),), home=str(path.parent))),
    ),
    "aws.csv": (CATALOG, lambda path: asyncio.run(catalog(_beside(path, GPUHUNT_CATALOG_DIR=0), "aws"))),
}


def _reader(path, read):
    path.parent.mkdir(exist_ok=True)

    def write_and_read(data):
        path.write_bytes(data)
        read(path)

    return write_and_read


@pytest.mark.parametrize("name", FILES)
def test_a_files_text(dice, tmp_path, name):
    sample, read = FILES[name]
    (read := _reader(tmp_path / name, read))(sample)
    assert tally(ROUNDS // 5, lambda: mangled(dice, sample), read, (SkyhopError, logins.NoLogin))


@pytest.mark.parametrize("name", YAML_FILES)
def test_a_files_values(dice, tmp_path, name):
    data, read = yaml.safe_load(YAML_FILES[name][0]), _reader(tmp_path / name, YAML_FILES[name][1])
    assert tally(
        ROUNDS // 10, lambda: yaml.safe_dump(spoiled(dice, data), sort_keys=False).encode(), read, SkyhopError
    )


@pytest.mark.parametrize("key", ["service", "pool", "resources", "file_mounts", "volumes"])
def test_a_section_of_a_task(dice, key):
    schema = json_schema("task")["properties"][key]

    def make():
        entry = schema.get("additionalProperties")
        return {key: {"/a": roughly(dice, entry)} if entry else roughly(dice, schema)}

    assert tally(ROUNDS // 2, make, parse_task, SkyhopError)


@pytest.mark.parametrize(
    ("sample", "read"),
    [
        (b"kubernetes.pod_config.spec={a: [1]}", lambda text: flag_layer([text])),
        (b"8080:80", parse_ports),
        (b"postgresql+psycopg://u:p%40@h:5432/d?sslmode=require", pg_connect.parse),
    ],
    ids=["config", "ports", "database"],
)
def test_a_flag(dice, sample, read):
    def make():  # as an argument can be
        return os.fsdecode(mangled(dice, sample).replace(b"\0", b""))

    assert tally(ROUNDS // 2, make, read, SkyhopError)


def test_ignore_rules(dice):
    sample = b"*.py[cod]\n!/a/**/b?\n[[:digit:]a-c]*/\n\\#x\\ \n**/[!^]]\n"

    def read(data):
        patterns = Patterns(data, loose=dice.random() < 0.5)
        for name in (b"a.pyc", b"b1", dice.choice(WORDS).encode(errors="replace")):
            assert patterns.ignores(b"a/" + name, name, dice.random() < 0.5) in (None, True, False)

    assert tally(ROUNDS // 4, lambda: mangled(dice, sample), read)


@pytest.mark.parametrize("version", [2, 4])
def test_a_repositorys_index(dice, tmp_path, version):
    entry = bytes(62) + (b"a/b\0" + bytes(6) if version == 2 else b"\0a/b\0")
    sample = struct.pack("!4sII", b"DIRC", version, 1) + entry + b"link" + bytes(24)
    found = []
    read = _reader(tmp_path / "index", lambda _: found.append(Repository(bytes(tmp_path)).tracked))
    read(sample)
    assert tally(ROUNDS // 5, lambda: mangled(dice, sample), read) and found[0] == {b"a", b"a/b"}


def test_bucket_keys_are_found_with_any_line_ends(tmp_path):
    sample, read = FILES[".aws/credentials"]
    (path := tmp_path / ".aws/credentials").parent.mkdir()
    path.write_bytes(sample.replace(b"\n", b"\r"))
    assert read(path).keys == {"access_key_id": "a", "secret_access_key": "b"}


@pytest.mark.parametrize("location", [b"", b"us-east-1\0"])
def test_a_catalogs_row_needs_a_place(tmp_path, location):
    (path := tmp_path / "aws.csv").write_bytes(CATALOG.replace(b"us-east-1", location))
    with pytest.raises(SkyhopError, match="line 2: the location"):
        FILES["aws.csv"][1](path)
