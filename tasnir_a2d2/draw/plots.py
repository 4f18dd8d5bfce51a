"""A drive's bus signals and GPS track."""

from typing import TYPE_CHECKING, Any

import numpy as np

from devkit.arrays import UInt8s
from devkit.errors import if_present, needs_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from devkit.drive import Drive

_DEGREES = 180 / np.pi
# Each axis's label, and its signals with their factors from SI units.
_ROWS: dict[str, dict[str, float]] = {
    "speed (km/h)": {"vehicle_speed": 3.6},
    "steering wheel (°)": {"steering_wheel_angle": _DEGREES},
    "yaw rate (°/s)": {"angular_velocity_omega_z": _DEGREES},
    "acceleration (m/s²)": {"acceleration_x": 1, "acceleration_y": 1},
    "brake (bar)": {"brake_pressure": 1e-5},
}


def new_figure(width: float, height: float) -> "Figure":
    """In inches, at 120 pixels each. It touches none of pyplot's global state."""
    with needs_extra("viz-headless"):
        from matplotlib.figure import Figure
    return Figure((width, height), dpi=120, layout="constrained")


def pixels_of(figure: "Figure") -> UInt8s:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def bus_plots(drive: "Drive", start_us: int, end_us: int) -> UInt8s:
    """The main signals between two times, beside the GPS track. Left is positive."""
    bus, figure = drive.bus, new_figure(15, 8)
    figure.suptitle(f"{drive.scene}: bus signals (left is positive) and GPS")
    cells = figure.add_gridspec(len(_ROWS), 2, width_ratios=[3, 2])
    axes = None
    for row, (label, signals) in enumerate(_ROWS.items()):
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
    _track(figure.add_subplot(cells[:, 1]), drive, start_us, end_us)
    return pixels_of(figure)


def _track(axes: Any, drive: "Drive", start_us: int, end_us: int) -> None:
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
