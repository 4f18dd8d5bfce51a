"""The trainable baselines and their post-processing. Each name is imported on first use.

The names in `with_torch` need the `baselines` extra. `load_run` needs it for a checkpoint, and the
`onnx` extra for an exported network. The others need no extra.
"""

import lazy_loader

from tasnir_a2d2.shadowing import require_ours

require_ours("baselines")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
