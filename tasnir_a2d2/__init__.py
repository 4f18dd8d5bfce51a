"""A devkit for the A2D2 and TAS-NIR driving data sets. Start with `open`.

`__init__.pyi` lists the public names. Each is imported on first use, so that start-up is fast.
"""

import lazy_loader

from tasnir_a2d2.shadowing import require_ours

require_ours("devkit")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
