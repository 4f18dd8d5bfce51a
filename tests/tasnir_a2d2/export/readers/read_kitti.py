"""What nuScenes' KittiDB finds in each export that is named: boxes by frame."""

import json
import sys

from nuscenes.utils.geometry_utils import points_in_box, view_points
from nuscenes.utils.kitti import KittiDB
from pyquaternion import Quaternion


def boxes_of(database, token):
    cloud = database.get_pointcloud(token, database.root)
    cloud.rotate(database.kitti_to_nu_lidar.rotation_matrix)  # as get_boxes turns the boxes
    calibration = database.get_transforms(token, database.root)
    mount = calibration["velo_to_cam"]
    for box in database.get_boxes(token):
        turns = Quaternion(matrix=mount["R"]), mount["T"], Quaternion(matrix=calibration["r0_rect"])
        seen = database.box_nuscenes_to_kitti(box, *turns)
        seen.translate([0, -box.wlh[2] / 2, 0])
        yield {
            "name": box.name,
            "points": points_in_box(box, cloud.points[:3]).nonzero()[0].tolist(),
            "pixels": view_points(seen.corners(), calibration["p_left"], True)[:2].T.tolist(),
        }


databases = [KittiDB(root, splits=("training",)) for root in sys.argv[1:]]
print(json.dumps([[list(boxes_of(d, token)) for token in d.tokens] for d in databases]))
