"""Opens a store by its address."""

from pathlib import Path

from slipway.storage.store import FolderStore, Store


def open_store(uri: str, **overrides: str | None) -> Store:
    """S3 credentials come from the environment or the pod's identity, and so do the settings but for these."""
    if not uri.startswith("s3://"):
        return FolderStore(Path(uri).expanduser())
    # These take half a second to import, which a folder can do without.
    from slipway.settings import StorageSettings
    from slipway.storage.s3 import S3Store, connect

    settings = StorageSettings.load().model_copy(update=overrides)
    return S3Store(connect(settings), uri, settings)
