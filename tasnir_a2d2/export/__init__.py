"""The export formats, with one module for each."""

FORMATS = {
    "hdf5": "tasnir_a2d2.export.hdf5:PackExport",
    "kitti": "tasnir_a2d2.export.kitti:KittiExport",
    "semantic-kitti": "tasnir_a2d2.export.semantic_kitti:SemanticKittiExport",
    "cityscapes": "tasnir_a2d2.export.cityscapes:CityscapesExport",
    "coco": "tasnir_a2d2.export.coco:CocoExport",
    "yolo": "tasnir_a2d2.export.yolo:YoloExport",
    "xmuda": "tasnir_a2d2.export.xmuda:XmudaExport",
    "colmap": "tasnir_a2d2.export.colmap:ColmapExport",
    "mcap": "tasnir_a2d2.export.mcap:McapExport",
    "csv": "tasnir_a2d2.export.csv:SteeringExport",
}
"""The `module:class` of each format's job. A module is imported only when its format is used."""
