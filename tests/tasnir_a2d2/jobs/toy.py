"""A job that does next to nothing, and misbehaves on request."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from tasnir_a2d2.export.kitti import KittiExport
from tasnir_a2d2.jobs import Job


@dataclass(frozen=True)
class Keys(Job):
    format = "keys"

    def write_frame(self, sample, index, output):
        output.write(f"{index}.txt", sample.key)

    def finish(self, dataset, frames, output):
        output.write("all.txt", "\n".join(frame.key for frame in frames))
        return []


@dataclass(frozen=True)
class Images(Keys):
    def write_frame(self, sample, index, output):
        output.write(f"{index}.png", sample.encoded())


@dataclass(frozen=True)
class FatalKitti(KittiExport):
    """The first process to stage frame 2 is killed, if it was given a file to sign."""

    def write_frame(self, sample, index, output):
        super().write_frame(sample, index, output)
        if index == 2 and (path := os.environ.get("VICTIM")) and not Path(path).exists():
            Path(path).write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
