import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def script(sky):
    """Runs Python as a user's script, with `sky` imported, against the fixture's server."""

    def run(source):
        program = f"import skyhop as sky\n{textwrap.dedent(source)}"
        done = subprocess.run(
            [sys.executable, "-c", program], env=sky.env, cwd=sky.cwd, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run
