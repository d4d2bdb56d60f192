"""The kernels of workloads/ beside the peers of peers/. The first peer is the one to beat.

--tune         time every configuration, and keep the quickest in workloads/choices.json
--neighbours   also time our kernel with each extent of its tiles halved, and doubled
--no-triton    leave out the Triton kernels

A workload with no stored choice is always tuned. A peer that is refused, wrong or too slow to
compile is named in the notes. With -s, each configuration's time is printed as it is taken.
"""

import pytest

# ruff: noqa: E402
torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from benchmarks.entrants import Entrant, candidates, chosen, is_tuned, neighbours
from benchmarks.meetings import RACE, Meeting, copy, free_operands, notes_on_neighbours
from benchmarks.peers import peers_of
from benchmarks.peers.common import allocate_descriptors_with_torch
from benchmarks.trials import try_all
from benchmarks.workloads import WORKLOADS, epilogues
from benchmarks.workloads.attention_backward import Backward

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# These are the plain spellings, or have a goal of their own, and are left out of the main mean.
APART = ("gemm", "attention", "alpha_beta", "bias_gelu")


def languages(config):
    return ["tile"] if config.getoption("no_triton") else ["tile", "Triton"]


def to_tune(workload, config):
    """Another spelling has the Triton kernel of its plain one."""
    own = ["tile"] if workload.plain else languages(config)
    return [who for who in own if config.getoption("tune") or not is_tuned(workload, who)]


def entrants_to_try(workload, config):
    yield chosen(workload, "tile")
    yield from (chosen(workload.plain or workload, who) for who in languages(config))
    for who in to_tune(workload, config):
        yield from candidates(workload, who)
    if config.getoption("neighbours"):
        yield from neighbours(chosen(workload, "tile"))
    if not workload.plain:
        yield from (Entrant(workload.name, each.name) for each in peers_of(workload).libraries())


@pytest.fixture(scope="module")
def trials(request):
    """The last workloads go first, since sorts take the longest to compile."""
    allocate_descriptors_with_torch()
    items = [item for item in request.session.items if item.path == request.path]
    workloads = [item.callspec.params["workload"] for item in reversed(items)]
    yield try_all(each for w in workloads for each in entrants_to_try(w, request.config))
    free_operands()


def enter_peers(meeting, workload, triton):
    """The contenders to beat, and those that are only yardsticks."""
    if workload.plain:
        plain = meeting.enter(chosen(workload.plain, "tile"), "plain", workload.goal)
        return [plain], [triton and meeting.enter(triton)]
    peers, rivals, yardsticks = peers_of(workload), [triton and meeting.enter(triton)], []
    for library in peers.libraries():
        contender = meeting.enter(Entrant(workload.name, library.name), goal=library.goal)
        (rivals if library.is_rival else yardsticks).append(contender)
    if workload.unit == "GB/s":
        yardsticks.append(copy(peers.copy_goal))
    return rivals, yardsticks


def series_of(workload, rivals):
    """The means that a case counts in, and the peer that it has in each."""
    names = [each.name for each in rivals]
    if workload.plain:
        return {"spellings of GEMM and attention": "plain"} if workload.goal and names else {}
    series = {"real kernels": names[0]} if names and workload.name not in APART else {}
    if isinstance(workload, Backward) and "cuDNN" in names:
        series["attention backward"] = "cuDNN"
    if workload in epilogues.WORKLOADS and (fused := [each for each in rivals if each.goal]):
        series["epilogues beside fused calls"] = fused[0].name
    return series


def notes_on(meeting, ours, triton, shares):
    notes = meeting.notes_on(ours)
    if triton and not meeting.trials[triton].failure:
        notes["Triton in"] = f"{meeting.trials[triton].compile_seconds:.2f} s"
    notes |= notes_on_neighbours(shares)
    if absent := [each.who for each in meeting.failures if each == triton or not each.settings]:
        notes["failed"] = " and ".join(absent)
    return notes


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_workload(report, request, trials, workload):
    config, meeting = request.config, Meeting(trials, request.config)
    for who in to_tune(workload, config):
        meeting.tune(workload, who)
    ours = chosen(workload, "tile")
    triton = None if config.getoption("no_triton") else chosen(workload.plain or workload, "Triton")
    contender = meeting.enter(ours)
    assert contender, meeting.failures[ours]
    rivals, yardsticks = (list(filter(None, c)) for c in enter_peers(meeting, workload, triton))
    result, *results = meeting.time([contender, *rivals, *yardsticks], RACE, meeting.rounds)
    assert result.name == "tile", result.name
    rivals = sorted(results[: len(rivals)], key=lambda each: -each.rate)
    shares = meeting.vary(ours) if config.getoption("neighbours") else {}
    report(
        result,
        *rivals,
        *results[len(rivals) :],
        unit=workload.unit,
        series=series_of(workload, rivals),
        topic="spellings" if workload.plain else "workloads",
        details={
            "configurations": {each.who: each.config for each in (ours, triton) if each},
            "trials": {each.who: vars(trials[each]) for each in (ours, triton) if each},
            "neighbours": shares,
            "failures": {str(e): why for e, why in meeting.failures.items()},
        },
        **notes_on(meeting, ours, triton, shares),
    )
    wrong = [e for e, why in meeting.failures.items() if e.who == "tile" and "Wrong" in why]
    assert not wrong, meeting.failures
