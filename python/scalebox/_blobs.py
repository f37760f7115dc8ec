"""Blobs: values too large for a task. They are files in a directory of the server's, which goes with the app.

A process that sees the directory uses it directly. On any other host the bytes travel through the server.
"""

import hashlib
import os
import subprocess
from contextlib import suppress
from weakref import WeakValueDictionary

from scalebox._command import NOT_FOUND, Error, check, command, run

Reference = tuple[str, int]
"""A blob's path on the server, and its size."""


class MissingBlob(Error):
    """The server lacks a blob, as a standby does that has just taken over."""


class Directory:
    def __init__(self, path: str, app: int | None = None) -> None:
        """With no app, it is that of the task in which this process runs."""
        self.path = path
        self._options = [] if app is None else [f"--app-id={app}"]

    def new_path(self) -> str:
        return os.path.join(self.path, os.urandom(16).hex())

    def write(self, path: str, data: memoryview) -> None:
        if not os.access(self.path, os.W_OK):
            return self.send(path, data)
        try:
            with open(path, "wb") as file:
                file.write(data)
        except BaseException:
            self.delete(path)
            raise

    def send(self, path: str, data: memoryview) -> None:
        done = subprocess.run(command(*self._words("put", path)), input=data, capture_output=True, check=False)
        check(done.returncode, done.stderr)

    def read(self, reference: Reference) -> bytearray:
        path, size = reference
        data = bytearray(size)
        with suppress(FileNotFoundError, PermissionError), open(path, "rb") as file:
            if file.readinto(data) == size:
                return data
        pipe, words = subprocess.PIPE, command(*self._words("get", path))
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as getting:
            length = getting.stdout.readinto(data)  # type: ignore[union-attr]
            _, message = getting.communicate()
        if getting.returncode != NOT_FOUND:
            check(getting.returncode, message)
        if length != size:
            raise MissingBlob(f"the server no longer has a value of {size} bytes that was kept in {path}")
        return data

    def delete(self, path: str) -> None:
        """What cannot be deleted now goes with the app."""
        with suppress(OSError, Error):
            try:
                os.unlink(path)
            except (FileNotFoundError, PermissionError):
                run(self._words("delete", path))

    def _words(self, verb: str, path: str) -> list[str]:
        return ["executor", verb, *self._options, os.path.basename(path)]


class Blob:
    """One that the driver has written. It is deleted when no call needs it any more."""

    def __init__(self, owner: "DriversBlobs", data: memoryview, digest: bytes) -> None:
        self.owner, self.data, self.digest = owner, data, digest
        self.reference = (owner.directory.new_path(), data.nbytes)

    def send_again(self) -> None:
        if hashlib.sha256(self.data).digest() != self.digest:
            raise MissingBlob("the server no longer has an argument, and the program has changed its own copy")
        self.owner.directory.send(self.reference[0], self.data)

    def __del__(self) -> None:
        if self.owner.process == os.getpid():
            self.owner.directory.delete(self.reference[0])


class DriversBlobs:
    """Equal values share a blob, so an array that many calls get is written once."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.process: int | None = os.getpid()
        self._by_digest: WeakValueDictionary[bytes, Blob] = WeakValueDictionary()

    def keep(self, data: memoryview) -> Blob:
        digest = hashlib.sha256(data).digest()
        blob = self._by_digest.get(digest)
        if blob is None:
            blob = Blob(self, data, digest)
            self.directory.write(blob.reference[0], data)
            self._by_digest[digest] = blob
        return blob

    def delete_all(self) -> None:
        self.process = None
        for blob in list(self._by_digest.values()):
            self.directory.delete(blob.reference[0])
