"""Random record layouts, and statements on arrays of them."""

import numpy as np

import tile
from tests.fuzz.memory import unique_indices
from tests.fuzz.statements import statement
from tests.fuzz.writer import MOST_ELEMENTS, Term, tuple_text
from tile.dtypes import find_dtype

_SCALARS = ["f4", "i4", "u1", "f8", "f2", "i2", "i8", "?", "i1", "u4"]


def _layout(w, may_nest=True):
    """A structured dtype, as the dict that NumPy makes one from."""
    style = w.pick(["aligned", "aligned", "packed", "holes"])
    fields, end, alignment = [], 0, 1
    for k in range(w.pick([2, 1, 3, 4, 6])):
        format = _layout(w, may_nest=False) if may_nest and w.one_in(8) else w.pick(_SCALARS)
        if w.one_in(4):
            format = format, w.pick([(3,), (2,), (4,), (2, 2), (1,)])
        dtype = np.dtype(format)
        if style == "aligned":
            unit = dtype.base.itemsize if dtype.base.names is None else 8
            end, alignment = end + -end % unit, max(alignment, unit)
        elif style == "holes":
            end += w.pick([0, 1, 4, 2])
        fields.append((f"f{k}", format, end))
        end += dtype.itemsize
    if w.one_in(5):
        fields.reverse()
    names, formats, offsets = map(list, zip(*fields, strict=True))
    size = end + -end % (w.pick([alignment, 1, 16]) if style != "packed" else 1)
    return {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}


def _leaves(dtype, path="", shape=()):
    """Each innermost field, as its subscripts, its dtype and its own shape."""
    if dtype.base.names is None:
        yield path, find_dtype(dtype.base), shape + dtype.shape
    for name in dtype.base.names or ():
        yield from _leaves(dtype.base[name], f"{path}['{name}']", shape + dtype.shape)


@statement(weight=3)
def records(w):
    """Read records, change some, and write them to the same array or to another."""
    layout = _layout(w)
    leaves = list(_leaves(np.dtype(layout)))
    shape = w.pick([(32,), (128,), (4,), (256,), (4, 32), (96,), (3, 5), (8, 8)])
    cells = (w.blocks, *[1] * len(shape[1:]))
    place = tuple_text(["tile.bid(0)", *[0] * len(shape[1:])])
    x = f"r{next(w.numbers)}"

    def array():
        extents = [w.ragged(k * n) for k, n in zip(cells, shape, strict=True)]
        return w.array(layout, extents, w.pick(["whole", "aligned", "loose", "whole"]))

    def own_rows(name):
        return f"{name}.slice(0, tile.bid(0) * {shape[0]}, tile.bid(0) * {shape[0]} + {shape[0]})"

    source, how = array(), w.pick(["index", "index", "offset", "gather"])
    if how == "gather":
        w.line(f"{x} = tile.gather({own_rows(source)}, {''.join(unique_indices(w, shape))})")
    elif how == "offset":
        offset = tuple_text(w.index() for _ in shape)
        w.line(f"{x} = tile.load({own_rows(source)}, offset={offset}, shape={shape})")
    else:
        w.line(f"{x} = tile.load({source}, {place}, {shape})")

    for _ in range(w.pick([1, 0, 2, 3])):
        path, dtype, inner = w.pick(leaves)
        field = Term(x + path, dtype, shape + inner)
        match w.pick(["replace", "read", "roll", "where", "write field"]):
            case "replace" if path.count("[") == 1:
                other = w.broadcasting_to(field.shape).to(dtype)
                new = f"{field} {'^' if dtype is tile.bool_ else '-'} {other}"
                w.line(f"{x} = tile.replace({x}, {path[2:-2]}={new})")
            case "roll":
                w.line(f"{x} = tile.roll({x}, {w.index()}, {w.pick(range(len(shape)))})")
            case "where":
                w.line(f"{x} = tile.where({w.broadcasting_to(shape)}, {x}, tile.flip({x}))")
            case "write field":
                zeros = tuple_text([0] * len(field.shape))
                w.line(f"tile.store({own_rows(source)}{path}, {zeros}, tile.flip({field}))")
            case _ if field.size <= MOST_ELEMENTS:
                w.bind(field)

    target = source if w.one_in(2) else array()
    if w.one_in(4):
        indices, mask = unique_indices(w, shape)
        w.line(f"tile.scatter({own_rows(target)}, {indices}, {x}{mask})")
    elif not w.one_in(5):
        w.line(f"tile.store({target}, {place}, {x})")
