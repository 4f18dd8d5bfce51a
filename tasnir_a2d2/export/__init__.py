"""The export formats, with one module for each."""

FORMATS = {
    "hdf5": "tasnir_a2d2.export.hdf5:Pack",
    "kitti": "tasnir_a2d2.export.kitti:Kitti",
    "semantic-kitti": "tasnir_a2d2.export.semantic_kitti:SemanticKitti",
    "cityscapes": "tasnir_a2d2.export.cityscapes:Cityscapes",
    "coco": "tasnir_a2d2.export.coco:Coco",
    "mcap": "tasnir_a2d2.export.mcap:Bag",
    "csv": "tasnir_a2d2.export.csv:SteeringTable",
}
"""The job class of each format. A module is imported only when its format is used."""
