"""Results as Markdown tables, and as a plot of time against memory."""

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
    if missing := [f"{r.name} ({r.failure})" for r in results if r.failure]:
        lines += ["", f"Did not run: {'; '.join(missing)}."]
    return "\n".join(lines)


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
