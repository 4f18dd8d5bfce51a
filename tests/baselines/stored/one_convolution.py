"""The model of `version_1.safetensors`. Never write that file anew: users hold others like it."""

from torch import nn


def make(num_classes, in_channels):
    return nn.Conv2d(in_channels, num_classes, 3, padding=1)
