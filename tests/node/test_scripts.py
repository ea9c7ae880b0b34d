"""A job's script ends as it does under `bash FILE`, and has what .bashrc defines."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from skyhop.node.driver import Assignment
from skyhop.node.journal import job_key
from tests.node.test_supervisor import Node

GUARDS = 'case $- in *i*) ;; *) return;; esac\n[ -z "$PS1" ] && return\n'
SCRIPTS = {
    "nounset": 'set -u\necho "on $DATASET"\necho AFTER',
    "required": ': "${TOKEN:?must be set}"\necho AFTER',
    "required in a function": "f() { : ${1:?}; }\nf\necho AFTER",
    "syntax": "echo before\nif then\necho AFTER",
    "open quote": "echo before\necho 'AFTER",
    "syntax in eval": "eval 'if then'\necho $?",
    "arithmetic": "echo $((1 / 0))\necho AFTER $?",
    "arithmetic last": "echo $((1 +))",
    "substitution": "echo ${a b}; echo same line\necho AFTER $?",
    "readonly": "readonly A=1\nA=2; echo same line\necho AFTER $?",
    "failed exec": "exec /no/such/program\necho AFTER",
    "exec": "exec sh -c 'exit 5'",
    "exec redirects": "exec 3>&1 >/dev/null\necho hidden; echo shown >&3",
    "missing source": "source /no/such/file\necho AFTER $?",
    "posix source": "set -o posix\n. /no/such/file\necho AFTER",
    "posix readonly": "set -o posix\nreadonly A=1\nA=2\necho AFTER",
    "errexit": "set -e\nfalse\necho AFTER",
    "pipefail": "set -eo pipefail\nfalse | true\necho AFTER",
    "failglob": "shopt -s failglob\necho /no/such/*\necho AFTER $?",
    "noexec": "set -n\necho AFTER",
    "exit trap": "trap 'echo bye $?' EXIT\nexit 3",
    "exit trap's code": "trap 'exit 9' EXIT\nset -u\necho $NOPE",
    "err trap": "trap 'echo failed at $LINENO' ERR\nfalse\ntrue",
    "term trap": "trap 'echo heard' TERM\nkill -TERM $$\necho AFTER",
    "no traps": "trap -p",
    "term": "trap 'echo bye' EXIT\nkill -TERM $$\necho AFTER",
    "term by default": "trap - TERM\nkill -TERM $$\necho AFTER",
    "watchdog": "mkfifo never; sh -c 'kill $PPID; exec cat never'\necho AFTER",
    "int": "kill -INT $$\necho AFTER",
    "quit": "kill -QUIT $$\necho AFTER",
    "hup": "kill -HUP $$\necho AFTER",
    "pipe": "yes | head -1; echo ${PIPESTATUS[@]}",
    "dispositions": "! [ -d /proc/self ] || grep -E 'Sig(Ign|Blk)' /proc/self/status",
    "return": "return 4\necho AFTER $?",
    "break": "break\necho AFTER $?",
    "exit wraps": "exit 257",
    "exit with a word": "exit no\necho AFTER",
    "not found": "no-such-command",
    "last command": "true\n(exit 42)",
    "only a comment": "# nothing",
    "history": 'echo "hi!!" !x a!b\n^a^b',
    "names": 'echo $0 $# "$*" ${BASH_SOURCE[@]} ${FUNCNAME[@]} $LINENO $? $BASH_SUBSHELL $OPTIND',
    "main": 'if [[ "${BASH_SOURCE[0]}" == "$0" ]]; then echo main; fi; (return 2>/dev/null) || echo run',
    "flags": 'echo $- "${PS1-none}" "${BASH_ENV-none}"; set -o; printf %q "$IFS"',
    "own alias": "alias hi='echo hi'\nhi",
    "leftovers": "compgen -v skyhop_; compgen -A function; type -t exec exit",
    "stdin": 'read -r line; echo $? "$line"\ncat\necho AFTER',
    "background": "(exit 3) & wait $!; echo $?; true & wait",
    "killed child": "sh -c 'kill -9 $$' 2>/dev/null & wait $! 2>/dev/null; echo $?",
    "here-documents": "cat <<E\n$((1 + 1)) !x\nE\ncat <<'E'\n$HOME\nE\ncat <<E\nnever closed",
    "xtrace": "set -x\necho traced",
    "carriage returns": "set -e\r\necho a\r\n",
}


class Runner:
    def __init__(self, folder):
        self.node, self._count = Node(folder, "sh"), 0

    def run(self, script, bashrc=GUARDS, env=None):
        (self.node.folder / ".bashrc").write_text(bashrc)
        self._count += 1
        key = job_key(self._count)
        self.file = self.node.root / "jobs" / key / "run.sh"
        self.node.do(self.node.driver.submit(Assignment(key, key, {"run": script}, env or {})))
        assert self.node.ending(self._count) == "exit"
        return self.node.part(self._count).code, self.node.output(self._count)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    runner = Runner(tmp_path_factory.mktemp("scripts"))
    yield runner
    runner.node.close()


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_ends_as_under_bash(runner, tmp_path, script):
    # The machine's own /etc/bash.bashrc may define some.
    got = runner.run(script, GUARDS + "unalias -a; unset -f command_not_found_handle")
    with open(tmp_path / "output", "w") as output:
        plain = subprocess.Popen(
            ["env", "--default-signal", "bash", runner.file],
            env={"PATH": os.environ["PATH"]},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    code = plain.wait()
    with suppress(ProcessLookupError):
        os.killpg(plain.pid, 9)
    assert got == (code if code >= 0 else 128 - code, (tmp_path / "output").read_text())


@pytest.mark.parametrize(
    ("bashrc", "script", "output"),
    [
        ("alias hi='echo \"it'\\''s\"'", "hi there", "it's there"),
        ("PLAIN=$'a \"b\"\\n$c'", 'echo "$PLAIN"; printenv PLAIN || :', 'a "b"\n$c'),
        ("A=(x 'y z'); declare -i N=1", 'N+=1; echo "${A[1]}" $N', "y z 2"),
        ("export A=(x y); declare -ra B=(z)", "echo ${A[1]} $B", "y z"),
        ("module() { export LOADED=$2; }", "module load cuda; printenv LOADED", "cuda"),
        ("f() { echo f; }; export -f f", "bash -c f", "f"),
        ("f() { cat <<E\n$1\nE\n}", "f doc", "doc"),
        ("shopt -s extglob\nf() { case a in @(b) | a) echo yes;; esac; }\nshopt -u extglob", "f", "yes"),
        ("alias echo='echo once'\nf() { echo; }", "f", "once"),
        ("shopt -s nullglob", "echo a /no/such/*", "a"),
        ("umask 027; ulimit -Sn 321", "umask; ulimit -n", "0027\n321"),
        ("export BASH_ENV=/lmod/init", "printenv BASH_ENV", "/lmod/init"),
        ("export POSIXLY_CORRECT=1; f() { echo f; }", "f; printenv POSIXLY_CORRECT", "f\n1"),
        ('cd() { builtin cd "$@" && MOVED=yes; }; IFS=:', "echo $MOVED ${PWD##*/}", "yes sky_workdir"),
        ("echo hello", "echo ran", "hello\nran"),
        ("set -e\nfalse\nA=kept", "false\necho $A", "kept"),
        ("set -aufC -o pipefail", "echo $- $NOPE", "hB"),
        ("trap 'echo bye' EXIT; trap 'echo error' ERR", "false\necho ran", "ran"),
        ("(exit 3); A=$?", "echo $A", "3"),
        ("exec sh", "echo ran", "ran"),
        ("{ builtin exec sh; command exec sh; } 2>/dev/null", "echo ran", "ran"),
        ("return 1", "echo ran", "ran"),
    ],
)
def test_a_script_has_what_bashrc_defines(runner, bashrc, script, output):
    assert runner.run(script, GUARDS + bashrc) == (0, f"{output}\n")


def test_debians_bashrc_is_read_past_its_guard(runner):
    bashrc = Path("/etc/skel/.bashrc").read_text() + "\nconda() { echo $1d $2; }\n"
    assert runner.run("conda activate ml; set -u; : $NOPE\necho AFTER", bashrc) == (
        1,
        f"activated ml\n{runner.file}: line 1: NOPE: unbound variable\n",
    )


def test_a_bash_that_reads_bash_env_before_it_names_the_script(runner, tmp_path):
    """As those before 5.2 do. To run this whole file under another bash, put that first on PATH."""
    older = tmp_path / "bash"
    older.write_text('#!/bin/sh\nexec bash -c ". $1"\n')
    older.chmod(0o755)
    assert runner.run("echo $A", f"A=kept; skyhop_bash={older}") == (0, "kept\n")


@pytest.mark.parametrize(
    "read", ["source {0}/.bashrc", 'cd {0}&&. "./.bashrc"', "true && source {0}/.profile"]
)
def test_a_script_reads_what_it_added_to_bashrc(runner, read):
    folder = runner.node.folder
    (folder / ".profile").write_text(f". {folder}/.bashrc")
    (folder / "added").write_text("\n: $UNSET; false; exec true; declare NEW=yes; return\nNEW=no")
    (folder / "other").write_text('declare -a OTHER=("$@"); return 3')
    script = f"""set -eu
        cat {folder}/added >>{folder}/.bashrc
        {read.format(folder)}
        source {folder}/other a b || echo $? ${{OTHER[1]}} $NEW $-
        exec sh -c 'exit 5'"""
    assert runner.run(script, GUARDS + Path("/etc/skel/.bashrc").read_text()) == (5, "3 b yes ehuB\n")


def test_the_tasks_variables_are_not_in_the_saved_state(runner, tmp_path):
    spy = tmp_path / "bash"
    spy.write_text(f'#!/bin/sh\ncp "$skyhop_state" {tmp_path}/state\nexec bash "$@"\n')
    spy.chmod(0o755)
    env = {"TOKEN": "hunter2", "BASH": "none", **{f"PORT_{number}": "hunter2" for number in range(2000)}}
    bashrc = f"TOKEN=rc PLAIN=kept skyhop_bash={spy}"
    assert runner.run("echo $TOKEN $PORT_1999", bashrc, env) == (0, "hunter2 hunter2\n")
    assert "kept" in (tmp_path / "state").read_text() and "hunter2" not in (tmp_path / "state").read_text()


def test_the_tasks_variables_win_over_bashrc(runner):
    assert runner.run("echo $A $B", "A=rc; export B=rc", {"A": "task", "B": "task"}) == (0, "task task\n")


@pytest.mark.parametrize(
    "bashrc",
    [
        "exit",
        "builtin exit 0",
        "trap : EXIT; exit 0",
        "trap - EXIT; builtin exit 0",
        "enable exec; builtin exec true",
    ],
)
def test_a_bashrc_that_ends_the_shell_fails_the_job(runner, bashrc):
    code, output = runner.run("echo AFTER", bashrc)
    assert code == 1 and ".bashrc ended the shell" in output and "AFTER" not in output


@pytest.mark.parametrize("shell", ["dash", pytest.param("busybox", marks=pytest.mark.lab)])
def test_without_bash_a_script_ends_as_under_sh(tmp_path, shell):
    node = Node(tmp_path, shell)
    # The supervisor also looks in /usr/bin, so this sh hides that from a job.
    (tmp_path / "real").mkdir()
    (tmp_path / "bin/sh").rename(tmp_path / "real/sh")
    (tmp_path / "bin/sh").write_text(f'#!/bin/sh\nPATH=/nowhere exec {tmp_path}/real/sh "$@"\n')
    (tmp_path / "bin/sh").chmod(0o755)
    try:
        (tmp_path / ".bashrc").write_text("set -e\nhi() { echo hi; }\nexec true\n")
        node.submit(1, 'false; hi "$BASH_VERSION"; : ${TOKEN:?}\necho AFTER')
        assert (node.ending(1), node.part(1).code) == ("exit", 2)
        assert node.output(1).startswith("hi\n") and "AFTER" not in node.output(1)
        (tmp_path / ".bashrc").write_text("trap : EXIT; exit 0\n")
        node.submit(2, "true")
        assert (node.ending(2), node.part(2).code) == ("exit", 1)
    finally:
        node.close()
