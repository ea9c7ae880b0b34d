"""Ctrl-C prints no traceback, wherever in a command it lands."""

import signal
import subprocess
import sys

import pytest

COMMAND = """
import signal, sys

def interrupt(*_):
    signal.raise_signal(signal.SIGINT)

def at_import(module, act=interrupt):
    sys.addaudithook(lambda event, args: event == "import" and args[0] == module and act())

class Finalized:
    __del__ = interrupt

def fail_as_an_extension_module_does():
    try:
        interrupt()
    except KeyboardInterrupt:
        raise ImportError("initialization failed")

def twice():
    try:
        interrupt()
    finally:
        interrupt()

{moment}
from skyhop.__main__ import main
main()
"""


def run(moment, tmp_path):
    argv = [sys.executable, "-c", COMMAND.format(moment=moment), "schema", "task"]
    return subprocess.run(argv, env={"HOME": str(tmp_path)}, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "moment",
    [
        "at_import('click')",
        "at_import('msgspec')",
        "at_import('msgspec', Finalized)",
        "at_import('msgspec', fail_as_an_extension_module_does)",
        "at_import('msgspec', twice)",
        "import atexit; atexit.register(interrupt)",
    ],
)
def test_ctrl_c_ends_the_command_quietly(moment, tmp_path):
    result = run(moment, tmp_path)
    assert result.returncode in (1, -signal.SIGINT)
    assert result.stderr.strip() in ("", "Aborted!")


def test_a_command_that_was_started_deaf_to_ctrl_c_stays_so(tmp_path):
    result = run("signal.signal(signal.SIGINT, signal.SIG_IGN); at_import('msgspec')", tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
