"""The table and the plot of a comparison. The first server is set against the best of the others."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

COLORS = ("#1f6feb", "#8c959f", "#d4a72c", "#bf8bff", "#4ac26b", "#fa7970")


@dataclass
class Row:
    work: str
    unit: str
    higher_is_better: bool = False
    limit: float | None = None
    runs: dict[str, list[float]] = field(default_factory=dict)  # by server

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in self.runs.items()}

    def advantage(self, value: float, over: float) -> float:
        return value / over if self.higher_is_better else over / value

    def cell(self, name: str) -> str:
        if not (values := self.runs.get(name)):
            return "–"
        median = statistics.median(values)
        return _number(median) + (f" ±{(max(values) - min(values)) / 2 / median:.0%}" if values[1:] else "")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: list[Row], names: list[str]) -> str:
    lines = [["work", "unit", *names, "against the best other", "limit", "share of the limit"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        others = row.medians()
        own = others.pop(names[0], None)
        ratio = (
            f"**{min(row.advantage(own, other) for other in others.values()):.2f}x**"
            if own and others
            else ""
        )
        limit = (
            [_number(row.limit), f"{row.advantage(own, row.limit):.0%}"] if own and row.limit else ["", ""]
        )
        lines.append([row.work, row.unit, *map(row.cell, names), ratio, *limit])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(rows: list[Row], names: list[str], caption: str, path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    height = -(-len(rows) // 3)
    figure = Figure(figsize=(10, height * (1 + 0.3 * len(names)) + 0.4), layout="constrained")
    figure.supxlabel(
        f"{caption}\nWhiskers span the runs. The dashed line is the hardware's limit.", fontsize=8
    )
    for index, row in enumerate(rows):
        axes, medians = figure.add_subplot(height, 3, index + 1), row.medians()
        values = [medians.get(name, 0) for name in names]
        runs = [row.runs.get(name, [0]) for name in names]
        errors = [
            [abs(pick(some) - value) for some, value in zip(runs, values, strict=True)] for pick in (min, max)
        ]
        bars = axes.barh(names, values, xerr=errors, color=COLORS)
        axes.bar_label(bars, [_number(value) if value else "–" for value in values], padding=3, fontsize=9)
        if row.limit:
            axes.axvline(row.limit, color="black", linestyle="--", linewidth=1)
        better = "higher" if row.higher_is_better else "lower"
        axes.set_title(f"{row.work}\n{row.unit}, {better} is better", fontsize=9, loc="left")
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
