"""The segmentation networks, and the way in for a user's own."""

from baselines.models.network import Network
from baselines.models.registry import BUILT_IN_MODELS, build_network

__all__ = ["BUILT_IN_MODELS", "Network", "build_network"]
