"""The report's charts, as SVG. No text of the user's goes into them."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from ledger.arrays import Floats, Ints
from ledger.reading.queries.attempts import AttemptFacts
from ledger.reading.report.curve import LARGEST, Curve

_BLUE, _RED, _GREY, _AMBER, _PURPLE = "#2563a8", "#c62828", "#b4bac2", "#e09a1b", "#7d5ba6"
_GREEN = "#2e8b57"
_MOST_BARS = 200


def loss_chart(
    curve: Curve, spikes: Sequence[dict[str, Any]], steps: range, resumes: Sequence[int] = (), saves: Sequence[int] = ()
) -> str:
    axes = _axes(3.0, "step")
    axes.fill_between(curve.step, curve.low, curve.high, color=_BLUE, alpha=0.2, lw=0, label="range of the batches")
    axes.plot(curve.step, curve.mean, color=_BLUE, lw=1.2, marker="." if len(curve.step) < 30 else "", label="mean")
    _scale(axes, np.append(curve.low, curve.high))
    for spike in spikes:
        if math.isfinite(spike["value"]):
            style: dict[str, Any] = {"marker": "o", "facecolors": "none", "linewidths": 1.5, "label": "jump"}
            place: Any = np.clip(spike["value"], -LARGEST, LARGEST)
        else:
            axes.axvspan(spike["step"], spike["last_step"], color=_RED, alpha=0.12)
            style = {"marker": "X", "transform": axes.get_xaxis_transform(), "label": "not finite"}
            place = 0.96
        mark = axes.scatter([spike["step"]], [place], s=49, color=_RED, zorder=2, **style)
        # With a single URL, matplotlib 3.8 takes a faster way to draw, which leaves the link out.
        mark.set_urls([f"#step-{spike['step']}"] * 2)
    _mark_restarts(axes, _between_steps(resumes, steps), _between_steps(saves, steps))
    margin = max(1, len(steps)) / 100
    axes.set_xlim(steps.start - margin, max(steps.start, steps.stop - 1) + margin)
    return _svg(axes)


def _between_steps(following: Sequence[int], steps: range) -> Floats:
    """The places just before those steps, but for any that would lie on top of another."""
    places = (np.array(following, np.float64) - 0.5).clip(steps.start, max(steps.start, steps.stop - 1))
    return np.asarray(places[np.unique(places * _MOST_BARS // max(1, len(steps)), return_index=True)[1]])


def _mark_restarts(axes: Axes, resumes: Floats, saves: Floats) -> None:
    along = axes.get_xaxis_transform()
    if len(saves):
        style: dict[str, Any] = {"marker": 6, "ls": "", "color": _GREEN, "transform": along, "clip_on": False}
        axes.plot(saves, np.full(len(saves), 0.045), label="checkpoint", gid="checkpoints", **style)
    if len(resumes):
        axes.vlines(resumes, 0, 1, _PURPLE, "dashed", lw=1, transform=along, label="resume", gid="resumes", zorder=1)


def attempts_chart(attempts: Sequence[AttemptFacts]) -> str:
    axes = _axes(min(4.0, 1.0 + 0.25 * len(attempts)), "step")
    kept = [(attempt.number, attempt.kept) for attempt in attempts]
    lost = [(attempt.number, range(attempt.kept.stop, attempt.steps.stop)) for attempt in attempts]
    for bars, color, label in (kept, _BLUE, "in the history"), (lost, _AMBER, "rolled back"):
        if bars := [(number, steps) for number, steps in bars if steps]:
            numbers, starts, stops = zip(*((number, steps.start, steps.stop) for number, steps in bars), strict=True)
            axes.hlines(numbers, starts, stops, color=color, lw=max(1, min(11, 150 / len(attempts))), label=label)
    if links := [(each.steps.start, each.parent, each.number) for each in attempts if each.parent is not None]:
        axes.vlines(*zip(*links, strict=True), color="#444", lw=0.7, ls=":", label="resumed from")
    axes.set_ylim(attempts[-1].number + 0.6, attempts[0].number - 0.6)
    axes.set_ylabel("attempt")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _svg(axes)


def coverage_chart(epochs: pa.Table, unit: str | None) -> str:
    """Stacked shares of each pass's dataset, or for a stream its counts of that `unit`.

    In a long run, a bar is the mean of several passes.
    """
    in_order = bool((np.diff(epochs["epoch"].to_numpy()) == 1).all())
    axes = _axes(2.0, "epoch" if in_order else "pass")
    starts = np.arange(0, len(epochs), -(-len(epochs) // _MOST_BARS))
    edges = np.append(starts, len(epochs))
    places = edges - 0.5 + epochs["epoch" if in_order else "pass"][0].as_py()
    bottom = np.zeros(len(starts))
    colors = {"seen": _BLUE, "skipped": _AMBER, "excluded": _PURPLE, "missed": _GREY}
    counts = {name: epochs[name].fill_null(0).to_numpy() for name in colors}
    scale = 1 if unit else 100 / np.maximum(1, sum(counts.values()))
    for name, color in colors.items():
        share = np.add.reduceat(counts[name] * scale, starts) / np.diff(edges)
        if share.any():
            axes.stairs(bottom + share, places, baseline=bottom, fill=True, color=color, label=name)
        bottom = bottom + share
    top = max(1, bottom.max()) if unit else 100
    if len(epochs) <= 60:
        axes.vlines(places, 0, top, color="white", lw=2)
    axes.set_ylim(0, top)
    axes.set_ylabel(unit or "% of the dataset")
    return _svg(axes)


def share_chart(edges: Ints, shares: Floats, colors: Sequence[str]) -> str:
    """Stacked. `shares` has a row for each color, and a column for each stretch of steps between two `edges`."""
    axes, tops = _axes(2.4, "step"), 100 * np.cumsum(shares, axis=0)
    for top, share, color in zip(tops, shares, colors, strict=True):
        axes.stairs(top, edges, baseline=top - 100 * share, fill=True, color=color, lw=0)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, 100), ylabel="% of the samples")
    return _svg(axes)


def means_chart(edges: Ints, means: Floats, colors: Sequence[str]) -> str:
    """A line for each row of `means`, through those of its stretches that have a finite one."""
    axes, middles = _axes(2.8, "step"), (edges[:-1] + edges[1:] - 1) / 2
    for row, color in zip(means, colors, strict=True):
        at = np.flatnonzero(np.isfinite(row))
        axes.plot(middles[at], row[at].clip(-LARGEST, LARGEST), color=color, lw=1.3, marker="." * (len(at) < 30))
    _scale(axes, means[np.isfinite(means)].clip(-LARGEST, LARGEST))
    axes.set_xlim(edges[0], edges[-1])
    return _svg(axes)


def _scale(axes: Axes, values: Floats) -> None:
    if len(values) and values.min() > 0 and values.max() > 30 * values.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))


def _axes(height: float, across: str) -> Axes:
    axes = Figure(figsize=(11, height), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(across)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return axes


def _svg(axes: Axes) -> str:
    handles, labels = axes.get_legend_handles_labels()
    if each := dict(zip(labels, handles, strict=True)):
        axes.legend(each.values(), each, loc="lower right", bbox_to_anchor=(1, 1), ncols=6, frameon=False)
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ledger"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    # A mark leads to its row on this page, not to a new tab.
    return svg[svg.index("<svg") :].replace(' target="_blank"', "")
