"""A repo in a folder."""

import hashlib
from pathlib import Path

from slipway.hub.repo import Repo, RepoFile


def is_folder(name: str) -> bool:
    try:
        return Path(name).expanduser().is_dir()
    except (OSError, RuntimeError, ValueError):
        return False


class FolderRepo(Repo):
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(name).expanduser()
        stats = {path.name: path.stat() for path in sorted(self.path.iterdir()) if path.is_file()}
        self.files = {name: RepoFile(stat.st_size) for name, stat in stats.items()}
        # A folder has no commit, so use a hash that changes when a file does.
        state = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        self.commit = hashlib.sha256(repr(state).encode()).hexdigest()[:40]

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        with (self.path / name).open("rb") as file:
            file.seek(start)
            if file.readinto(buffer) != len(buffer):
                raise self.damaged(name, "became shorter while it was read")
