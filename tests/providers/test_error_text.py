"""Errors in the words of the API server, container engines, Slurm and login shells."""

import time
from urllib.parse import quote

import pytest

from skyhop.node.boot import script
from skyhop.providers.error_text import extract_cause

NODE_IS_DOWN = (
    "Internal error occurred: error sending request: Post "
    f'"https://10.0.0.7:10250/exec/ns/dev-head/skyhop?command=sh&command=-c&command={quote(script("session.sh"))}'
    '&error=1&input=1&output=1": dial tcp 10.0.0.7:10250: connect: no route to host'
)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (NODE_IS_DOWN, "dial tcp 10.0.0.7:10250: connect: no route to host"),
        (
            "error sending request: Post http://10.0.0.7:10250/exec?command=%5B%22sh%22%5D: EOF",
            "EOF",
        ),
        (
            "rpc error: code = Unknown desc = failed to authorize: unexpected status from GET request to "
            "https://ghcr.io/token?scope=repository%3Aa%2Fb%3Apull&service=ghcr.io 403 Forbidden",
            "failed to authorize: unexpected status from GET request to https://ghcr.io/token 403 Forbidden",
        ),
        (
            b'Error response from daemon: Get "https://registry-1.docker.io/v2/": net/http: timeout\n',
            'Get "https://registry-1.docker.io/v2/": net/http: timeout',
        ),
        (
            'error parsing HTTP 429 response body: {"errors":[{"code":"TOOMANYREQUESTS",\n'
            '"message":"You have reached your pull rate limit."}]}',
            "error parsing HTTP 429 response body: You have reached your pull rate limit",
        ),
        ('cannot patch {"spec":{"containers":[{"name":"a"', "cannot patch"),
        (
            "<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n<body><hr>nginx</body>\r\n</html>\r\n",
            "502 Bad Gateway",
        ),
        ('you must provide labels: {"owner", "team"}', 'you must provide labels: {"owner", "team"}'),
        ("untolerated taint {a: b}", "untolerated taint {a: b}"),
        (
            "srun: error: Task launch for StepId=7.1 failed on node n2: Communication connection failure\n"
            * 40
            + "srun: Job step aborted\n",
            "Task launch for StepId=7.1 failed on node n2: Communication connection failure Job step aborted",
        ),
        (
            "fatal: unrecognized command 'exec /bin/sh -c '" + "eval x; " * 300,
            "fatal: unrecognized command 'exec /bin/sh -c",
        ),
        (
            'Traceback (most recent call last):\n  File "/usr/bin/aws", line 19, in <module>\n'
            "    import awscli\nModuleNotFoundError: No module named 'awscli'\n",
            "ModuleNotFoundError: No module named 'awscli'",
        ),
        (b"\x1b[31mFATAL:\x1b[0m   no space left\xff.\n", "FATAL: no space left\ufffd"),
        ("", ""),
    ],
    ids=range(14),
)
def test_only_the_cause_is_left(output, cause):
    assert extract_cause(output) == cause


def test_pages_of_output_give_their_last_lines():
    cause = extract_cause("".join(f"notice {n}\n" for n in range(500)) + "Disk quota exceeded\n")
    assert cause.endswith("Disk quota exceeded") and len(cause) < 100


def test_a_long_line_keeps_both_ends():
    cause = extract_cause("cannot mount: " + "layer: " * 500 + "permission denied")
    assert cause.startswith("cannot mount") and cause.endswith("permission denied") and len(cause) <= 400


@pytest.mark.parametrize("piece", ["Post https://", "{ ", '{"message":"', "sh -c \n", "\x1b[", " "])
def test_hostile_output_takes_little_time(piece):
    began = time.process_time()
    assert len(extract_cause(piece * 200_000)) <= 400
    assert time.process_time() - began < 2
