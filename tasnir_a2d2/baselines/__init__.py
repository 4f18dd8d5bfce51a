"""The trainable baselines and their post-processing. Each name is imported on first use.

Most need the `baselines` extra. The CRF, the recipes and the metrics need no torch.
"""

import lazy_loader

from tasnir_a2d2.shadowing import require_ours

require_ours("baselines")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
