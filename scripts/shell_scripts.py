"""Prints the project's shell scripts, each followed by a NUL. They end in .sh, or have such a #! line."""

import os
import re
from pathlib import Path

for top in (".ci", "bench", "examples", "lab", "scripts", "src", "tests"):
    for path in sorted(filter(Path.is_file, Path(top).rglob("*"))):
        with path.open("rb") as file:
            if path.suffix == ".sh" or re.match(rb"#!.*\b(ba)?sh\b", file.readline(200)):
                print(os.fspath(path), end="\0")
