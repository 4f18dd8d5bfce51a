"""Places that hold files, behind one small interface."""

from devkit.storage.folder import Folder
from devkit.storage.store import File, Store

__all__ = ["File", "Folder", "Store"]
