"""Whether a file is there, where a wrong "no" would do harm.

`os.path.exists`, and `Path.exists` from Python 3.14, also say no when the disk or the machine fails. These
raise OSError then. A file in a folder that we may not enter counts as absent, as it does for them.
"""

from __future__ import annotations

import errno
import os
import stat

_Path = str | bytes | os.PathLike[str]
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES, errno.EPERM)


def is_absence(error: OSError) -> bool:
    return error.errno in _ABSENT


def exists(path: _Path, *, follow_symlinks: bool = True) -> bool:
    return _mode(path, follow_symlinks) is not None


def is_file(path: _Path) -> bool:
    return stat.S_ISREG(_mode(path, True) or 0)


def _mode(path: _Path, follow_symlinks: bool) -> int | None:
    try:
        return os.stat(path, follow_symlinks=follow_symlinks).st_mode
    except ValueError:  # no file has NUL in its name
        return None
    except OSError as error:
        if is_absence(error):
            return None
        raise
