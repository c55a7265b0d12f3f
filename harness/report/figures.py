"""The one place that touches matplotlib's set-up: a small chart, as an image that the page can hold."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

BLUE, ORANGE, GREEN, RED, GREY = "#1f66b2", "#c96a00", "#1b7a43", "#b3261e", "#5d6673"
# Told apart with any kind of colour vision.
SERIES = (BLUE, ORANGE, "#009e73", "#8b4a9e", "#56b4e9", "#222222")

_STYLE = Path(__file__).parent / "templates" / "charts.mplstyle"


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    # A data URL. As an image, nothing in a chart can run or reach into the page.
    image: str


def chart(title: str, caption: str, labels: tuple[str, str], draw: Callable[[Axes], None]) -> Chart:
    with matplotlib.rc_context(fname=_STYLE):
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=labels[0], ylabel=labels[1])
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        draw(axes)
        if names := axes.get_legend_handles_labels()[1]:
            columns = min(len(names), 8 if max(map(len, names)) < 6 else 4 if max(map(len, names)) < 9 else 3)
            figure.legend(loc="outside upper center", ncols=columns, handlelength=1.3, columnspacing=1, borderpad=0)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(title, caption, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())
