"""Every format's job, cut so that a few frames make several tasks.

As a script, it runs one with two workers, prints their ids, and is killed after two tasks.
"""

import os
import signal
import sys

import tasnir_a2d2 as ta
from tasnir_a2d2.export import (
    cityscapes,
    coco,
    colmap,
    csv,
    hdf5,
    kitti,
    mcap,
    semantic_kitti,
    xmuda,
    yolo,
)
from tasnir_a2d2.jobs import run
from tasnir_a2d2.jobs.manifest import Ledger


class Pack(hdf5.PackExport):
    frames_per_task = 2


class SemanticKitti(semantic_kitti.SemanticKittiExport):
    frames_per_task = 2


class SteeringTable(csv.SteeringExport):
    frames_per_task = 2


class Colmap(colmap.ColmapExport):
    frames_per_task = 2


_OTHERS = (
    Colmap(),
    xmuda.XmudaExport(),
    yolo.YoloExport(segment=True),
    kitti.KittiExport(),
    cityscapes.CityscapesExport(),
    coco.CocoExport(),
    mcap.McapExport(frames_per_file=2),
)
JOBS = {job.format: job for job in (Pack(), SemanticKitti(), SteeringTable(), *_OTHERS)}


def run_until_killed(to, source, out):
    import psutil

    record = Ledger.record

    def record_or_die(ledger, task):
        if len(ledger.tasks) == 2:
            print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        record(ledger, task)

    Ledger.record = record_or_die
    run(JOBS[to], ta.open(source), out, workers=2)


if __name__ == "__main__":
    run_until_killed(*sys.argv[1:])
