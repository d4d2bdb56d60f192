"""What the simulator reports. Each message names the PTX line at fault."""


class SimulationError(Exception):
    """The kernel did something that is wrong on a GPU, whether or not a GPU would show it."""


class UnsupportedError(SimulationError):
    """PTX that is malformed, or that the simulator does not cover."""


class AccessError(SimulationError):
    """A memory access that is out of bounds or misaligned."""


class RaceError(SimulationError):
    """Two accesses that nothing orders, or a use of an asynchronous result before its wait."""


class DeadlockError(SimulationError):
    """No thread can make progress."""


class UsageError(SimulationError):
    """An instruction or a driver call used against its rules."""


class TrapError(SimulationError):
    """The kernel stopped itself, with `trap` or a failed assertion."""
