"""Matplotlib plots: a drive's bus signals and GPS track, the sensor rig, and dataset statistics.

Matplotlib is imported only when a figure is made, since it belongs to an extra.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from devkit.arrays import Floats, Ints, UInt8s
from devkit.errors import RequestError, if_present, needs_extra
from devkit.geometry.rig import ROAD_Z, Rig
from devkit.writing import atomic
from tasnir_a2d2.draw.birds_eye import EGO

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from devkit.core.drive import Drive

_DEGREES = 180 / np.pi
# The label of each bus plot, and its signals with the factors that convert them from SI units.
BUS_PLOTS: dict[str, dict[str, float]] = {
    "speed (km/h)": {"vehicle_speed": 3.6},
    "steering wheel (°)": {"steering_wheel_angle": _DEGREES},
    "yaw rate (°/s)": {"angular_velocity_omega_z": _DEGREES},
    "acceleration (m/s²)": {"acceleration_x": 1, "acceleration_y": 1},
    "brake (bar)": {"brake_pressure": 1e-5},
}
_REACH_M = 12  # how far the plot of the rig extends from the car
_LIDAR_HALF_FIELD = np.radians(15)  # half of a VLP-16's vertical field of view
_MAX_CURVES = 4
_ROW_INCHES = 3.6


def bus_plots(drive: "Drive", start_us: int, end_us: int) -> UInt8s:
    """Plot a drive's main bus signals between two times beside its GPS track, as an RGB image."""
    bus, figure = drive.bus, _new_figure(15, 8)
    figure.suptitle(f"{drive.scene}: bus signals (left is positive) and GPS")
    cells = figure.add_gridspec(len(BUS_PLOTS), 2, width_ratios=[3, 2])
    axes = None
    for row, (label, signals) in enumerate(BUS_PLOTS.items()):
        axes = figure.add_subplot(cells[row, 0], sharex=axes, ylabel=label)
        axes.grid(alpha=0.3)
        for name in sorted(signals.keys() & bus.keys()):
            times = bus[name].timestamps_us
            shown = (times >= start_us) & (times <= end_us)
            seconds = (times[shown] - drive.start_us) / 1e6
            axes.plot(seconds, bus[name].values[shown] * signals[name], linewidth=1, label=name)
        if len(axes.lines) > 1:
            axes.legend(loc="upper right")
        elif not axes.lines:
            axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
    figure.axes[-1].set_xlabel("seconds from the first image")
    _plot_track(figure.add_subplot(cells[:, 1]), drive, start_us, end_us)
    return _figure_pixels(figure)


def _plot_track(axes: Any, drive: "Drive", start_us: int, end_us: int) -> None:
    axes.set(xlabel="east (m)", ylabel="north (m)")
    axes.set_aspect("equal", adjustable="datalim")
    axes.grid(alpha=0.3)
    if (gps := if_present(drive.gps)) is None:
        axes.set_title("no GPS")
        return
    east, north = gps.east_north().T
    shown = (gps.timestamps_us >= start_us) & (gps.timestamps_us <= end_us)
    axes.plot(east, north, color="0.75", linewidth=1, zorder=1)
    seconds = (gps.timestamps_us[shown] - drive.start_us) / 1e6
    axes.figure.colorbar(axes.scatter(east[shown], north[shown], 14, seconds), label="seconds")
    axes.set_title(f"track from {gps.latitude[0]:.5f}° N, {gps.longitude[0]:.5f}° E")


def lidars_reaching(rig: Rig, xyz: Floats) -> Ints:
    """Count the lidars whose field of view contains each (..., 3) point of the vehicle frame."""
    counts = np.zeros(xyz.shape[:-1], np.int64)
    for name in rig.lidars:
        local = rig.transform(target=f"lidar/{name}", source="vehicle").apply(xyz)
        counts += abs(local[..., 2]) <= np.linalg.norm(local, axis=-1) * np.sin(_LIDAR_HALF_FIELD)
    return counts


def rig_plot(rig: Rig) -> UInt8s:
    """Plot the cameras' fields of view and the lidars' blind spots from above, as an RGB image."""
    figure = _new_figure(15, 7.4)
    cameras, lidars = figure.subplots(1, 2)
    _plot_fields_of_view(cameras, rig)
    _plot_blind_spots(lidars, rig)
    for axes in cameras, lidars:
        axes.fill(*EGO.T, facecolor="white", edgecolor="black", zorder=3)
        for kind, marker, color in ("lidar", "o", "tab:green"), ("camera", ".", "tab:orange"):
            positions = [m.translation[:2] for f, m in rig.mounts.items() if f.startswith(kind)]
            x, y = np.reshape(positions, (-1, 2)).T
            axes.scatter(x, y, 70, color, marker=marker, zorder=4, label=kind)
        reach = -_REACH_M, _REACH_M
        axes.set(xlim=reach, ylim=reach, aspect=1, xlabel="x, forward (m)", ylabel="y, left (m)")
        axes.legend(loc="lower left", fontsize=9)
    return _figure_pixels(figure)


def _plot_fields_of_view(axes: Any, rig: Rig) -> None:
    axes.set_title("cameras: horizontal fields of view")
    for name, camera in rig.cameras.items():
        across = np.linspace(0, camera.width - 1, 41)
        rays = camera.unproject(np.column_stack([across, np.full(41, camera.matrix[1, 2])]))
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        field = np.degrees(np.arccos(rays[0] @ rays[-1]))
        reach = _REACH_M * (0.85 if camera.model == "telecam" else 0.65)
        fan = rig.mounts[camera.frame].apply(np.vstack([np.zeros(3), rays * reach]))
        axes.fill(*fan[:, :2].T, alpha=0.3, label=f"{name}, {field:.0f}°")


def _plot_blind_spots(axes: Any, rig: Rig) -> None:
    axes.set_title("lidars that reach the road (black: none; the car's own shadow aside)")
    x, y = np.meshgrid(*[np.linspace(-_REACH_M, _REACH_M, 480)] * 2)
    counts = lidars_reaching(rig, np.dstack([x, y, np.full(x.shape, ROAD_Z)]))
    levels = np.arange(len(rig.lidars) + 2) - 0.5
    shades = ["#1b1e27", "#dbe9f6", "#b5d4e9", "#7fb9da", "#4a98c9", "#2070b4"]
    regions = axes.contourf(x, y, counts, levels, colors=shades)
    axes.figure.colorbar(regions, ticks=range(len(rig.lidars) + 1), shrink=0.8, label="lidars")


class StatisticsSheet:
    """A page of dataset statistics, modelled on Figures 6 and 7 of the A2D2 paper.

    Make it before reading the data, so that a wrong file name or a missing extra fails at once.
    """

    def __init__(self, out: Path) -> None:
        is_folder = out.is_dir() or not out.suffix
        if not is_folder and out.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise RequestError(f"{out} is neither a folder nor a .png, .svg or .pdf file.")
        self._image = out / "stats.png" if is_folder else out
        self._json = out / "stats.json" if is_folder else None
        self._figure = _new_figure(13, _ROW_INCHES)

    def write(self, statistics: dict[str, Any]) -> None:
        """Plot the result of `ta.stats` and save it. A folder also gets the numbers as JSON."""
        _plot_statistics(self._figure, statistics)
        with atomic(self._image) as path:
            self._figure.savefig(path)
        if self._json:
            with atomic(self._json) as path:
                path.write_text(json.dumps(statistics) + "\n")


def _plot_statistics(figure: Any, statistics: dict[str, Any]) -> None:
    boxes = statistics["boxes"]
    bars = {
        "Pixels": {name: entry["pixels"] for name, entry in statistics["classes"].items()},
        "Instances": statistics["instances"],
        "3D boxes": {name: entry["count"] for name, entry in boxes.items()},
    }
    wanted = [["Pixels"], ["Instances", "3D boxes"]]
    rows = [shown for row in wanted if (shown := [title for title in row if bars[title]])]
    rows += [["distances", "azimuths"]] * bool(boxes)
    rows += [list(statistics["vegetation"])] * bool(statistics["vegetation"])
    figure.set_figheight(_ROW_INCHES * max(1, len(rows)))
    figure.suptitle(f"{statistics['frames']:,} frame" + "s" * (statistics["frames"] != 1))
    panels = figure.subplot_mosaic([[row[0], row[-1]] for row in rows]) if rows else {}
    for title in bars.keys() & panels.keys():
        _plot_bars(panels[title], title, bars[title])
    if statistics["instances"] and statistics["frames_with"]["derived_instances"]:
        panels["Instances"].set_title("Instances by class (derived, without crowd regions)")
    if boxes:
        _plot_histograms(panels["distances"], boxes, "distances", statistics["distance_edges_m"])
        _plot_histograms(panels["azimuths"], boxes, "azimuths", statistics["azimuth_edges_deg"])
        panels["distances"].set(title="Box distances", xlabel="metres from the camera")
        panels["azimuths"].set(title="Box azimuths", xlabel="degrees (left is positive)")
        panels["azimuths"].invert_xaxis()
    for name, entry in statistics["vegetation"].items():
        _plot_index(panels[name], name.upper(), entry)


def _plot_index(axes: Any, name: str, entry: dict[str, Any]) -> None:
    """Plot the histogram of a vegetation index, with its mean."""
    shares = 100 * np.array(entry["histogram"]) / entry["pixels"]
    axes.stairs(shares, entry["edges"], fill=True, color="tab:green")
    axes.axvline(entry["mean"], color="black", linewidth=1, label=f"mean {entry['mean']:z.2f}")
    axes.set(title=f"{name} of the pixels that have NIR", xlabel=name, ylabel="% of the pixels")
    axes.set_axisbelow(True)
    axes.grid(alpha=0.3)
    axes.legend()


def _plot_bars(axes: Any, title: str, counts: Mapping[str, int]) -> None:
    names = sorted(filter(counts.__getitem__, counts), key=counts.__getitem__, reverse=True)
    absent = len(counts) - len(names)
    axes.set_title(f"{title} by class" + f" ({absent} more do not occur)" * bool(absent))
    heights = [counts[name] for name in names]
    axes.bar(range(len(names)), heights)
    axes.locator_params(axis="y", integer=True)
    if heights and heights[0] > 20 * heights[-1]:
        axes.set(yscale="log", ylim=(10 ** np.floor(np.log10(heights[-1] / 2)), 2 * heights[0]))
    axes.set_xticks(range(len(names)), map(_escaped, names), rotation=40, ha="right")
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.3)


def _plot_histograms(axes: Any, boxes: dict[str, Any], histogram: str, edges: list[int]) -> None:
    """Plot one histogram for each of the most frequent categories, over the bins that they use."""
    shown = dict(list(boxes.items())[:_MAX_CURVES])
    used = np.flatnonzero(np.sum([entry[histogram] for entry in shown.values()], axis=0))
    first, last = used[0], used[-1] + 1
    for name, entry in shown.items():
        shares = 100 * np.array(entry[histogram][first:last]) / entry["count"]
        label = f"{_escaped(name)} ({entry['count']:,})"
        axes.stairs(shares, edges[first : last + 1], linewidth=1.6, label=label)
    axes.set_ylabel("% of the class")
    axes.grid(alpha=0.3)
    axes.legend()


def _escaped(name: str) -> str:
    """Escape dollar signs, since Matplotlib reads the text between them as a formula."""
    return name.replace("$", r"\$")


def _new_figure(width: float, height: float) -> "Figure":
    """Make a figure of this size in inches, at 120 dpi, without using pyplot's global state."""
    with needs_extra("viz-headless"):
        from matplotlib.figure import Figure
    return Figure((width, height), dpi=120, layout="constrained")


def _figure_pixels(figure: "Figure") -> UInt8s:
    """Render a figure as (H, W, 3) uint8 RGB."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
