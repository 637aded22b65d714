"""Results as Markdown tables, and as plots: of whole steps, speed-ups, and time against memory."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.timing import Result


def _error(name: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2%}" if name.startswith("d ") else f"{value:.2g}"


def table(title: str, results: list[Result]) -> str:
    errors = list(dict.fromkeys(name for result in results for name in result.errors))
    has_floor = results[0].name.startswith("floor")
    ratio = "÷ floor" if has_floor else "speed-up"
    header = ["", "ms", ratio, "spread", "peak GiB", *(f"{name} error" for name in errors)]
    rows = [header, ["---"] + ["---:"] * (len(header) - 1)]
    for r in results:
        if r.failure is None:
            cells = [f"{r.milliseconds:.5g}", f"{r.ratio if has_floor else 1 / r.ratio:.3f}"]
            cells += [f"{r.spread:.0%}", f"{r.peak_gib:.2f}"]
            rows.append([r.name, *cells, *(_error(name, r.errors.get(name)) for name in errors)])
    lines = [f"### {title}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    for r in (r for r in results if r.kernels):
        kinds = ", ".join(f"{kind} {time:.0f}" for kind, time in r.kernels.items())
        lines += ["", f"Kernel ms of {r.name}: {kinds}."]
    if sampled := [f"{r.name} {r.sampling:.0f}" for r in results if r.sampling is not None]:
        lines += ["", f"Of which sampling, ms: {'; '.join(sampled)}."]
    if firsts := [f"{r.name} {r.first:.0f}" for r in results if r.first is not None]:
        lines += ["", f"The first step, ms: {'; '.join(firsts)}."]
    if missing := [f"{r.name} ({r.failure})" for r in results if r.failure]:
        lines += ["", f"Did not run: {'; '.join(missing)}."]
    return "\n".join(lines)


def speed_ups(results: list[Result]) -> dict[str, float]:
    """Of each contender that ran, over the first."""
    ran = [r for r in results if r.failure is None and not r.name.startswith("floor")]
    return {r.name: ran[0].ratio / r.ratio for r in ran}


def plot_steps(steps: list[Result], subtitle: str, path: Path) -> None:
    """A bar for each whole step, cut into its sampling and the rest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.45 * len(steps) + 2), layout="constrained")
    axes, names = figure.add_subplot(), [r.name for r in steps]
    sampling = [r.sampling / 1000 for r in steps]
    rest = [(r.milliseconds - r.sampling) / 1000 for r in steps]
    axes.barh(names, sampling, label="sampling", color="#1767b3")
    ends = axes.barh(names, rest, left=sampling, label="the update and all else", color="#e08a1e")
    sums = [f"{x:.1f} + {y:.1f} s" for x, y in zip(sampling, rest, strict=True)]
    axes.bar_label(ends, sums, fontsize=9, padding=4)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.2 * max(r.milliseconds for r in steps) / 1000)  # leaves room for a label
    axes.set_xlabel("seconds")
    axes.set_title(f"One step of GRPOTrainer\n{subtitle}", fontsize=10, wrap=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)


def plot_updates(workloads: Mapping[str, Mapping[str, float]], subtitle: str, path: Path) -> None:
    """A group of bars for each workload, from each contender's speed-up in it."""
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for bars in workloads.values() for name in bars))
    greys, blues = iter(["#c4c4c4", "#858585"]), iter(["#1767b3", "#86bbe8", "#5b9bd5", "#c3ddf4"])
    figure = Figure(figsize=(max(1.5 * len(workloads) + 1.5, 8), 3.8), layout="constrained")
    axes, width = figure.add_subplot(), 0.84 / len(names)
    for number, name in enumerate(names):
        ran = {i: bars[name] for i, bars in enumerate(workloads.values()) if name in bars}
        places = [i + (number - (len(names) - 1) / 2) * width for i in ran]
        color = next(blues if name.startswith("policyhead") else greys, None)
        drawn = axes.bar(places, list(ran.values()), width, label=name, color=color)
        labels = [f"{x:.2f}" if x < 10 else f"{x:.1f}" for x in ran.values()]
        axes.bar_label(drawn, labels, fontsize=8, padding=2)
    axes.set_xticks(range(len(workloads)), list(workloads))
    axes.set_ylabel("speed-up of a whole update")
    axes.set_title(f"The update alone, without sampling\n{subtitle}", fontsize=10, wrap=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.08)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def plot(cases: dict[str, list[Result]], subtitle: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, NullFormatter

    columns = min(3, len(cases))
    rows = -(-len(cases) // columns)
    figure = Figure(figsize=(max(4.4 * columns, 8), 3.5 * rows + 1), layout="constrained")
    styles: dict[str, dict[str, object]] = {}
    handles = {}
    for position, (title, results) in enumerate(cases.items(), start=1):
        axes = figure.add_subplot(rows, columns, position)
        for r in results[1:]:
            if r.failure is None:
                ours = r.name.startswith("policyhead")
                style = {"color": f"C{len(styles) % 10}", "marker": "*" if ours else "o"}
                style = styles.setdefault(r.name, style | {"s": 170 if ours else 45})
                handles[r.name] = axes.scatter(max(r.peak_gib, 1e-3), r.ratio, **style)
        axes.axhline(1, color="grey", linewidth=0.8, linestyle="--")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="peak memory, GiB", ylabel=f"time ÷ {results[0].name.partition(':')[0]}")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_title(title.replace(" (", "\n("), fontsize=9)
    figure.suptitle(subtitle, fontsize=10)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, fontsize=9)
    figure.savefig(path, dpi=110)
