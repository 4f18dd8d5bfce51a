"""Go from ten labelled VIS+NIR pairs to an ONNX model with fusion.

    python examples/ten_pairs_to_onnx.py SRC OUT

SRC needs a few labelled validation and test pairs too. `fuse_a_stream.py` runs the result.
"""

import sys
from pathlib import Path

import tasnir_a2d2 as ta

if len(sys.argv) != 3:
    sys.exit(__doc__)
pairs, out = ta.open(sys.argv[1]), Path(sys.argv[2])

training = pairs.select(split="train", has=("label", "nir"), random=10)
run = ta.train(training, out / "run", recipe="foundation")
print(ta.benchmark(pairs, out / "fusion", checkpoint=run))  # fits the stages on `val`
print(ta.export_model(run, out / "robot/model.onnx"))  # the stages are copied beside it
print(ta.evaluate(pairs, out / "robot/model.onnx", stages="best"))
