"""The sensors from above: what the cameras see, and where no lidar reaches the road."""

from typing import Any

import numpy as np

from devkit.arrays import Floats, Ints, UInt8s
from devkit.geometry.rig import ROAD_Z, Rig
from tasnir_a2d2.draw.birds_eye import EGO
from tasnir_a2d2.draw.plots import new_figure, pixels_of

_REACH_M = 12
_LIDAR_HALF_FIELD = np.radians(15)  # a VLP-16's


def lidars_reaching(rig: Rig, xyz: Floats) -> Ints:
    """How many lidars have each (..., 3) point of the vehicle frame in their field."""
    counts = np.zeros(xyz.shape[:-1], np.int64)
    for name in rig.lidars:
        local = rig.transform(target=f"lidar/{name}", source="vehicle").apply(xyz)
        counts += abs(local[..., 2]) <= np.linalg.norm(local, axis=-1) * np.sin(_LIDAR_HALF_FIELD)
    return counts


def rig_plot(rig: Rig) -> UInt8s:
    figure = new_figure(15, 7.4)
    cameras, lidars = figure.subplots(1, 2)
    _fields_of_view(cameras, rig)
    _blind_spots(lidars, rig)
    for axes in cameras, lidars:
        axes.fill(*EGO.T, facecolor="white", edgecolor="black", zorder=3)
        for kind, marker, color in ("lidar", "o", "tab:green"), ("camera", ".", "tab:orange"):
            places = [m.translation[:2] for f, m in rig.mounts.items() if f.startswith(kind)]
            axes.scatter(
                *np.reshape(places, (-1, 2)).T, 70, color, marker=marker, zorder=4, label=kind
            )
        reach = -_REACH_M, _REACH_M
        axes.set(xlim=reach, ylim=reach, aspect=1, xlabel="x, forward (m)", ylabel="y, left (m)")
        axes.legend(loc="lower left", fontsize=9)
    return pixels_of(figure)


def _fields_of_view(axes: Any, rig: Rig) -> None:
    axes.set_title("cameras: horizontal fields of view")
    for name, camera in rig.cameras.items():
        across = np.linspace(0, camera.width - 1, 41)
        rays = camera.unproject(np.column_stack([across, np.full(41, camera.matrix[1, 2])]))
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        field = np.degrees(np.arccos(rays[0] @ rays[-1]))
        reach = _REACH_M * (0.85 if camera.model == "telecam" else 0.65)
        fan = rig.mounts[camera.frame].apply(np.vstack([np.zeros(3), rays * reach]))
        axes.fill(*fan[:, :2].T, alpha=0.3, label=f"{name}, {field:.0f}°")


def _blind_spots(axes: Any, rig: Rig) -> None:
    axes.set_title("lidars that reach the road (black: none; the car's own shadow aside)")
    x, y = np.meshgrid(*[np.linspace(-_REACH_M, _REACH_M, 480)] * 2)
    counts = lidars_reaching(rig, np.dstack([x, y, np.full(x.shape, ROAD_Z)]))
    levels = np.arange(len(rig.lidars) + 2) - 0.5
    shades = ["#1b1e27", "#dbe9f6", "#b5d4e9", "#7fb9da", "#4a98c9", "#2070b4"]
    regions = axes.contourf(x, y, counts, levels, colors=shades)
    axes.figure.colorbar(regions, ticks=range(len(rig.lidars) + 1), shrink=0.8, label="lidars")
