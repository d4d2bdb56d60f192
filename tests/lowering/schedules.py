"""Reads `compiled.schedule` back into a tree, so that tests can assert on its structure."""

import re
from dataclasses import dataclass, field

LOOPS, COPIES = ("for", "repeat"), ("copy_boxes", "copy_tile", "copy_gathered")
PRODUCTS = ("start_product", "product")
ROLES = ("consumer", "producer", "storer")
_SYNCHRONISING = ("receive", "release", "await", "take_turn", "pass_turn")
_OP = re.compile(r"( *)(?:%.*? = )?(\w+)\((.*)")


@dataclass
class Node:
    name: str
    text: str = ""
    children: list = field(default_factory=list)

    def __getitem__(self, attribute):
        found = re.search(rf"\b{attribute}=([^,)]*)", self.text)
        return found and found[1]

    def find(self, *names):
        """The ops of these names inside it, in order, however deep."""
        return [
            op
            for child in self.children
            for op in [child] * (child.name in names) + child.find(*names)
        ]

    def innermost_loops(self, *names):
        """The loops that hold such ops, other than through another loop."""
        return [
            loop
            for loop in self.find(*LOOPS)
            if loop.find(*names) and not any(inner.find(*names) for inner in loop.find(*LOOPS))
        ]

    def skeleton(self):
        """Its receives, products, waits, turns and releases, with rings numbered as they appear."""
        rings, steps = {}, []
        for op in self.find(*PRODUCTS, *_SYNCHRONISING):
            if op["ring"] != "block numbers":
                detail = rings.setdefault(op["ring"], len(rings)) if op["ring"] else op["pending"]
                steps.append(op.name if detail is None else f"{op.name} {detail}")
        return steps


class Schedule:
    def __init__(self, compiled):
        self.slots = {
            ring: int(n) for ring, n in re.findall(r"^(.*): (\d+) slots?", compiled.schedule, re.M)
        }
        self.consumer, self.producer, self.storer = map(Node, ROLES)
        path = []
        for line in compiled.schedule.splitlines():
            if line.partition(":")[0] in ROLES:
                path = [getattr(self, line.partition(":")[0])]
            elif path and (op := _OP.match(line)):
                del path[len(op[1]) // 2 :]
                path[-1].children.append(node := Node(op[2], op[3]))
                path.append(node)

    @property
    def main_loop(self):
        """The consumers' loop of products, in its steady state."""
        (loop,) = self.consumer.innermost_loops(*PRODUCTS)
        return loop

    def main_copies(self):
        """Those of one trip, into the rings that the main loop receives from."""
        rings = {op["ring"] for op in self.main_loop.find("receive")}
        loops = self.producer.innermost_loops(*COPIES)
        return [op for loop in loops for op in loop.find(*COPIES) if op["ring"] in rings]

    def is_fed_by_tma(self):
        """Whether the main loop's inputs all come by TMA, at least a trip ahead."""
        copies = self.main_copies()
        is_ahead = all(op.name == "copy_boxes" and self.slots[op["ring"]] > 1 for op in copies)
        return bool(copies) and is_ahead and not self.main_loop.find("load", "gather")

    def stays_in_flight(self):
        """Whether the tensor cores still have work at the end of each trip."""
        waits = self.main_loop.find("await")
        return bool(waits) and all(op["pending"] != "0" for op in waits)

    def overlaps_trips(self):
        """Whether a trip starts two products before it waits, and then waits only for the first."""
        steps = [x for x in self.main_loop.skeleton() if x.startswith(("start_product", "await"))]
        return steps[:3] == ["start_product", "start_product", "await 1"]
