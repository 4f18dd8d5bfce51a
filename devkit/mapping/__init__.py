"""Lidar odometry, and the map that is built from the registered sweeps."""
