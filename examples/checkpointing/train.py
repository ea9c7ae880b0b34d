"""Fits a line by gradient descent, and gives the same answer however often it is interrupted.

Each step's data depends only on the step's number, and a checkpoint replaces the last one by a rename.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

STEPS = int(os.environ.get("STEPS", "300"))
SECONDS_PER_STEP = 0.1  # stands in for real work
SAVE_EVERY = 20

# The task's id is the same in every attempt, and differs between jobs.
folder = Path(os.environ["CHECKPOINTS"]).expanduser() / os.environ["SKYPILOT_TASK_ID"]
checkpoint = folder / "checkpoint.json"
stopping = []


def save(state):
    draft = checkpoint.with_suffix(".part")
    with open(draft, "w") as file:
        json.dump(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(checkpoint)


def learn(state):
    data = random.Random(state["step"])
    x = data.uniform(-1, 1)
    error = state["slope"] * x + state["offset"] - (3 * x - 2 + data.gauss(0, 0.1))
    return {
        "step": state["step"] + 1,
        "slope": state["slope"] - 0.2 * error * x,
        "offset": state["offset"] - 0.2 * error,
    }


def main():
    # A node that is preempted sends TERM first.
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    folder.mkdir(parents=True, exist_ok=True)
    state = (
        json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0, "slope": 0, "offset": 0}
    )
    print(f"starting at step {state['step']}")
    attempt = os.urandom(4).hex()
    with open(folder / "steps.log", "a", buffering=1) as steps:
        while state["step"] < STEPS and not stopping:
            state = learn(state)
            print(attempt, state["step"], file=steps)
            if state["step"] % SAVE_EVERY == 0:
                save(state)
                print(f"saved step {state['step']}")
            time.sleep(SECONDS_PER_STEP)
    save(state)
    if state["step"] < STEPS:
        sys.exit(f"stopped at step {state['step']}")
    print(f"result: y = {state['slope']!r} x + {state['offset']!r}")


main()
