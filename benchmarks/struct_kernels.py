"""Kernels on whole records, each beside the CUDA C that has one thread per record."""

import numpy as np

import tile

BLOCK = 256

_PARTICLE = [("pos", "f4", 3), ("vel", "f4", 3), ("mass", "f4")]
PARTICLE = np.dtype(_PARTICLE)
PARTICLE_WITH_ID = np.dtype([*_PARTICLE, ("id", "i4")])
PADDED_PARTICLE = PARTICLE_WITH_ID[["pos", "vel", "mass"]]
SAMPLE = np.dtype([("tag", "u1"), ("value", "f8")])
FACET = np.dtype([("normal", "f4", 3), ("corners", "f4", (3, 3)), ("colour", "u2")])


@tile.kernel
def drift(particles, dt):
    p = tile.load(particles, tile.bid(0), BLOCK)
    tile.store(particles, tile.bid(0), tile.replace(p, pos=p.pos + p.vel * dt))


@tile.kernel
def bias(samples, dt):
    s = tile.load(samples, tile.bid(0), BLOCK)
    tile.store(
        samples, tile.bid(0), tile.replace(s, value=s.value + s.tag.astype(tile.float64) * dt)
    )


@tile.kernel
def extrude(facets, dt):
    f = tile.load(facets, tile.bid(0), BLOCK)
    tile.store(facets, tile.bid(0), tile.replace(f, corners=f.corners + f.normal[:, None] * dt))


@tile.kernel
def to_fields(particles, pos, vel, mass):
    i = tile.bid(0)
    p = tile.load(particles, i, BLOCK)
    tile.store(pos, (i, 0), p.pos)
    tile.store(vel, (i, 0), p.vel)
    tile.store(mass, i, p.mass)


@tile.kernel
def from_fields(particles, pos, vel, mass):
    i = tile.bid(0)
    p = tile.replace(
        tile.load(particles, i, BLOCK),
        pos=tile.load(pos, (i, 0), (BLOCK, 3)),
        vel=tile.load(vel, (i, 0), (BLOCK, 3)),
        mass=tile.load(mass, i, BLOCK),
    )
    tile.store(particles, i, p)


_C_TYPES = {
    "f4": "float",
    "f8": "double",
    "i4": "int",
    "u1": "unsigned char",
    "u2": "unsigned short",
}
_C_FIELDS = "float* pos, float* vel, float* mass"
_C_KERNELS = {
    drift: ("float dt", "for (int k = 0; k < 3; k++) r.pos[k] += r.vel[k] * dt;"),
    bias: ("float dt", "r.value += r.tag * (double)dt;"),
    extrude: ("float dt", "for (int k = 0; k < 9; k++) r.corners[k] += r.normal[k % 3] * dt;"),
    to_fields: (
        _C_FIELDS,
        "for (int k = 0; k < 3; k++) { pos[3 * i + k] = r.pos[k]; vel[3 * i + k] = r.vel[k]; }"
        "mass[i] = r.mass;",
    ),
    from_fields: (
        _C_FIELDS,
        "for (int k = 0; k < 3; k++) { r.pos[k] = pos[3 * i + k]; r.vel[k] = vel[3 * i + k]; }"
        "r.mass = mass[i];",
    ),
}


def _c_extent(shape):
    return f"[{np.prod(shape)}]" if shape else ""


def cuda_c(kernel, dtype):
    """The source of `peer(n, records, ...)`, which does what `kernel` does."""
    members = [
        f"{_C_TYPES[field.base.str[1:]]} {name}{_c_extent(field.shape)};"
        for name, (field, _) in dtype.fields.items()
    ]
    if padding := dtype.itemsize - sum(field.itemsize for field, _ in dtype.fields.values()):
        members.append(f"char padding[{padding}];")
    parameters, body = _C_KERNELS[kernel]
    return f"""
        {"#pragma pack(1)" if dtype.itemsize % 4 else ""}
        struct Record {{ {" ".join(members)} }};
        static_assert(sizeof(Record) == {dtype.itemsize}, "the layouts differ");
        extern "C" __global__ void peer(int n, Record* records, {parameters}) {{
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i >= n) return;
            Record& r = records[i];
            {body}
        }}
    """
