"""Benchmark results as the manual's tables and plot.

`pytest benchmarks --publish` does this for one run. For saved runs, of which a later one wins:

    python -m benchmarks.report benchmark-results.json [MORE.json ...]
"""

import json
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
START, END = "<!-- results: written by benchmarks/report.py -->", "<!-- end of results -->"
CPU_START, CPU_END = "<!-- CPU results: written by benchmarks/report.py -->", "<!-- end of CPU -->"
CPU_TOPIC = "cpu"  # whose rows have a section of their own, and no place in the plot
TITLES = {
    "gemm": "The plain GEMM and its spellings",
    "matmul": "Shapes, dtypes and epilogues",
    "attention": "Attention",
    "workloads": "Kernels that people write",
    "spellings": "Other spellings of those kernels",
    "memory": "Kernels bound by memory",
    "ready_kernels": "Ready kernels bound by memory",
    "structs": "Structs",
    "host": "Costs on the host",
    CPU_TOPIC: "Native CPU code",
    "export": "Exported kernels",
}


def case_name(test_name):
    return re.sub(r"^workload\[(.*)\]$", r"\1", test_name.removeprefix("test_"))


def describe_peer(peer):
    verdict = f" (misses {peer['goal']:.2f})" if peer["ratio"] < (peer["goal"] or 0) else ""
    return f"{peer['name']} {peer['value']:.1f}: {peer['ratio']:.3f}{verdict}"


def grouped(rows, field):
    groups = defaultdict(dict)
    for name, row in rows.items():
        if row[field]:
            groups[row[field]][name] = row
    return groups


def memberships(row):
    """Each series that the row is in, and the peer that it is compared with there."""
    if isinstance(row["series"], str):
        return [(row["series"], row["peers"][0])]
    peers = {peer["name"]: peer for peer in row["peers"]}
    return [(series, peers[name]) for series, name in (row["series"] or {}).items()]


def geometric_means(rows):
    members = defaultdict(list)
    for row in rows.values():
        for series, peer in memberships(row):
            members[series].append(peer)
    for series, peers in members.items():
        ratios, names = [peer["ratio"] for peer in peers], {peer["name"] for peer in peers}
        name = names.pop() if len(names) == 1 else "the faster peer"
        mean = f"geometric mean {statistics.geometric_mean(ratios):.3f} x {name}"
        yield f"{series}: {mean} over {len(ratios)} cases, the least {min(ratios):.3f}"


def topics(rows):
    groups = grouped(rows, "topic")
    return {TITLES.get(topic, topic): groups[topic] for topic in TITLES | groups if topic in groups}


def markdown(rows):
    lines = ["Each peer has its own figure, then our speed over its speed, from the same run."]
    for title, members in topics(rows).items():
        lines += ["", f"### {title}", "", f"On {' and '.join(grouped(members, 'gpu'))}.", ""]
        lines += ["| Case | tile | Peers | Notes |", "|---|--:|---|---|"]
        for name, row in members.items():
            peers = "; ".join(map(describe_peer, row["peers"]))
            notes = ", ".join(f"{key} {value}" for key, value in row["notes"].items())
            lines.append(
                f"| `{name}` | {row['ours']['value']:.1f} {row['unit']} | {peers} | {notes} |"
            )
        if means := [f"- {line}" for line in geometric_means(members)]:
            lines += ["", *means]
    return "\n".join(lines)


def plot(rows, path):
    """A bar for each case, from parity with its first peer to our ratio."""
    from matplotlib.figure import Figure

    columns = [{}, {}]
    for title, members in topics(rows).items():
        min(columns, key=len).update({title: None} | members)
    length = max(map(len, columns))
    figure = Figure((13, 0.9 + 0.19 * length), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2), columns, strict=True):
        axes.set_visible(bool(column))
        axes.set_xscale("log")
        for place, row in enumerate(column.values()):
            if row and row["peers"]:
                peer = row["peers"][0]
                ratio = min(max(peer["ratio"], 0.25), 4)
                axes.barh(place, ratio - 1, left=1, color="#2b7bba" if ratio >= 1 else "#d9822b")
                label = f" {peer['ratio']:.2f} x {peer['name']}"
                axes.text(max(ratio, 1), place, label, va="center", size=7.5)
        axes.set_yticks(range(len(column)), list(column), size=7.5)
        for label, row in zip(axes.get_yticklabels(), column.values(), strict=True):
            label.set_weight("normal" if row else "bold")
        axes.set(xlim=(0.25, 8), ylim=(length - 0.3, -0.7), xlabel="our speed over the peer's")
        axes.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
        axes.minorticks_off()
        axes.tick_params(left=False)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(" and ".join(grouped(rows, "gpu")), size=10)
    figure.savefig(path, dpi=110)


def publish(rows, docs=DOCS):
    """The results of a GPU and those of a CPU each replace their own section, if there are any."""
    of_cpu = {name: row for name, row in rows.items() if row["topic"] == CPU_TOPIC}
    if of_gpu := {name: row for name, row in rows.items() if name not in of_cpu}:
        plot(of_gpu, docs / "performance.png")
        picture = "![Our speed over each peer's](performance.png)"
        write_section(docs / "performance.md", START, END, f"{picture}\n\n{markdown(of_gpu)}")
    if of_cpu:
        write_section(docs / "performance.md", CPU_START, CPU_END, markdown(of_cpu))


def write_section(page, start, end, section):
    """Replace what lies between two markers, or add them at the page's end."""
    text = page.read_text() if page.exists() else "# Performance\n"
    if start not in text:
        text += f"\n{start}\n{end}\n"
    page.write_text(re.sub(f"(?s){start}.*{end}", lambda _: f"{start}\n\n{section}\n\n{end}", text))


def save(rows, path):
    """As much of pytest-benchmark's format as `read` needs."""
    cases = [{"name": name, "extra_info": row} for name, row in rows.items()]
    Path(path).write_text(json.dumps({"benchmarks": cases}))


def read(paths):
    saved = (each for path in paths for each in json.loads(Path(path).read_text())["benchmarks"])
    return {case_name(each["name"]): each["extra_info"] for each in saved}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    publish(read(sys.argv[1:]))
