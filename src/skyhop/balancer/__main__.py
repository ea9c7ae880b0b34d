"""The keeper. It holds the listening socket, and starts the worker again if that dies.

So clients wait in the socket's queue and are not refused, even with the server off. The worker leaves its
orders in a file that has no name, since they hold secrets, and the next worker finds them there.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from skyhop.balancer.folder import BalancerFolder

_MAX_PAUSE_S = 5


def main(folder: BalancerFolder, listener: int, lock: int) -> None:
    os.write(lock, b"%d\n" % os.getpgrp())
    pause_s = 0.0
    with tempfile.TemporaryFile(dir=folder.path) as memory:
        files = (listener, lock, memory.fileno())
        argv = [sys.executable, "-P", "-m", "skyhop.balancer.worker", str(folder.path), *map(str, files)]
        while folder.lock.exists():
            began = time.monotonic()
            try:
                if (code := subprocess.call(argv, pass_fds=files)) == 0:
                    return
                problem = f"ended with {code}"
            except OSError as error:
                problem = f"could not start: {error.strerror}"
            with suppress(OSError):  # the disk may be full
                print(f"{time.strftime('%F %T')} The worker {problem}. Starting another.", flush=True)
            time.sleep(
                pause_s := 0 if time.monotonic() - began > 10 else min(_MAX_PAUSE_S, pause_s * 2 + 0.05)
            )


if __name__ == "__main__":
    main(BalancerFolder(Path(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
