import pytest

from skyhop.cli import flags


@pytest.mark.parametrize(
    ("names", "printed"),
    [((), "No existing volumes.\n"), (("data", "tmp-*"), "No volume matches.\n"), (("data",), "")],
)
def test_what_stands_in_place_of_an_empty_table(capsys, names, printed):
    flags.print_none("volume", names)
    assert capsys.readouterr().out == printed
