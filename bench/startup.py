"""What the client costs before it does anything."""

import subprocess
import sys

from bench import Row, at_most, median, sandbox

IMPORT = "import time; t = time.perf_counter(); import skyhop; print(time.perf_counter() - t)"


def rows(options):
    taken = median(lambda: float(subprocess.check_output([sys.executable, "-c", IMPORT])), options.rounds)
    yield Row("import skyhop", taken * 1000, target=at_most(50), unit="ms")
    with sandbox() as sky:
        yield Row("--help", median(lambda: sky.seconds("--help"), options.rounds))
