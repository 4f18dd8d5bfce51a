"""Looking at what a job wrote."""

import json


def contents(folder, pattern="*"):
    """Every file's bytes, hidden ones too."""
    paths = sorted(path for path in folder.rglob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def files_of(folder, ending=""):
    """By key, the frame's last file whose name has that ending."""
    frames = [frame for task in manifest(folder)["tasks"] for frame in task["frames"]]
    found = [(f["key"], name) for f in frames for name in f.get("files", [])]
    return {key: folder / name for key, name in found if name.endswith(ending)}
