"""A launched cluster, and the ways in which a user reaches it."""

import os
import select
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from skyhop.wire.home import Home
from tests.ports import free_port
from tests.skyhop_cli import Skyhop
from tests.waiting import until


def new_user(folder, **env):
    """With a state folder whose name needs quoting in a shell and in ssh's config."""
    sky = Skyhop(folder, **env)
    sky.home = Home(folder / "it's 100% mine")
    sky.env["SKYHOP_HOME"] = str(sky.home.path)
    return sky


def refresh(sky):
    code = "from skyhop.client import ssh_config; ssh_config.refresh()"
    subprocess.run([sys.executable, "-c", code], env=sky.env, check=True)


@dataclass
class Cluster:
    sky: Skyhop
    name: str

    @classmethod
    def launch(cls, sky, name, *arguments):
        sky.run("launch", "-y", "-c", name, *arguments)
        refresh(sky)
        return cls(sky, name)

    @classmethod
    def on_lab(cls, sky, name, image, pod=None):
        resources = {"infra": "k8s", "cpus": 0.05, "memory": 0.1, "image_id": f"docker:{image}"}
        config = {"config": {"kubernetes": {"pod_config": pod}}} if pod else {}
        return cls.launch(sky, name, sky.task(f"{name}.yaml", num_nodes=2, resources=resources, **config))

    def sh(self, command, node=0, **options):
        return self.sky.run("ssh", self.name, "--node", node, "--", command, **options).out

    def start(self, command, *flags, **options):
        return self.sky.start("ssh", self.name, *flags, "--", command, **options)

    def holds(self):
        """But for that of the shell which counts them."""
        return len(self.sh('ls "$SKYHOP_NODE_ROOT"/holds/ssh.*').splitlines()) - 1

    def wait_until_gone(self, *pids):
        living = f"for p in {' '.join(pids)}; do grep -sv ') Z ' /proc/$p/stat; done; :"
        until(lambda: not self.sh(living))

    def start_tool(self, tool, *arguments, **options):
        """OpenSSH's, or rsync, with neither skyhop nor its folder in the environment."""
        config = str(self.sky.user_home / ".ssh" / "config")
        argv = [tool, "-e", f"ssh -F {config}"] if tool == "rsync" else [tool, "-F", config]
        env = {"PATH": os.defpath, "HOME": str(self.sky.user_home)}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        return subprocess.Popen([*argv, *map(str, arguments)], env=env, cwd=self.sky.cwd, **pipes)

    def tool(self, *arguments, stdin=b"", code=0):
        with running(self.start_tool(*arguments)) as process:
            out, err = process.communicate(stdin, timeout=120)
        assert process.returncode == code, err
        return out, err

    @contextmanager
    def web_server(self):
        """Serves `hello` at /page, on the port that it gives."""
        port = free_port()
        serve = (
            f"{sys.executable} -m http.server -b 127.0.0.1 {port}"
            if self.name == "here"
            else f"httpd -f -p 127.0.0.1:{port}"
        )
        with running(self.start(f"mkdir -p www; cd www; echo hello >page; exec {serve} 2>/dev/null")):
            yield port


@contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def receive_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def fetch(port, preamble=lambda connection: None):
    """Whether the page came."""
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            preamble(connection)
            connection.sendall(b"GET /page HTTP/1.0\r\n\r\n")
            return receive_all(connection).endswith(b"hello\n")
    except OSError:
        return False


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 4096)
    return seen
