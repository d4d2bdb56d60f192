"""The peers of each workload: a tuned kernel in Triton or CUDA C, and any library's call."""

from benchmarks.peers import (
    attention,
    attention_backward,
    convolution,
    decoding,
    experts,
    gemm,
    linear_attention,
    quantised,
    rows,
    science,
    selection,
    work_sharing,
)

FAMILIES = (
    gemm,
    work_sharing,
    quantised,
    experts,
    convolution,
    attention,
    decoding,
    attention_backward,
    linear_attention,
    rows,
    selection,
    science,
)
PEERS = {kind: peers for family in FAMILIES for kind, peers in family.PEERS.items()}


def peers_of(workload):
    return PEERS[type(workload)](workload)
