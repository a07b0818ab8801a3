"""The keys that a service was started with: those of its environment, and of the key file that it watches."""

import time
from pathlib import Path

from aviary.config.document import MAX_BYTES
from aviary.config.key_file import parse_key_file, without_removed_keys
from aviary.config.service import ApiKey, KeyFile, ServiceConfig
from aviary.errors import SetupError
from aviary.files import read_text

LOOK_S = 0.4
_SETTLED_S = 0.2  # A file that changed more recently may be half saved.


class KeySource:
    def __init__(self, settings: ServiceConfig) -> None:
        """Take the environment's keys, and the key file with its initial content, from `settings`."""
        self.environment_keys: tuple[ApiKey, ...] = settings.keys
        self.path: Path | None = settings.key_file
        self.file: KeyFile = settings.key_file_content
        self.origin = settings.keys, settings.key_file, settings.key_file_content
        self.mistake = ""
        self._stamp: object = ()

    def has_changed(self) -> bool:
        """Return whether the API key file has changed since it was read. It costs one `stat`."""
        return self.path is not None and self._stamp != self._current_stamp(self.path)

    def read(self) -> None:
        """Reload the key file into `file`. An error is not raised, but stored in `mistake`.

        If the file has a mistake, only the removal of keys takes effect.
        """
        assert self.path
        self._stamp, text = self._current_stamp(self.path), None
        try:
            text = read_text(self.path, MAX_BYTES)
            self.file, self.mistake = parse_key_file(text, self.path, self.file.variables), ""
        except SetupError as error:
            self.file = self.file if text is None else without_removed_keys(self.file, text)
            self.mistake = f"The key file has a mistake, so only removals from it count: {error}"

    def _current_stamp(self, path: Path) -> object:
        """Return the file's inode, ctime and size, or None if it is missing.

        If it changed a moment ago it may be half saved, so the previous stamp is returned.
        """
        try:
            status = path.stat()
        except OSError:
            return None
        is_being_saved = self._stamp != () and abs(time.time() - status.st_ctime) < _SETTLED_S
        return self._stamp if is_being_saved else (status.st_ino, status.st_ctime_ns, status.st_size)
