"""Turns samples into medians, spreads and ratios, and those into tables and a chart."""

from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

# The ratio of the first figure to the second (or the figure itself), and the target that it must be below or above.
TARGETS: list[tuple[str, str | None, str, float]] = [
    ("new commit", "floor", "<=", 1.25),
    ("new commit, uv", "floor", "<=", 1.25),
    ("recipe", "new commit", ">=", 10),
    ("tuned recipe", "new commit", ">=", 4),
    ("recipe", "first build", ">=", 2),
    ("tuned recipe", "first build, uv", ">=", 1.5),
    ("start, grafted", "start, repacked", "<=", 1.05),
    ("memory of fatsqsh", None, "<=", 300),
    ("graft, 400,000 files", "graft, 40,000 files", "<=", 12),
    ("memory of a graft, 400,000 files", None, "<=", 1000),
    ("lookup", "import typer", "<=", 1.5),
    ("hit", "import typer", "<=", 1.5),
    ("lookup, 10,000 entries", "lookup", "<=", 1.1),
    ("hit, 10,000 entries", "hit", "<=", 1.1),
    ("prune, a seventh old, less start-up", "ls -l", "<=", 3),
    ("prune, all old, less start-up", "ls -l", "<=", 3),
    ("path calls of a lookup", None, "<=", 10),
]
CHARTED = (
    "recipe",
    "tuned recipe",
    "first build",
    "first build, uv",
    "new commit",
    "new commit, uv",
    "floor",
)


def summarise(samples: dict[str, list[float]]) -> dict[str, Any]:
    figures = {
        name: {
            "unit": _unit(name),
            "median": median(values),
            "min": min(values),
            "max": max(values),
            "runs": len(values),
        }
        for name, values in samples.items()
    }
    # Memory is judged by its peak.
    value = {
        name: max(values) if _unit(name) == "MB" else median(values)
        for name, values in samples.items()
    }
    for name in ("prune, a seventh old", "prune, all old"):
        if name in value:
            value[f"{name}, less start-up"] = value[name] - value["prune, start-up"]
    ratios = []
    for top, bottom, relation, target in TARGETS:
        if top in value and (bottom is None or bottom in value):
            ratio = value[top] / (value[bottom] if bottom else 1)
            met = ratio <= target if relation == "<=" else ratio >= target
            ratios.append(
                {
                    "of": top,
                    "to": bottom,
                    "value": ratio,
                    "target": f"{relation} {target}",
                    "met": met,
                }
            )
    return {"figures": figures, "ratios": ratios}


def print_tables(summary: dict[str, Any]) -> None:
    figures, ratios = (
        Table("Case", "Median", "Min", "Max", "Runs"),
        Table("Ratio", "Value", "Target (large base)", ""),
    )
    for name, figure in summary["figures"].items():
        cells = (f"{figure[column]:.3g} {figure['unit']}" for column in ("median", "min", "max"))
        figures.add_row(name, *cells, str(figure["runs"]))
    for ratio in summary["ratios"]:
        name = " / ".join(filter(None, (ratio["of"], ratio["to"])))
        ratios.add_row(
            name, f"{ratio['value']:.2f}", ratio["target"], "met" if ratio["met"] else "MISSED"
        )
    Console(width=100).print(figures, ratios)


def chart(summary: dict[str, Any], title: str) -> str:
    """An SVG of the builds' medians."""
    seconds = {name: summary["figures"][name]["median"] for name in CHARTED}
    parts = [f'<text x="16" y="28" font-weight="bold">{title}</text>']
    for row, (name, value) in enumerate(seconds.items()):
        y, width = 48 + 30 * row, 440 * value / max(seconds.values())
        ours = name.startswith(("first", "new"))
        parts += [
            f'<text x="190" y="{y + 15}" text-anchor="end">{"fatsqsh: " * ours}{name}</text>',
            f'<rect x="200" y="{y}" width="{width:.0f}" height="20" fill="{"#1f6feb" if ours else "#8c959f"}"/>',
            f'<text x="{206 + width:.0f}" y="{y + 15}">{value:.1f} s</text>',
        ]
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="266" font-family="sans-serif" font-size="14">'
    return "\n".join([head, '<rect width="720" height="266" fill="white"/>', *parts, "</svg>", ""])


def _unit(name: str) -> str:
    return "MB" if name.startswith("memory") else "calls" if name.startswith("path calls") else "s"
