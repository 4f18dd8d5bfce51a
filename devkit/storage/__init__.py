"""Folders, tars and S3 buckets behind one interface, `Store`, and the disk cache."""

from devkit.storage.folder import Folder
from devkit.storage.store import File, Store

__all__ = ["File", "Folder", "Store"]
