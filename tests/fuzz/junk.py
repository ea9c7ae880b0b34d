"""Input that nobody meant. FUZZ=100 makes a hundred times as much of it, and FUZZ_SEED=2 other input."""

import os
import random
import re
import traceback

SIZE = int(os.environ.get("FUZZ", 1))
SEED = int(os.environ.get("FUZZ_SEED", 1))
ROUNDS = 1000 * SIZE

WORDS = (
    "", " ", "0", "-1", "1e999", "nan", "inf", "9" * 5000, "9" * 30, "٣", "²", "\0", "\ud800", "a\nb", "*",
    ":", "/", "+", "4+", "4x", "1TB", "16GB+", "80-81", "80,", "L4:0.5", "nvidia:24GB+:2", "k8s/a/b",
    "aws/*/x", "docker:x", "s3://b/p", "https://[", "gs://", "~/x", "/a/../..", "$A", "${", "1h", "none",
    "MOUNT", "secrets:A", "a", "é", "\r", "'", '"', "\\", "[", "%s", "{0}",
)  # fmt: skip
NUMBERS = (0, 1, 2, -1, 65536, 2**31, 2**63, 2**64, 10**308, 10**400, 0.5, 1e-320, 1e308)
SCALARS = (None, True, False, *NUMBERS, float("nan"), float("inf"), b"x")


def dice_for(name):
    return random.Random(f"{name} {SEED}")


def junk(dice):
    kind = dice.random()
    if kind < 0.1:
        return [junk(dice) for _ in range(dice.randrange(3))]
    if kind < 0.2:
        return {dice.choice(WORDS + SCALARS): junk(dice) for _ in range(dice.randrange(3))}
    return dice.choice(SCALARS) if kind < 0.4 else _text(dice)


def _text(dice):
    return "".join(dice.choices(WORDS, k=dice.choice((1, 1, 1, 2))))


def roughly(dice, schema):
    """Has the schema's keys and mostly its types, so that the junk gets past the first check."""
    if not isinstance(schema, dict) or dice.random() < 0.05:
        return junk(dice)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return roughly(dice, dice.choice(options))
    if keys := list(schema.get("properties", ())):
        chosen = [*schema.get("required", ()), *dice.sample(keys, min(len(keys), dice.randint(1, 3)))]
        return {key: roughly(dice, schema["properties"][key]) for key in chosen}
    if isinstance(values := schema.get("additionalProperties"), dict):
        return {dice.choice(WORDS): roughly(dice, values)}
    if "items" in schema:
        return [roughly(dice, schema["items"]) for _ in range(dice.randrange(3))]
    if "enum" in schema:
        return dice.choice(schema["enum"])
    kinds = schema.get("type", "")
    if "integer" in kinds or "number" in kinds:
        return dice.choice((*NUMBERS, schema.get("minimum", 0), schema.get("maximum", 1)))
    if "boolean" in kinds:
        return dice.random() < 0.5
    return _text(dice) if "string" in kinds else junk(dice)


def mangled(dice, data):
    data = bytearray(data)
    for _ in range(dice.randint(1, 4)):
        at, other = dice.randrange(len(data) + 1), dice.randrange(len(data) + 1)
        word = dice.choice(WORDS).encode(errors="surrogatepass")
        data[at : at + dice.randrange(3)] = dice.choice(
            (dice.randbytes(1), data[other : other + 20], word, b"")
        )
    return bytes(data)


def spoiled(dice, value):
    """A copy of nested data, with junk in one place."""
    if not isinstance(value, dict | list) or not value or dice.random() < 0.1:
        return junk(dice)
    copy, key = value.copy(), dice.choice(list(value if isinstance(value, dict) else range(len(value))))
    copy[key] = spoiled(dice, copy[key])
    return copy


def pieces(dice, data):
    """As a connection may deliver it."""
    step = dice.choice((1, 7, 50, len(data) + 1)) + len(data) // 50
    return [data[at : at + step] for at in range(0, len(data), step)]


def tally(rounds, make, read, refusal=()):
    """How many inputs `read` accepted. Fails with an input for each line that raised no `refusal`."""
    accepted, crashes = 0, {}
    for _ in range(rounds):
        given = make()
        try:
            read(given)
            accepted += 1
        except refusal:
            pass
        except Exception as error:
            own = [
                it for it in traceback.extract_tb(error.__traceback__) if "site-packages" not in it.filename
            ]
            place = f"{own[-1].filename}:{own[-1].lineno} {type(error).__name__}"
            crashes.setdefault(place, f"{place}: {error!s:.200}\n  from {_short(given)}")
    assert not crashes, "\n".join(crashes.values())
    return accepted


def _short(given):
    return re.sub("9{100,}", "<many 9s>", repr(given))[:1500]
