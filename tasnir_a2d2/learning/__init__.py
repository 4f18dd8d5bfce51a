"""Training, scoring and applying the baselines over datasets."""

from tasnir_a2d2.shadowing import require_ours

require_ours("baselines")
