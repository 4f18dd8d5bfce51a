"""A scene over time: bus, GPS, poses, cameras matched by time, and fused lidar."""

from devkit.drive.bus import Bus
from devkit.drive.drive import Drive
from devkit.drive.gps import Track
from devkit.drive.signal import Signal
from devkit.drive.trajectory import Trajectory

__all__ = ["Bus", "Drive", "Signal", "Track", "Trajectory"]
