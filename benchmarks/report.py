"""Benchmark results as the manual's tables and plot. It needs matplotlib, and no GPU.

    python -m benchmarks.report [benchmark-results.json ...]

The figures on the page are kept in benchmarks/published.jsonl, a case on each line. A saved run
replaces the cases that it has, and leaves the others. To drop a case, delete its line and run this
with no file. `pytest benchmarks --publish` publishes its own run.
"""

import json
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.names import TOPICS, case_title, topic_title

PUBLISHED = Path(__file__).with_name("published.jsonl")
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
START, END = "<!-- results: written by benchmarks/report.py -->", "<!-- end of results -->"
CPU_START, CPU_END = "<!-- CPU results: written by benchmarks/report.py -->", "<!-- end of CPU -->"
CPU_TOPIC = "cpu"  # whose rows have a section of their own
LEAST_PLOTTED, MOST_PLOTTED = 0.25, 4


def case_name(test_name):
    return re.sub(r"^workload\[(.*)\]$", r"\1", test_name.removeprefix("test_"))


def describe_peer(peer):
    """For the terminal, which also says what falls short of its goal."""
    verdict = f" (misses {peer['goal']:.2f})" if peer["ratio"] < (peer["goal"] or 0) else ""
    return f"{peer['name']} {peer['value']:.1f}: {peer['ratio']:.3f}{verdict}"


def grouped(rows, field):
    groups = defaultdict(list)
    for row in rows:
        groups[row[field]].append(row)
    return groups


def memberships(row):
    """Each series that the row is in, and the peer that it is compared with there."""
    if isinstance(row["series"], str):
        return [(row["series"], peer) for peer in row["peers"][:1]]
    peers = {peer["name"]: peer for peer in row["peers"]}
    return [(series, peers[name]) for series, name in (row["series"] or {}).items()]


def geometric_means(rows):
    members = defaultdict(list)
    for row in rows:
        for series, peer in memberships(row):
            members[series].append(peer)
    for series, peers in members.items():
        ratios, names = [peer["ratio"] for peer in peers], {peer["name"] for peer in peers}
        name = names.pop() if len(names) == 1 else "the faster peer"
        mean = f"geometric mean {statistics.geometric_mean(ratios):.3f} x {name}"
        yield f"{series}: {mean} over {len(ratios)} cases, the least {min(ratios):.3f}"


def topics(rows):
    groups = grouped(rows, "topic")
    return {topic_title(topic): groups[topic] for topic in TOPICS | groups if topic in groups}


def table(rows):
    machines = grouped(rows, "gpu")
    usual = max(machines, key=lambda name: len(machines[name]))
    lines = [["Case", "tile", "Peers", "Notes"], ["---", "--:", "---", "---"]]
    for row in rows:
        peers = (f"{p['name']} {p['value']:.1f} (**{p['ratio']:.3f}**)" for p in row["peers"])
        notes = [f"{key.replace('_', ' ')} {value}" for key, value in row["notes"].items()]
        if row["gpu"] != usual:
            notes.append(f"on {row['gpu']}")
        ours = f"{row['ours']['value']:.1f} {row['unit']}"
        lines.append([case_title(row["name"]), ours, "; ".join(peers), ", ".join(notes)])
    columns = 4 if any(line[3] for line in lines[2:]) else 3
    return f"On {usual}.\n\n" + "\n".join(f"| {' | '.join(line[:columns])} |" for line in lines)


def markdown(rows):
    parts = ["After each peer's own figure comes **our speed over its speed**, from the same run."]
    for title, members in topics(rows).items():
        means = "\n".join(f"- {line}" for line in geometric_means(members))
        parts += [f"### {title}", table(members), means]
    return "\n\n".join(filter(None, parts))


def plot(rows, path):
    """A line of dots for each topic, with one for each case that has a peer."""
    from matplotlib.figure import Figure

    groups = topics(row for row in rows if row["peers"])
    figure = Figure((9, 0.9 + 0.4 * len(groups)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log"})
    for place, members in enumerate(groups.values()):
        ratios = [row["peers"][0]["ratio"] for row in members]
        axes.scatter(
            [min(max(ratio, LEAST_PLOTTED), MOST_PLOTTED) for ratio in ratios],
            [place + (number % 5 - 2) / 10 for number in range(len(ratios))],
            s=14,
            c=["#2b7bba" if ratio >= 1 else "#d9822b" for ratio in ratios],
        )
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    ticks = [LEAST_PLOTTED, 0.5, 0.8, 1, 1.25, 2, MOST_PLOTTED]
    axes.set_xticks(ticks, [f"≤ {ticks[0]}", *map(str, ticks[1:-1]), f"≥ {ticks[-1]}"])
    axes.set_xlabel("Each case's speed over that of its first peer")
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)


def with_results(text, rows):
    """The page's `text`, with the tables of `rows` between its markers."""
    of_gpu = markdown(row for row in rows if row["topic"] != CPU_TOPIC)
    sections = {
        (START, END): f"![Our speed over each peer's](performance.png)\n\n{of_gpu}",
        (CPU_START, CPU_END): markdown(row for row in rows if row["topic"] == CPU_TOPIC),
    }
    for (start, end), section in sections.items():
        text = f"{text[: text.index(start)]}{start}\n\n{section}\n\n{text[text.index(end) :]}"
    return text


def shown_part(row):
    def figures(result, *keys):
        return {key: round(result[key], 5) for key in keys}

    return {key: row[key] for key in ("topic", "name", "gpu", "unit", "series", "notes")} | {
        "ours": figures(row["ours"], "value"),
        "peers": [{"name": p["name"]} | figures(p, "value", "ratio") for p in row["peers"]],
    }


def published():
    return [json.loads(line) for line in PUBLISHED.read_text().splitlines()]


def publish(new_rows):
    """Put these cases on the page, in place of those of the same topic and name."""
    latest = {(row["topic"], row["name"]): shown_part(row) for row in [*published(), *new_rows]}
    rows = [row for members in topics(latest.values()).values() for row in members]
    text = with_results(PAGE.read_text(), rows)
    plot(rows, PAGE.with_suffix(".png"))
    PAGE.write_text(text)
    PUBLISHED.write_text("".join(json.dumps(row) + "\n" for row in rows))


def save(rows, path):
    """As much of pytest-benchmark's format as `read` needs."""
    cases = [{"name": row["name"], "extra_info": row} for row in rows]
    Path(path).write_text(json.dumps({"benchmarks": cases}))


def read(paths):
    saved = (each for path in paths for each in json.loads(Path(path).read_text())["benchmarks"])
    measured = (each for each in saved if "ours" in each["extra_info"])
    return [{"name": case_name(each["name"])} | each["extra_info"] for each in measured]


if __name__ == "__main__":
    if any(argument.startswith("-") for argument in sys.argv[1:]):
        sys.exit(__doc__)
    publish(read(sys.argv[1:]))
