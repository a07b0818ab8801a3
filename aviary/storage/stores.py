"""Chooses a store by its location."""

from pathlib import Path

from aviary.storage.store import FolderStore, Store


def open_store(location: str) -> Store:
    """Return the store at a location, which is an s3:// URI or a folder's path."""
    if location.startswith("s3://"):
        from aviary.storage.s3_store import S3Store  # boto3 is slow to import.

        return S3Store(location)
    return FolderStore(Path(location))
