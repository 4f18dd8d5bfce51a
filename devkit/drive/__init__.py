"""The parts of a drive: bus signals, GPS, poses and lidar sweeps. `core.drive` joins them."""
