"""How well Cityscapes' own drawing of each polygon file matches the images beside it."""

import json
import sys
from pathlib import Path

import numpy as np
from cityscapesscripts.helpers.annotation import Annotation
from cityscapesscripts.helpers.labels import name2label
from cityscapesscripts.preparation.json2labelImg import createLabelImage
from PIL import Image


def compared(path):
    annotation = Annotation()
    annotation.fromJsonFile(str(path))
    train_ids, instances = (
        np.array(Image.open(str(path).replace("polygons.json", f"{kind}.png")))
        for kind in ("labelTrainIds", "instanceIds")
    )
    labels = [name2label.get(found.label) for found in annotation.objects]
    return {
        "same_pixels": np.mean(np.array(createLabelImage(annotation, "trainIds")) == train_ids),
        "polygons": sum(bool(label and label.hasInstances) for label in labels),
        "instances": len(np.unique(instances[instances >= 1000])),
    }


print(json.dumps([compared(path) for path in Path(sys.argv[1]).rglob("*_polygons.json")]))
