import errno

import pytest

from skyhop.spec.exhaustion import shortage


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (errno.EMFILE, "open files"),
        (errno.ENOBUFS, "memory"),
        (errno.EDQUOT, "disk space"),
        (errno.EADDRNOTAVAIL, "network ports"),
        (errno.EAGAIN, "processes"),
        (errno.ENOENT, None),
        (errno.ECONNREFUSED, None),
    ],
)
def test_a_shortage_is_found_however_it_is_wrapped(code: int, expected: str | None) -> None:
    error = OSError(code, "the system's words")
    wrapped = RuntimeError("a library's words")
    wrapped.__cause__ = error
    assert shortage(error) == shortage(wrapped) == expected
    assert shortage(ExceptionGroup("several", [TimeoutError(), wrapped])) == expected
