"""Reads the data back out of a matplotlib figure that has been drawn, in the shape that E2B's SDKs expect."""

from __future__ import annotations

import re
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

    Chart = dict[str, Any]


def chart_of(figure: Any) -> Chart | None:
    charts = [chart_in(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure._suptitle and figure._suptitle.get_text(), "elements": charts}
    return charts[0] if charts else None


def chart_in(axes: Any) -> Chart:
    for read in (pie, bars, boxes, lines, scatter):
        if (chart := read(axes)) and chart["elements"]:
            break
    else:
        chart = {"type": "unknown", "elements": []}
    return {"title": axes.get_title() or None, **chart}


def of_class(name: str, things: Any) -> list[Any]:
    return [thing for thing in things if type(thing).__name__ == name]


def name_of(series: Any, number: int) -> str:
    label = series.get_label()
    return f"Group {number}" if not label or label.startswith("_") else str(label)


def labels(x: Any, y: Any) -> Chart:
    """A unit is what a label has in brackets at its end."""
    fields: Chart = {}
    for name, axis in (("x", x), ("y", y)):
        label = axis.get_label_text()
        unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
        fields.update({f"{name}_label": label or None, f"{name}_unit": unit and unit[1]})
    return fields


def scale_of(axis: Any) -> str:
    converter = type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def values_on(axis: Any, positions: Any) -> list[Any]:
    """Turns positions on an axis back into the dates, words or numbers that were plotted."""
    numbers, scale = [float(position) for position in positions], scale_of(axis)
    if scale == "datetime":
        to_date = sys.modules["matplotlib.dates"].num2date
        return [to_date(number).isoformat() if number == number else None for number in numbers]
    return list(axis.get_major_formatter().format_ticks(numbers)) if scale == "categorical" else numbers


def tick_near(axis: Any, position: float) -> str:
    """Names a bar or box after its tick. Along an axis of numbers, it has only its position."""
    ticks = list(zip(axis.get_ticklocs(), axis.get_ticklabels()))  # noqa: B905
    if ticks and type(axis.get_major_locator()).__name__ in ("FixedLocator", "StrCategoryLocator"):
        return str(min(ticks, key=lambda tick: abs(tick[0] - position))[1].get_text())
    value = values_on(axis, [position])[0]
    return value if isinstance(value, str) else f"{value:g}"


def points(kind: str, axes: Any, series: list[tuple[Any, Any]]) -> Chart:
    chart = {"type": kind, "elements": [], **labels(axes.xaxis, axes.yaxis)}
    for number, (artist, xy) in enumerate(series):
        pairs = zip(values_on(axes.xaxis, xy[:, 0]), values_on(axes.yaxis, xy[:, 1]))  # noqa: B905
        chart["elements"].append({"label": name_of(artist, number), "points": list(pairs)})
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        scale, ticks = scale_of(axis), [float(tick) for tick in axis.get_ticklocs()]
        chart[f"{name}_scale"] = scale
        chart[f"{name}_ticks"] = values_on(axis, ticks) if scale == "datetime" else ticks
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    return chart


def plotted(axes: Any) -> list[Any]:
    """Returns the lines that are data, unlike those of axhline."""
    return [line for line in axes.lines if line.get_transform() == axes.transData]


def lines(axes: Any) -> Chart:
    return points("line", axes, [(line, line.get_xydata()) for line in plotted(axes) if len(line.get_xydata())])


def scatter(axes: Any) -> Chart:
    return points(
        "scatter", axes, [(dots, dots.get_offsets()) for dots in of_class("PathCollection", axes.collections)]
    )


def pie(axes: Any) -> Chart:
    elements = [
        {"label": wedge.get_label(), "angle": round(abs(float(wedge.theta2 - wedge.theta1)), 4), "radius": wedge.r}
        for wedge in of_class("Wedge", axes.patches)
    ]
    return {"type": "pie", "elements": elements}


def bars(axes: Any) -> Chart:
    """Bars that lie are described as if they stood."""
    groups = of_class("BarContainer", axes.containers)
    lying = any(group.orientation == "horizontal" for group in groups)
    base, height = (axes.yaxis, axes.xaxis) if lying else (axes.xaxis, axes.yaxis)
    elements = []
    for number, group in enumerate(groups):
        for bar, value in zip(group, group.datavalues):  # noqa: B905
            middle = bar.get_y() + bar.get_height() / 2 if lying else bar.get_x() + bar.get_width() / 2
            elements.append({"label": tick_near(base, middle), "group": name_of(group, number), "value": float(value)})
    return {"type": "bar", "elements": elements, **labels(base, height)}


def boxes(axes: Any) -> Chart | None:
    """boxplot leaves only lines. For each box they are its outline, unless that is a patch, and then
    two whiskers from the quartiles outwards, their two caps, the median, and the outliers."""
    drawn = [line.get_xydata() for line in plotted(axes)]
    for along, base, height in ((0, axes.xaxis, axes.yaxis), (1, axes.yaxis, axes.xaxis)):
        elements, up = [], 1 - along
        for at in range(len(drawn) - 4):
            low, high, low_cap, high_cap, median = parts = drawn[at : at + 5]
            if any(len(part) != 2 for part in parts) or len({*low[:, along], *high[:, along]}) > 1:
                continue
            if {*low_cap[:, up]} != {low[1, up]} or {*high_cap[:, up]} != {high[1, up]}:
                continue
            place, after = low[0, along], drawn[at + 5 : at + 6]
            outliers = [y for dots in after if {*dots[:, along]} == {place} for y in dots[:, up]]
            elements.append(
                {
                    "label": tick_near(base, place),
                    "min": low[1, up],
                    "first_quartile": low[0, up],
                    "median": median[0, up],
                    "third_quartile": high[0, up],
                    "max": high[1, up],
                    "outliers": outliers,
                }
            )
        if elements:
            return {"type": "box_and_whisker", "elements": elements, **labels(base, height)}
    return None
