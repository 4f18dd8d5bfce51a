"""Runs all benchmarks, or those named, each in a process of its own."""

import subprocess
import sys

ALL = """
reading commands opening downloading drives exports checking mapping lenses
training_crops inference gpu crf peerless
"""

failed = []
for name in sys.argv[1:] or ALL.split():
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)
