from devkit.core.catalog import Catalog


def test_names_are_in_natural_order_as_in_a_folder_of_images():
    frames = {"val/frame10": ["image"], "val/frame2": ["image", "nir"], "train/b": ["image"]}
    catalog, keys = Catalog.from_keys(frames)
    assert (
        keys == [catalog.key(row) for row in range(3)] == ["train/b", "val/frame2", "val/frame10"]
    )
    assert catalog.modalities.tolist() == [1, 3, 1]
