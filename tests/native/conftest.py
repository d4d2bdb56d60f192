import pytest

from tests.devices import Device


@pytest.fixture(autouse=True)
def _natively(_interpreted_unless_asked):
    with Device("cpu").activate():
        yield
