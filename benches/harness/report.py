"""The Markdown table."""

from statistics import median
from typing import Any

from .plan import Group, Target

Results = dict[str, Any]


def series(results: Results, figure: str) -> tuple[str, dict[int, float]]:
    """A figure's field, and its value in each round that has one."""
    case, _, field = figure.partition(":")
    field = field or "p50_ns"
    return field, {run["round"]: run[field] for run in results["cases"].get(case, [])}


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(value: float) -> str:
    return f"{value:.3f}" if value < 0.2 else f"{value:.2f}"


def quantity(value: float, field: str) -> str:
    if field == "bytes_per_s":
        return f"{digits(value / 1e9)} GB/s"
    if field.endswith(("ops_per_s", "samples_per_s")):
        return f"{digits(value / 1e6)} M/s" if value >= 1e6 else f"{digits(value / 1e3)} k/s"
    if field.endswith("bytes_per_row"):
        return f"{digits(value)} bytes"
    if field.endswith("_bytes"):
        return f"{digits(value / (1 << 20))} MiB"
    if field.endswith("auc"):
        return f"{value:.4f}"
    if field.endswith("_percent"):
        return f"{value:.2f}%"
    unit, scale = ("ms", 1e6) if value >= 1e6 else ("µs", 1e3) if value >= 1e3 else ("ns", 1)
    return f"{digits(value / scale)} {unit}"


def row(results: Results, target: Target) -> list[str]:
    """The label, both medians, the median ratio, its range, the target and the verdict."""
    field, ours = series(results, target.ours)
    cells = [quantity(median(ours.values()), field) if ours else ""]
    sign = "≥" if target.goal in (">=", "faster") else "≤"
    if target.theirs is None:
        values, goal = list(ours.values()), f"{sign} {quantity(target.bound, field)}"
        cells += ["", "", " to ".join(quantity(end(values), field) for end in (min, max) if values)]
    elif target.goal in ("within", "behind"):
        field, theirs = series(results, target.theirs)
        values = [ours[number] - theirs[number] for number in ours if number in theirs]
        form = "{:+.2f} points" if field.endswith("_percent") else "{:+.4f}"
        words = "within " if target.goal == "within" else "≥ -"
        goal = "" if target.bound is None else f"{words}{target.bound:g}"
        cells.append(quantity(median(theirs.values()), field) if theirs else "")
        cells.append(form.format(median(values)) if values else "")
        cells.append(" to ".join(form.format(end(values)) for end in (min, max) if values))
        values = [abs(value) if target.goal == "within" else -value for value in values]
    else:
        field, theirs = series(results, target.theirs)
        over, under = (theirs, ours) if target.goal == "faster" else (ours, theirs)
        values = [over[number] / under[number] for number in over if number in under]
        times = "x faster" if target.goal == "faster" else "x"
        goal = "" if target.bound is None else f"{sign} {target.bound:.3g}{times}"
        cells.append(quantity(median(theirs.values()), field) if theirs else "")
        cells.append(f"{ratio(median(values))}{times}" if values else "")
        cells.append(f"{ratio(min(values))} to {ratio(max(values))}" if values else "")
    if 0 < len(values) < results["rounds"]:
        cells[-1] = "1 round" if len(values) == 1 else f"{cells[-1]}, {len(values)} rounds"
    if not values:
        verdict = "not run"
    elif target.bound is None:
        verdict = ""
    else:
        met = median(values) <= target.bound if sign == "≤" else median(values) >= target.bound
        verdict = "met" if met else "**missed**"
    return [target.label, *cells, goal, verdict]


def table(rows: list[list[str]]) -> list[str]:
    heading = ["Case", "Sparsewire", "Against", "Ratio", "Range", "Target", "Result"]
    rule = ["---", "--:", "--:", "--:", "--:", "--:", "---"]
    return [f"| {' | '.join(cells)} |" for cells in (heading, rule, *rows)]


def markdown(results: Results, groups: list[Group]) -> str:
    settings, runs = (
        results["settings"],
        [run for case in results["cases"].values() for run in case],
    )
    lines = ["# Results", "", f"`{results['command']}`", ""]
    lines.append(f"{results['machine']}, cores {' and '.join(map(str, settings['cpus']))}.")
    lines.append(
        f"Rounds: {results['rounds']}, of {settings['seconds']:g} s a case. Tables have "
        f"{settings['rows']:,} rows of 32 values, and grow to {settings['growth_rows']:,} rows."
    )
    if pages := {run["huge_pages"] for run in runs if "mapped_reads" in run}:
        sizes = " or ".join("huge" if huge else "small" for huge in sorted(pages))
        lines.append(f"They were on {sizes} pages. Every push runs Adagrad, except the dense SGD.")
    if settings["quick"] or any(run.get("machine", {}).get("debug_build") for run in runs):
        lines += ["", "**This was a quick run or a debug build. Its figures mean nothing.**"]

    verdicts = []
    for group in (group for group in groups if group.targets):
        lines += ["", f"## {group.title}", "", *([group.note, ""] if group.note else [])]
        rows = [row(results, target) for target in group.targets]
        lines += table(rows)
        verdicts += [cells[-1] for cells in rows if cells[-2]]
    lines += ["", f"Met {verdicts.count('met')} of {len(verdicts)} targets."]
    for title, key in (("Skipped", "skipped"), ("Failed", "failed")):
        if results[key]:
            lines += ["", f"## {title}", ""]
            lines += [f"- `{name}`: {why.splitlines()[0]}" for name, why in results[key].items()]
    return "\n".join(lines) + "\n"
