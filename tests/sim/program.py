"""A kernel made ready to run with one block shape: its code in one list, its variables placed."""

import math
import re

import numpy as np

from . import instructions
from .decoder import DTYPES, Decoder, parse_number
from .errors import UnsupportedError
from .memory import LOCAL_WINDOW, PARAMETERS, SHARED_WINDOW
from .spaces import SHARED_BASE


def lay_out(variables, start=0):
    """The offset of each variable, and the end of the last."""
    offsets = {}
    for variable in variables:
        offsets[variable] = -(-start // variable.alignment) * variable.alignment
        start = offsets[variable] + variable.size
    return offsets, start


def place_globals(module, memory):
    """Allocate and fill a module's .global and .const variables, and return their addresses."""
    variables = [v for v in module.variables if v.space in ("global", "const")]
    addresses = {v: memory.allocate(v.size, f"the variable {v.name}") for v in variables}

    def value(text):
        found = module.scope.find(re.sub(r"generic\((.*)\)", r"\1", text))
        return addresses[found] if found else parse_number(text)

    for variable, address in addresses.items():
        items = memory.view(address, variable.size).view(f"u{variable.item_size}")
        items[:] = 0
        items[: len(variable.initial)] = [
            value(t) % 256**variable.item_size for t in variable.initial
        ]
    return addresses


class Program:
    def __init__(self, module, kernel, shape, global_addresses):
        self.module, self.kernel, self.name, self.shape = module, kernel, kernel.name, shape
        self.threads = math.prod(shape)
        self.size = -(-self.threads // 32) * 32
        self.cluster_size, *others = kernel.tuning.get("reqnctapercluster", (1,))
        if math.prod(others) > 1:
            raise UnsupportedError("the simulator's clusters lie along the first axis")
        self.register_bits = {}
        self._constants = {}

        # Callees come first, so that diverged threads return before the others go on.
        callees = [function for function in module.functions.values() if not function.is_entry]
        self.statements, self.starts = [], {}
        for function in [*callees, kernel]:
            self.starts[function] = len(self.statements)
            self.statements += function.statements
        self.entry = self.starts[kernel]
        self.steps = [self._decode_and_run] * len(self.statements)

        self.addresses = dict(global_addresses)
        self._place_variables(callees)
        self.wgmma_registers = instructions.wgmma.registers_to_watch(self)

    def _place_variables(self, callees):
        declared = self.module.variables + self.kernel.variables
        for function in callees:  # nothing recurses, so one frame each is enough
            declared += function.variables + function.parameters + function.results
        local, end = lay_out(v for v in declared if v.space in ("local", "param"))
        self.local_bytes = -(-end // 32) * 32
        dynamic_last = sorted(
            (v for v in declared if v.space == "shared"), key=lambda v: not v.size
        )
        shared, end = lay_out(dynamic_last, SHARED_BASE)
        self.static_shared_bytes = end - SHARED_BASE
        self.addresses |= local | shared | lay_out(self.kernel.parameters, PARAMETERS)[0]

    def space_of(self, variable):
        """The parameters of calls live in local memory."""
        is_local = variable.space == "param" and self.addresses[variable] < PARAMETERS
        return "local" if is_local else variable.space

    def window(self, variable):
        return {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}.get(self.space_of(variable), 0)

    def describe(self, pc):
        return self.module.describe(self.statements[pc])

    def constant(self, number, dtype):
        if (number, dtype) not in self._constants:
            bits = number != 0 if dtype.kind == "b" else number % 256**dtype.itemsize
            self._constants[number, dtype] = np.full(self.size, bits, f"u{dtype.itemsize}").view(
                dtype
            )
        return self._constants[number, dtype]

    def initial_value(self, key, block):
        """Poison for a declared register; the value of a special one."""
        if bits := self.register_bits.get(key):
            return self.constant(-1, DTYPES["pred" if bits == 1 else f"b{bits}"])
        if key == "%gridid":
            return np.full(self.size, block.launch.number, np.uint64)
        thread = np.arange(self.size)
        name, _, axis = key.partition(".")
        if name == "%tid":
            axis = "xyz".index(axis)
            value = thread // math.prod(self.shape[:axis]) % self.shape[axis]
        elif name in ("%ntid", "%ctaid", "%nctaid"):
            triple = {"%ntid": self.shape, "%ctaid": block.index, "%nctaid": block.launch.grid}[
                name
            ]
            value = triple["xyz".index(axis)]
        elif name in ("%clusterid", "%nclusterid"):
            triple = block.index if name == "%clusterid" else block.launch.grid
            value = triple["xyz".index(axis)] // (self.cluster_size if axis == "x" else 1)
        else:
            lane = thread % 32
            value = {
                "%cluster_ctarank": block.index[0] % self.cluster_size,
                "%laneid": lane,
                "%warpid": thread // 32,
                "%lanemask_eq": 1 << lane,
                "%lanemask_lt": (1 << lane) - 1,
                "%lanemask_le": (2 << lane) - 1,
                "%lanemask_gt": -(2 << lane),
                "%lanemask_ge": -(1 << lane),
                "%dynamic_smem_size": block.launch.shared_bytes,
            }.get(key)
        if value is None:
            raise UnsupportedError(f"the simulator does not know the register `{key}`")
        return np.full(self.size, value).astype(np.uint32)

    def _decode_and_run(self, block, lanes):
        decoder = Decoder(self, block.pc)
        step = instructions.wgmma.watch_registers(decoder, decoder.build())
        self.steps[block.pc] = step = decoder.guarded(step)
        return step(block, lanes)
