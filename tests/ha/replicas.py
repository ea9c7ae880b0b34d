"""Replicas of one server on this machine, each with a command line that talks to it alone."""

import copy
import json
import os
import signal
import subprocess
from contextlib import suppress
from http.client import HTTPConnection, HTTPException

from skyhop.wire.home import Home
from tests.ports import free_port
from tests.skyhop_cli import Skyhop
from tests.waiting import until

TOKEN = "sky_" + "t" * 40


def fetch(host, port, path, token=None, timeout=30):
    """The status and the text. The status is 0 if no answer came."""
    connection = HTTPConnection(host, port, timeout=timeout)
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    except (OSError, HTTPException) as error:
        return 0, str(error)
    finally:
        connection.close()


def role(host, port):
    status, text = fetch(host, port, "/api/v1/ready", timeout=2)
    return json.loads(text)["role"] if status == 200 else None


class Replica:
    def __init__(self, sky, name):
        self.sky, self.port, self.run = copy.copy(sky), free_port(), sky.cwd.parent / name
        self.sky.env = sky.env | {"SKYHOP_RUN_DIR": str(self.run)}
        flags = ("--deploy", "--foreground", "--host", "127.0.0.1", "--port", self.port)
        with open(f"{self.run}.out", "ab") as out:
            self.process = self.sky.start("api", "start", *flags, stdout=out, stderr=subprocess.STDOUT)

    def get(self, path, token=None):
        return fetch("127.0.0.1", self.port, path, token)

    def role(self):
        return role("127.0.0.1", self.port)

    def log(self):
        return self.run.with_suffix(".out").read_text()

    def signal_all(self, number):
        """As when its machine freezes, thaws or dies."""
        pid = self.process.pid
        with open(f"/proc/{pid}/task/{pid}/children") as children:
            for each in (*map(int, children.read().split()), pid):
                with suppress(ProcessLookupError):
                    os.kill(each, number)

    def close(self):
        if self.process.poll() is None:
            self.signal_all(signal.SIGCONT)
            self.process.terminate()
            self.process.wait()


class Pair:
    def __init__(self, folder, url):
        self.sky = Skyhop(folder, SKYHOP_DB_URL=url, SKYHOP_ADMIN_TOKEN=TOKEN)
        self.home = Home(self.sky.home.path)
        self.all = [Replica(self.sky, name) for name in "ab"]

    def settled(self):
        """The leader and the follower."""

        def by_role():
            assert all(each.process.poll() is None for each in self.all), [each.log() for each in self.all]
            roles = {each.role(): each for each in self.all}
            return roles.keys() == {"leader", "follower"} and (roles["leader"], roles["follower"])

        return until(by_role, interval=0.1)

    def replace(self, replica):
        replica.close()
        self.all[self.all.index(replica)] = Replica(self.sky, replica.run.name)

    def close(self):
        for each in self.all:
            each.close()
