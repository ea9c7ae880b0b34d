import errno
import subprocess
import sys

import pytest

from skyhop.spec.exhaustion import exhausted_resource


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (errno.EMFILE, "open files"),
        (errno.ENOBUFS, "memory"),
        (errno.EDQUOT, "disk space"),
        (errno.EADDRNOTAVAIL, None),
        (errno.EAGAIN, "processes"),
        (errno.ENOENT, None),
        (errno.ECONNREFUSED, None),
    ],
)
def test_a_shortage_is_found_however_it_is_wrapped(code: int, expected: str | None) -> None:
    error = OSError(code, "the system's words")
    wrapped = RuntimeError("a library's words")
    wrapped.__cause__ = error
    assert exhausted_resource(error) == exhausted_resource(wrapped) == expected
    assert exhausted_resource(ExceptionGroup("several", [TimeoutError(), wrapped])) == expected


_CONNECT_UNTIL_IT_FAILS = """
import errno, socket, sys
from pathlib import Path
from skyhop.spec.exhaustion import exhausted_resource

Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40099")
if sys.argv[2] == "off":
    Path("/proc/sys/net/ipv6/conf/lo/disable_ipv6").write_text("1")
listener = socket.create_server(("", 80), family=socket.AF_INET6, dualstack_ipv6=True, backlog=200)
held = []
try:
    while True:
        held.append(socket.create_connection((sys.argv[1], 80)))
except OSError as error:
    print(errno.errorcode[error.errno], exhausted_resource(error))
"""


@pytest.mark.lab
@pytest.mark.parametrize(
    ("address", "ipv6", "expected"),
    [("::1", "off", None), ("127.0.0.1", "off", "network ports"), ("::1", "on", "network ports")],
)
def test_an_unusable_address_is_not_a_lack_of_ports(address: str, ipv6: str, expected: str | None) -> None:
    alone = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    said = subprocess.check_output(
        [*alone, sys.executable, "-c", _CONNECT_UNTIL_IT_FAILS, address, ipv6], text=True
    )
    assert said == f"EADDRNOTAVAIL {expected}\n"
