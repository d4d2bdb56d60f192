import pytest

from tests.sim.driver import SimulatedDriver
from tile.runtime.drivers import current_driver


@pytest.fixture(params=[0, 1], ids=["lockstep", "shuffled"])
def sim(request):
    return SimulatedDriver(seed=request.param)


@pytest.fixture(
    params=[0, 1, pytest.param(None, marks=pytest.mark.cuda)], ids=["lockstep", "shuffled", "cuda"]
)
def gpu(request):
    """The simulator, and then the real card, which keeps the expected values honest."""
    if request.param is not None:
        return SimulatedDriver(seed=request.param)
    driver = current_driver()
    if driver.cards()[0].arch != "sm_90":
        pytest.skip("the simulator is compared with an H100")
    return driver
