"""The kernels of science/ beside the faster of CUDA C and the library's call.

--tune         time every configuration, and keep the quickest in science/choices.json
--neighbours   also time our kernel with each extent of its tiles halved, and doubled

A kernel with no stored choice is always tuned. With -s, each time is printed as it is taken.
"""

import pytest

# ruff: noqa: E402
torch = pytest.importorskip("torch")
pytest.importorskip("triton")
pytest.importorskip("cupy")

from benchmarks.entrants import Entrant, candidates, chosen, is_tuned, neighbours
from benchmarks.meetings import RACE, Meeting, copy, free_operands, notes_on_neighbours
from benchmarks.peers import peers_of
from benchmarks.science import WORKLOADS
from benchmarks.trials import try_all

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GOAL = 0.8
HIGHER_GOALS = {"n_body": 0.95, "k_means_3": 0.95, "k_means_32": 0.95, "histogram": 0.95}


def languages(workload):
    return ["tile", "CUDA C"] if peers_of(workload).configs else ["tile"]


def to_tune(workload, config):
    own = languages(workload)
    return [who for who in own if config.getoption("tune") or not is_tuned(workload, who)]


def entrants_to_try(workload, config):
    yield from (chosen(workload, who) for who in languages(workload))
    yield from (each for who in to_tune(workload, config) for each in candidates(workload, who))
    yield from (Entrant(workload.name, each.name) for each in peers_of(workload).libraries())


@pytest.fixture(scope="module")
def trials(request):
    """All are tuned first, so that the neighbours of the winners compile in one go."""
    config, items = request.config, request.session.items
    workloads = [item.callspec.params["workload"] for item in items if item.path == request.path]
    trials = try_all(each for w in workloads for each in entrants_to_try(w, config))
    for workload in workloads:
        for who in to_tune(workload, config):
            Meeting(trials, config).tune(workload, who)
    if config.getoption("neighbours"):
        near = [each for workload in workloads for each in neighbours(chosen(workload, "tile"))]
        trials |= try_all(each for each in near if each not in trials)
    yield trials
    free_operands()


def enter_peers(meeting, workload):
    """The contenders to beat, and those that are only yardsticks."""
    peers, goal = peers_of(workload), HIGHER_GOALS.get(workload.name, GOAL)
    rivals = [meeting.enter(chosen(workload, who), goal=goal) for who in languages(workload)[1:]]
    yardsticks = [copy(peers.copy_goal)] if workload.unit == "GB/s" else []
    for library in peers.libraries():
        entrant = Entrant(workload.name, library.name)
        if library.is_rival:
            rivals.append(meeting.enter(entrant, goal=goal))
        else:
            yardsticks.append(meeting.enter(entrant))
    return list(filter(None, rivals)), list(filter(None, yardsticks))


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_workload(report, request, trials, workload):
    meeting, ours = Meeting(trials, request.config), chosen(workload, "tile")
    contender = meeting.enter(ours)
    assert contender, meeting.failures[ours]
    rivals, yardsticks = enter_peers(meeting, workload)
    absent = {"failed": " and ".join(e.who for e in meeting.failures)} if meeting.failures else {}
    result, *results = meeting.time([contender, *rivals, *yardsticks], RACE, meeting.rounds)
    assert result.name == "tile", result.name
    shares = meeting.vary(ours) if request.config.getoption("neighbours") else {}
    report(
        result,
        *sorted(results[: len(rivals)], key=lambda each: -each.rate),
        *results[len(rivals) :],
        unit=workload.unit,
        series="scientific kernels" if rivals else None,
        details={
            "configurations": {who: chosen(workload, who).config for who in languages(workload)},
            "neighbours": shares,
            "failures": {str(e): why for e, why in meeting.failures.items()},
        },
        **meeting.notes_on(ours) | notes_on_neighbours(shares) | absent,
    )
    wrong = [e for e, why in meeting.failures.items() if e.who == "tile" and "Wrong" in why]
    assert not wrong, meeting.failures
