"""The figures, and their Markdown tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    """A bound on the figure in ``column``."""

    column: str
    at_least: float | None = None
    at_most: float | None = None
    below: float | None = None

    def met_by(self, value: float) -> bool:
        return (
            (self.at_least is None or value >= self.at_least)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        bounds = (">=", self.at_least), ("<=", self.at_most), ("<", self.below)
        return " and ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)


@dataclass(frozen=True)
class Point:
    """Where a row's times are drawn: the chart's title, and the size in bytes."""

    chart: str
    size: int


@dataclass
class Row:
    """``figures`` maps a column's title, which includes its unit, to a value."""

    case: str
    figures: dict[str, float]
    target: Target | None = None
    point: Point | None = None
    met: bool | None = field(init=False)

    def __post_init__(self) -> None:
        self.met = self.target.met_by(self.figures[self.target.column]) if self.target else None


def charts(rows: Sequence[Row]) -> dict[str, dict[str, dict[int, float]]]:
    """For each chart, each contender's microseconds at each size."""
    found = {}
    for row in rows:
        for column, value in row.figures.items():
            if row.point and column.endswith(" (us)"):
                chart = found.setdefault(row.point.chart, {})
                chart.setdefault(column.removesuffix(" (us)"), {})[row.point.size] = value
    return found


def size_name(size: int) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if size >= scale:
            return f"{size / scale:g} {unit}"
    return f"{size} B"


def table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row.figures))
    lines = [["case", *columns, "target", "met"]]
    for row in rows:
        figures = [_number(row.figures[name]) if name in row.figures else "" for name in columns]
        target = f"{row.target.column} {row.target}" if row.target else ""
        lines.append([row.case, *figures, target, {True: "yes", False: "NO", None: ""}[row.met]])

    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    sides = ["<", *">" * len(columns), "<", "<"]
    layout = list(zip(sides, widths, strict=True))
    lines.insert(1, ["-" * (width - 1) + (":" if side == ">" else "-") for side, width in layout])
    template = "| " + " | ".join(f"{{:{side}{width}}}" for side, width in layout) + " |"
    return "\n".join(template.format(*line) for line in lines)


def _number(value: float) -> str:
    decimals = 0 if value >= 100 or isinstance(value, int) else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"
