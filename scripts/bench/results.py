"""Turns samples into medians, spreads and ratios, and those into tables."""

from dataclasses import dataclass
from statistics import median

from rich.console import Console
from rich.table import Table

# Each row names a figure, the figure to divide it by (if any), and the bound for the result.
TARGETS: list[tuple[str, str | None, str, float]] = [
    ("new commit", "floor", "<=", 1.25),
    ("new commit, uv", "floor", "<=", 1.25),
    ("recipe", "new commit", ">=", 10),
    ("tuned recipe", "new commit", ">=", 4),
    ("recipe", "first build", ">=", 2),
    ("tuned recipe", "first build, uv", ">=", 1.5),
    ("recipe", "layered: new commit", ">=", 25),
    ("recipe", "layered: first build", ">=", 3.5),
    ("layered: requirement added", "layered: first build", "<=", 0.333),
    ("layered: requirement changed", "layered: first build", "<=", 0.333),
    ("layered: requirement removed", "layered: first build", "<=", 0.333),
    ("layered: expired layer", "layered: first build", "<=", 0.333),
    ("builds of a source package beside a change", None, "<=", 0),
    ("large wheel, uv", "untar and unzip", "<=", 1.5),
    ("next large wheel, uv", "large wheel, uv", "<=", 1),
    ("next large wheel, pip", "large wheel, pip", "<=", 1),
    ("size of the next large wheel", "size of the large wheel", "<=", 0.01),
    ("size of the next checkout", "size of the checkout", "<=", 0.02),
    ("layers of commit 200", "layers of commit 2", "<=", 1),
    ("edit: buildah and export", "edit: Dockerfile", ">=", 5),
    ("edit: buildah and export", "edit: Dockerfile, fat", ">=", 5),
    ("edit: buildah and tuned export", "edit: Dockerfile", ">=", 5),
    ("edit: Dockerfile", "edit: TOML", "<=", 1.5),
    ("edit: Dockerfile, fat", "edit: TOML, fat", "<=", 1.5),
    ("live: edit", "live: hit", "<=", 1.2),
    ("plain pyxis: stub", "plain pyxis: fat image", "<=", 0.05),
    ("plain pyxis: importer", "plain pyxis: fat image", "<=", 0.05),
    ("downloads by 16 imports", None, "<=", 1),
    ("downloads by the importer", None, "<=", 0),
    ("imports: enter, warm node", "imports: venv", "<=", 1.1),
    ("imports: hook, warm node", "imports: venv", "<=", 1.1),
    ("size read of the images below it", None, "<=", 0.2),
    ("first job, local: cold node", "first job, local: no node cache", "<=", 1.1),
    ("first job, 2 ms: cold node", "first job, 2 ms: no node cache", "<=", 1.1),
    ("32 nodes, warm, slow storage", "32 nodes, warm, fast storage", "<=", 1.05),
    ("warm builder: one more, uv", "warm builder: hit of run", "<=", 4),
    ("warm builder: one more, pip", "warm builder: hit of run", "<=", 8),
    ("warm builder: first build, uv", "venv: first install", "<=", 1.1),
    ("imports, warm mount", "imports, unpacked", "<=", 1.2),
    ("imports, 2 ms, second job", "imports, warm mount", "<=", 1.3),
    ("imports, 10 ms, second job", "imports, warm mount", "<=", 1.3),
    ("compile, second job", "compile, second run, plain", "<=", 1.2),
    ("size for a requirement added", "size of the dependency layer", "<=", 0.05),
    ("size for a requirement changed", "size of the dependency layer", "<=", 0.05),
    ("size for a requirement removed", "size of the dependency layer", "<=", 0.05),
    ("enter: start", "pyxis: start", "<=", 0.1),
    ("enter: allocation held", "pyxis: allocation held", "<=", 0.2),
    ("enter: allocation held", "pyxis mounting: allocation held", "<=", 1),
    ("enter: imports", "pyxis: imports", "<=", 1.2),
    ("start, grafted", "start, repacked", "<=", 1.05),
    ("memory of fatsqsh", None, "<=", 300),
    ("graft, 400,000 files", "graft, 40,000 files", "<=", 12),
    ("memory of a graft, 400,000 files", None, "<=", 1000),
    ("lookup", "import typer", "<=", 1.4),
    ("hit", "import typer", "<=", 1.5),
    ("lookup, 10,000 entries", "lookup", "<=", 1.1),
    ("hit, 10,000 entries", "hit", "<=", 1.1),
    ("prune, a seventh old, less start-up", "ls -l", "<=", 3),
    ("prune, all old, less start-up", "ls -l", "<=", 3),
    ("key, 20,000 files", "git status and start-up", "<=", 1.5),
    ("path calls of a lookup", None, "<=", 10),
]


@dataclass(frozen=True)
class Figure:
    unit: str
    median: float
    min: float
    max: float
    runs: int


@dataclass(frozen=True)
class Ratio:
    of: str
    to: str | None  # None where the figure itself has the target
    value: float
    target: str
    met: bool


@dataclass(frozen=True)
class Summary:
    figures: dict[str, Figure]
    ratios: list[Ratio]


def summarise(samples: dict[str, list[float]]) -> Summary:
    figures = {
        name: Figure(_unit(name), median(values), min(values), max(values), len(values))
        for name, values in samples.items()
    }
    return Summary(figures, _ratios(_judged_values(figures)))


def _judged_values(figures: dict[str, Figure]) -> dict[str, float]:
    """The one number of each case that meets its target or not: the median, or memory's peak."""
    values = {}
    for name, figure in figures.items():
        values[name] = figure.max if figure.unit == "MB" else figure.median
    for name in ("prune, a seventh old", "prune, all old"):
        if name in values:
            values[f"{name}, less start-up"] = values[name] - values["prune, start-up"]
    if "git status" in values:
        values["git status and start-up"] = values["git status"] + values["key, start-up"]
    return values


def _ratios(values: dict[str, float]) -> list[Ratio]:
    ratios = []
    for top, bottom, relation, target in TARGETS:
        if top not in values or (bottom and bottom not in values):
            continue  # this run left that part out
        value = values[top]
        if bottom:
            value /= values[bottom]
        met = value <= target if relation == "<=" else value >= target
        ratios.append(Ratio(top, bottom, value, f"{relation} {target}", met))
    return ratios


def print_tables(summary: Summary) -> None:
    figures = Table("Case", "Median", "Min", "Max", "Runs")
    for name, figure in summary.figures.items():
        cells = [f"{value:.3g} {figure.unit}" for value in (figure.median, figure.min, figure.max)]
        figures.add_row(name, *cells, str(figure.runs))
    ratios = Table("Ratio", "Value", "Target (large base)", "")
    for ratio in summary.ratios:
        name = ratio.of
        if ratio.to:
            name += f" / {ratio.to}"
        ratios.add_row(name, f"{ratio.value:.3g}", ratio.target, "met" if ratio.met else "MISSED")
    Console(width=100).print(figures, ratios)


def _unit(name: str) -> str:
    if name.startswith(("memory", "size")):
        return "MB"
    if name.startswith("path calls"):
        return "calls"
    if name.startswith(("builds of", "layers of", "downloads by", "packages in")):
        return name.split()[0]
    return "s"
