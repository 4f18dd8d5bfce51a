"""Run all benchmarks, or the named ones, each in a process of its own."""

import compileall
import subprocess
import sys
from pathlib import Path

ALL = """
reading commands opening downloading drives exports checking mapping lenses scoring table browsing
loaders clips training_crops inference fusion registration gpu crf peerless visibility instances
plumbing scaling
"""

# Compile the code, as pip does when it installs. Start-up would otherwise be slower in a checkout.
for package in "tasnir_a2d2", "baselines", "devkit", "benchmarks":
    compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)

failed = []
for name in sys.argv[1:] or ALL.split():
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)
