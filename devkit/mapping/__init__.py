"""Lidar odometry, maps and the refinement of a calibration."""
