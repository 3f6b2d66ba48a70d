"""Pages on disk, one to a file. Replicas of any models may share the folder, and its bound.

A file is named KEY-KIND-HASH.kv. The key covers the fingerprint, and the hash the tenant's salt.
It holds "SHOALKV", a byte for the format's version, a 128-bit XXH3 of name and page, and the page.
"""

import fcntl
import logging
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from shoal.engine.errors import SetupError
from shoal.engine.tiers.pages import Page, PageName

logger = logging.getLogger("shoal")

_MAGIC = b"SHOALKV\x01"
_HEADER_BYTES = len(_MAGIC) + 16
_FILE = re.compile(r"([0-9a-f]+)-(\d+)-([0-9a-f]{32})\.kv")
_LEDGER = "bytes-used"
_TRIMMED_SHARE = 0.9  # trimming lists the whole folder, so it makes room for many pages


class DiskTier:
    """Its calls block, but for `has`. `on_change` hears of each page that comes or goes."""

    def __init__(
        self, folder: Path, limit: int, key: str, on_change: Callable[[PageName, bool], None]
    ) -> None:
        self.used_bytes = self.num_damaged = 0
        self._folder, self._limit, self._key, self._on_change = folder, limit, key, on_change
        self._pages: set[PageName] = set()
        self._has_warned = False
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.stat()
            if status.st_uid != os.geteuid():
                raise SetupError(f"kv_offload: {str(folder)!r} belongs to another user")
            folder.chmod(stat.S_IRWXU)
        except OSError as error:
            raise SetupError(f"kv_offload: cannot use {str(folder)!r}: {error.strerror}") from None
        with self._trying(), self._ledger():
            self._take_stock(limit)

    def has(self, name: PageName) -> bool:
        return name in self._pages

    def read(self, name: PageName, size: int) -> Page | None:
        """None for a file that is missing, damaged, or of another version."""
        path = self._path(name)
        with suppress(OSError), path.open("rb") as file:
            header, data = file.read(_HEADER_BYTES), file.read(size + 1)
            if len(data) == size and header == _header(path, data):
                os.utime(path)
                return Page(name, data)
            self.num_damaged += 1
            path.unlink()
        self._note(name, is_there=False)
        return None

    def write(self, page: Page) -> None:
        """A crash leaves a short file, which its checksum gives away."""
        path, size = self._path(page.name), _HEADER_BYTES + len(page.data)
        if size > self._limit * _TRIMMED_SHARE:
            return
        with self._trying(), self._ledger():
            if self.used_bytes + size > self._limit:
                self._take_stock(int(self._limit * _TRIMMED_SHARE) - size)
            try:
                with open(path, "xb", opener=_private) as file:
                    file.writelines([_header(path, page.data), page.data])
                self.used_bytes += size
            except FileExistsError:  # another replica wrote it
                pass
            except OSError:
                path.unlink(missing_ok=True)
                raise
            self._note(page.name, is_there=True)

    def _path(self, name: PageName) -> Path:
        return self._folder / f"{self._key}-{name.kind}-{name.hash.hex()}.kv"

    def _take_stock(self, most_bytes: int) -> None:
        """Remove the least recently used files, of any key, and learn which pages are left."""
        files = []
        for entry in os.scandir(self._folder):
            with suppress(OSError):
                if (parts := _FILE.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, parts))
        self.used_bytes, left = sum(size for _, size, _ in files), set()
        for _, size, parts in sorted(files, key=lambda file: file[0]):
            if self.used_bytes > most_bytes:
                (self._folder / parts[0]).unlink(missing_ok=True)
                self.used_bytes -= size
            elif parts[1] == self._key:
                left.add(PageName(int(parts[2]), bytes.fromhex(parts[3])))
        for name in left ^ self._pages:
            self._note(name, is_there=name in left)

    def _note(self, name: PageName, *, is_there: bool) -> None:
        if is_there != (name in self._pages):
            (self._pages.add if is_there else self._pages.discard)(name)
            self._on_change(name, is_there)

    @contextmanager
    def _ledger(self) -> Iterator[None]:
        """Holds the folder for this process, with `used_bytes` as all of them have counted it."""
        with open(self._folder / _LEDGER, "a+b", opener=_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            text = os.pread(file.fileno(), 20, 0)
            self.used_bytes = int(text) if text.isdigit() else self._limit  # then it is counted
            try:
                yield
            finally:
                file.truncate(0)
                file.write(b"%d" % self.used_bytes)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("KV is not being saved in %r: %s", str(self._folder), error)


def _header(path: Path, data: bytes | bytearray) -> bytes:
    digest = xxhash.xxh3_128(path.name.encode())
    digest.update(data)
    return _MAGIC + digest.digest()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
