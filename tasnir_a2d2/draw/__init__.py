"""Images of samples and drives. Each function returns a new (H, W, 3) uint8 RGB array."""

from tasnir_a2d2.draw.birds_eye import birds_eye
from tasnir_a2d2.draw.overlays import lidar_overlay, with_boxes, with_label, with_points
from tasnir_a2d2.draw.sheet import sheet

__all__ = ["birds_eye", "lidar_overlay", "sheet", "with_boxes", "with_label", "with_points"]
