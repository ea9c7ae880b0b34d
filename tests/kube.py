"""A namespace of its own for each test on the lab, or on whatever cluster KUBECONFIG names.

Use the `kube` fixture, by importing it, or `Namespace.create` for a wider scope.
"""

import copy
import json
import os
import secrets
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest

from skyhop.placement.plan import Access
from tests.waiting import until


def _kubectl(*args, stdin=None, check=True):
    done = subprocess.run(["kubectl", *args], input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 or not check, f"kubectl {' '.join(args)}: {done.stderr}"
    return done.stdout


@cache
def _admin_config():
    assert os.environ.get("KUBECONFIG"), 'these tests need the lab: eval "$(lab/kube-lab up)"'
    return json.loads(_kubectl("config", "view", "--minify", "--flatten", "-o", "json"))


@dataclass
class Namespace:
    name: str
    folder: Path
    _outside: list[str] = field(default_factory=list)  # cluster-wide objects to remove

    @classmethod
    def create(cls, folder):
        namespace = cls(f"test-{secrets.token_hex(4)}", Path(folder))
        _admin_config()
        namespace.write_kubeconfig("kubeconfig")
        namespace.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace.name}}, verb="create"
        )
        return namespace

    def remove(self):
        self.kubectl("delete", "--wait=false", "--ignore-not-found", *self._outside)

    @property
    def kubeconfig(self):
        """An administrator's, whose current context has this namespace."""
        return self.folder / "kubeconfig"

    @property
    def context(self):
        return _admin_config()["current-context"]

    def config(self):
        """The content of `kubeconfig`, to change freely."""
        config = copy.deepcopy(_admin_config())
        config["contexts"][0]["context"]["namespace"] = self.name
        return config

    def write_kubeconfig(self, name, *, user=None, cluster=None, context=None):
        """`user` replaces the credentials, `cluster` patches the server's entry, `context` renames all."""
        config = self.config()
        if user is not None:
            config["users"][0]["user"] = user
        config["clusters"][0]["cluster"].update(cluster or {})
        if context:
            for kind in ("users", "clusters", "contexts"):
                config[kind][0]["name"] = context
            config["contexts"][0]["context"].update(cluster=context, user=context)
            config["current-context"] = context
        path = self.folder / name
        draft = path.with_name(f"{name}.part")
        draft.write_text(json.dumps(config))
        draft.chmod(0o600)
        return draft.replace(path)

    def token(self, account):
        return self.kubectl("create", "token", account).strip()

    def access(self, kubeconfig=None, **kubernetes):
        """For a provider. The keywords are the `kubernetes` section of the config."""
        env = {
            "KUBECONFIG": str(kubeconfig or self.kubeconfig),
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
        }
        return Access(env, {"kubernetes": {"default_image": "lab/busybox:1"} | kubernetes})

    def kubectl(self, *args, stdin=None, check=True):
        cache_dir = f"--cache-dir={self.folder.parent / 'kubectl-cache'}"
        return _kubectl(f"--kubeconfig={self.kubeconfig}", cache_dir, *args, stdin=stdin, check=check)

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "-o", "json"))

    def await_statuses(self):
        """A pod can be in use before its kubelet has reported on it."""
        unreported = ("get", "pods", "--field-selector=status.phase=Pending,spec.nodeName!=", "-o", "name")
        until(lambda: not self.kubectl(*unreported))

    def names(self, kinds="pods,services,ingresses,persistentvolumeclaims,secrets"):
        return self.kubectl("get", kinds, "-o", "name").split()

    def apply(self, *objects, verb="apply"):
        """Objects outside any namespace are removed with this one."""
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        answer = json.loads(self.kubectl(verb, "--validate=false", "-f", "-", "-o", "json", stdin=listed))
        for item in answer.get("items", [answer]):
            if "namespace" not in item["metadata"]:
                self._outside.append(f"{item['kind']}/{item['metadata']['name']}")

    def patch_status(self, kind, name, status):
        self.kubectl(
            "patch", kind, name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
        )


@pytest.fixture
def kube(tmp_path_factory):
    namespace = Namespace.create(tmp_path_factory.mktemp("kube"))
    yield namespace
    namespace.remove()
