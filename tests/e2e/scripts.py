"""What the tests' jobs run, and how their output is read."""

import re
import shlex
from pathlib import Path

from tests.waiting import until

LOCAL = {"infra": "local"}
SMALL = {"infra": "k8s", "cpus": 0.01, "memory": 0.05}
ON_LOCAL = ("--infra", "local")
ON_LAB = ("--infra", "k8s", "--cpus", 0.01, "--memory", 0.05)
FOREVER = "sleep 1000"
ODD = 'it\'s "q" $(echo no) `echo no` $HOME \\n\nzwölf 雪 !! %s *'


def wait_for(path):
    return f"until [ -e {shlex.quote(str(path))} ]; do sleep 0.05; done"


def said(result):
    """The lines that the job printed, without their prefixes."""
    return re.findall(r"^\([^()]*pid=\d+[^()]*\) (.*)$", result.out, re.MULTILINE)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def command_lines():
    return list(map(_command_line, Path("/proc").glob("[0-9]*")))


def _command_line(process):
    try:
        return (process / "cmdline").read_text(errors="replace")
    except OSError:
        return ""


def read_until(stream, text):
    seen = b""
    while text not in seen:
        chunk = stream.read1()
        assert chunk, f"the output ended without {text!r}: {seen!r}"
        seen += chunk
    return seen


class Flags:
    """Files through which a test and a job on this machine wait for each other."""

    def __init__(self, folder):
        self._folder = folder

    def __getitem__(self, name):
        return self._folder / f"flag-{name}"

    def gate(self, name="go"):
        """Shell text that waits for `open`."""
        return wait_for(self[name])

    def open(self, name="go"):
        self[name].touch()

    def read(self, name):
        """Waits for a job to write a line there."""
        until(lambda: self[name].exists() and self[name].read_text().endswith("\n"))
        return self[name].read_text().strip()
