import pytest

from tests.fuzz.junk import dice_for


@pytest.fixture
def dice(request):
    return dice_for(request.node.name)
