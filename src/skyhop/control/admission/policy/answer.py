"""What comes back from a policy, wherever it runs."""

from __future__ import annotations

from msgspec import Struct

TIME_LIMIT_S = 30
MAX_ANSWER_BYTES = 16 << 20
TOO_SLOW = "did not answer in {} s, so the request is rejected."
TOO_LARGE = f"answered with more than {MAX_ANSWER_BYTES >> 20} MiB, so the request is rejected."


class Answer(Struct, omit_defaults=True):
    mutated: str = ""  # an encoded `MutatedUserRequest`
    refusal: str = ""  # ends the sentence "The admin policy NAME ..."
    assigned: list[tuple[str, ...]] = []  # config paths that it set, even to the value that they had
    outdated: bool = False  # its source has changed since this worker imported it, and nothing was run
