import pickle
import re
from pathlib import Path

import msgspec
import pytest

from skyhop.spec import errors
from skyhop.wire.reasons import Reason, ReasonCode
from skyhop.wire.requests import Failure

PAGE = Path(__file__).parents[2] / "docs" / "reasons.md"
ERRORS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]


def test_the_docs_list_each_code_once():
    listed = re.findall(r"^\| `([A-Z]\w+)` \|", PAGE.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(ReasonCode.__members__.values())


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_keeps_its_hint_apart_in_transit(kind):
    sent = Failure.of(kind("It broke.", hint="Mend it."))
    assert sent.message == "It broke. Mend it."  # all that an older client reads
    error = msgspec.json.decode(msgspec.json.encode(sent), type=Failure).error()
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (type(each), each.message, each.hint) == (kind, "It broke.", "Mend it.")
        assert str(each) == "It broke. Mend it."
    assert str(kind("It broke.")) == "It broke."


def test_a_failure_without_a_hint_has_the_json_that_older_releases_wrote():
    assert msgspec.to_builtins(Failure.of(errors.NoCapacity("Full."))) == {
        "kind": "NoCapacity",
        "message": "Full.",
    }


def test_an_errors_reason_has_the_code_of_its_nearest_class():
    class Throttled(errors.Unreachable): ...

    assert Reason.from_error(Throttled("Slow.", hint="Wait.")) == Reason(
        "BackendUnreachable", "Slow.", "Wait."
    )
    assert Reason.from_error(errors.SkyhopError("Odd.")).code == "Error"


def test_a_hint_hides_credentials_and_follows_a_list_on_its_own_line():
    error = errors.SkyhopError("No:\n  a\n  b", hint="See https://me:hunter2@example.com/x")
    assert "hunter2" not in error.hint + str(error)
    assert str(error).splitlines()[-1].startswith("See ")
