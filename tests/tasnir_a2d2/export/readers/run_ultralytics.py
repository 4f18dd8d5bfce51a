"""What Ultralytics makes of a folder with the exports `detect`, `segment` and `coco`.

It trains a small new network for one epoch on the first two, and converts the third. Its validator
then saves the labels as predictions, through the code that saves those of a network.
"""

import json
import socket
import sys
from pathlib import Path


def refuse(*address, **_):
    raise SystemExit(f"Ultralytics tried to use the network: {address}")


socket.getaddrinfo = socket.socket.connect = refuse

from ultralytics import YOLO, settings  # noqa: E402
from ultralytics.data.converter import convert_coco  # noqa: E402
from ultralytics.models.yolo import detect, segment  # noqa: E402


def perfect(validator):
    class Perfect(validator):
        def update_metrics(self, _, batch):
            truths = [self._prepare_batch(i, batch) for i in range(len(batch["img"]))]
            for truth in truths:
                truth["conf"] = truth["cls"] * 0 + 0.9
            names = {"cls", "conf", "bboxes", "masks"}
            super().update_metrics([{n: t[n] for n in names & {*t}} for t in truths], batch)

    return Perfect


VALIDATORS = {"detect": detect.DetectionValidator, "segment": segment.SegmentationValidator}
root, found = Path(sys.argv[1]), {}
settings.update({name: False for name, value in settings.items() if isinstance(value, bool)})
for task, head in ("detect", ["Detect", ["nc"]]), ("segment", ["Segment", ["nc", 8, 16]]):
    layers = {"backbone": [[-1, 1, "Conv", [16, 3, 2]]] * 5, "head": [[[2, 3, 4], 1, *head]]}
    (network := root / f"{task}.yaml").write_text(json.dumps({"nc": 1, **layers}))
    options = {"data": root / task / "data.yaml", "imgsz": 64, "project": root, "plots": False}
    options |= {"workers": 0, "device": "cpu", "batch": 4, "max_det": 10}
    model = YOLO(network, task=task)
    model.train(epochs=1, amp=False, pretrained=False, name=f"{task}-run", **options)
    loaders = model.trainer.train_loader, model.trainer.test_loader
    labels = [label for loader in loaders for label in loader.dataset.labels]
    found[task] = {Path(label["im_file"]).stem: label["bboxes"].tolist() for label in labels}
    options |= {"save_json": True, "save_txt": True, "save_conf": True, "imgsz": 480}
    model.val(perfect(VALIDATORS[task]), name=f"{task}-predictions", mask_ratio=1, **options)
convert_coco(root / "coco/annotations/polygons", root / "converted", True, cls91to80=False)
print("\n" + json.dumps(found))
