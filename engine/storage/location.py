"""A place that holds files: a local path, or a URL that fsspec knows."""

from __future__ import annotations

import abc
import math
import os
import posixpath
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..config.secrets import hidden_keys, how_to_supply, opaque_options, secrets_in
from ..errors import CheckpointError, EngineError, missing_extra
from ..process.threads import start_thread
from ..redaction import has_hidden_login, hide, hide_in_urls, note_secrets, secrets_in_urls
from . import disk, transfers
from .transfers import SilenceError, with_retries

_MIRROR = ("train", "checkpoint", "mirror")
_S3 = ("s3", "s3a")
_TIMES = ("LastModified", "mtime", "created", "updated", "last_modified", "modify")  # As file systems call it.
# S3's name, Google's checksum, and Azure's name. Google's `etag` also changes with an object's metadata.
_TAGS = ("ETag", "crc32c", "etag")
_LEAST_PATIENCE = 2.5
_SLOWEST_COPY = 2**23  # Bytes a second, within a store.


class FileStatus(NamedTuple):
    """What a listing says of a file."""

    size: int
    tag: str | None  # It changes with the content, where the store has one.
    time: str

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> FileStatus:
        """From the details that a file system gives of a file."""
        tag = next(filter(None, map(details.get, _TAGS)), None)
        return cls(details["size"], tag, str([details.get(key) for key in _TIMES]))


class Relay(abc.ABC):
    """Stands in for a file system whose client lives elsewhere, and ends by itself the requests that get no answer."""

    @abc.abstractmethod
    def transfer(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of `transfers` with the real file system, and return its result."""


@dataclass(frozen=True)
class Location:
    """A file or a folder, local or at a URL. Neither its name nor its errors show a credential.

    Make one with `parse`. As with a path, `folder / name` is a child, and `prefix + suffix` extends the last name. A
    request to a store is tried three times. A missing file raises `FileNotFoundError`, and any other failure
    `CheckpointError`, so that a store which is down is never taken for an empty one.
    """

    path: str
    scheme: str = ""  # Empty for a local path.
    fs: Any = field(default=None, compare=False, repr=False)
    secrets: tuple[str, ...] = field(default=(), compare=False, repr=False)
    anchor: tuple[str, str] | None = field(default=None, compare=False, repr=False)  # See `anchored`.
    patience: float = field(default=math.inf, compare=False, repr=False)  # For how long its store may be silent.

    @classmethod
    def anchored(cls, folder: Path) -> Location:
        """A folder that stays the same after `os.chdir`. It is shown as it was given, while that still leads to it."""
        home = os.path.abspath(folder)
        return cls(home, anchor=(str(folder), home))

    @classmethod
    def parse(
        cls, name: str | os.PathLike[str], options: Mapping[str, Any] | None = None, timeout: float = math.inf
    ) -> Location:
        """The location that a path or a URL names. `options` go to fsspec's file system.

        A request fails once the store has been silent for `timeout` seconds.

        Raises:
            EngineError: The URL can't be opened, its file system is not installed, or its credentials are `***`.
        """
        text = os.fspath(name).removeprefix("file://")
        match = re.match(r"([a-zA-Z][\w+.:-]+)://", text)
        if not match:
            return cls(os.path.normpath(os.path.expanduser(text)))
        import fsspec

        scheme = match[1]
        if has_hidden_login(text):
            raise EngineError(f"{text}: a part of this URL was hidden when it was stored. Give it whole: --set KEY=URL")
        hidden = hidden_keys(options, (*_MIRROR, "storage_options"))
        if hidden:
            raise EngineError(f"storage_options were hidden when the config was stored. {how_to_supply(hidden)}")
        note_secrets(secrets_in({"url": text, "storage_options": options}))
        secrets = (*secrets_in_urls(text), *opaque_options(options))
        # A cached listing would hide what another node has written since.
        options = {"use_listings_cache": False, "skip_instance_cache": True, **(options or {})}
        if scheme in _S3:
            if "***@" in hide_in_urls(text):
                raise EngineError(
                    f"{text}: an S3 URL can't hold a key. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
                )
            options["config_kwargs"] = {"retries": dict(transfers.NO_RETRIES), **options.get("config_kwargs", {})}
        try:
            fs, path = fsspec.url_to_fs(text, **options)
        except Exception as error:
            if scheme.rpartition(":")[2] in _S3 and isinstance(error, ImportError):
                raise missing_extra("s3fs", "s3") from None
            raise EngineError(f"Can't open {text}: {hide(str(error), secrets)}") from None
        return cls(path.rstrip("/"), scheme, fs, secrets, patience=max(timeout, _LEAST_PATIENCE))

    def __str__(self) -> str:
        if self.anchor is not None:
            given, home = self.anchor
            with suppress(OSError):  # The current folder may be gone.
                if f"{self.path}{os.sep}".startswith(home + os.sep) and os.path.abspath(given) == home:
                    return os.path.normpath(given + self.path[len(home) :])
        if "://" in self.path or not self.scheme:
            return hide_in_urls(self.path)
        host = getattr(self.fs, "host", None) or ""  # Such file systems take it out of the path.
        return hide_in_urls(f"{self.scheme}://{host}{self.path}")

    def __truediv__(self, name: str) -> Location:
        path = f"{self.path}/{name}" if self.scheme else os.path.normpath(os.path.join(self.path, name))
        return replace(self, path=path)

    def __add__(self, suffix: str) -> Location:
        return replace(self, path=self.path + suffix)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path) if self.scheme else os.path.basename(self.path)

    @property
    def parent(self) -> Location:
        return replace(self, path=posixpath.dirname(self.path) if self.scheme else os.path.dirname(self.path) or ".")

    @property
    def local(self) -> Path:
        """The path of a location that is no URL."""
        assert not self.scheme
        return Path(self.path)

    def absolute(self) -> Location:
        """The same place with a local path's links resolved, for comparing. A URL stays as it is."""
        return self if self.scheme else Location(os.path.realpath(self.path))

    def is_file(self) -> bool:
        """Whether there is a file here. A store that does not answer is an error, not a no."""
        with self.reaching():
            if not self.scheme:
                return os.path.isfile(self.path)
            try:  # fsspec's own `isfile` answers False when the server is down.
                return bool(self._ask("info", self.path)["type"] == "file")
            except FileNotFoundError:
                return False

    def check_bucket(self) -> None:
        """Raise if this is in an S3 bucket that does not exist.

        Some servers make a bucket at the first write, so a mistyped name would else pass for an empty mirror.
        """
        if self.scheme in _S3:
            # A key that is limited to one folder may not ask, and a wrong one shows at the next request.
            with self.reaching(), suppress(PermissionError):
                try:
                    self._ask("call_s3", "head_bucket", Bucket=self.path.partition("/")[0])
                except FileNotFoundError:
                    raise CheckpointError("the bucket does not exist.") from None

    def is_dir(self) -> bool:
        """Whether this is a folder. At a URL that means that it holds something, as stores have no empty ones."""
        return not self.is_file() and bool(self.names()) if self.scheme else os.path.isdir(self.path)

    def names(self) -> list[str]:
        """What the folder holds; nothing if there is no such folder."""
        with self.reaching():
            try:
                if not self.scheme:
                    return os.listdir(self.path)
                paths = [each["name"].rstrip("/") for each in self._list()]
                # Some tools mark a bucket's folder with an empty object of its name.
                return [posixpath.basename(path) for path in paths if path != self.path]
            except (FileNotFoundError, NotADirectoryError):
                return []
            except Exception as error:
                if self.scheme in ("http", "https") and getattr(error, "status", None) == 403:
                    return []  # A web server that serves files need not list them.
                raise

    def files(self) -> dict[str, FileStatus]:
        """The files in a folder at a URL, by one listing."""
        try:
            with self.reaching():
                listed = self._list()
        except FileNotFoundError:
            return {}
        return {
            posixpath.basename(each["name"]): FileStatus.of(each)
            for each in listed
            if each["type"] != "directory" and each["name"].rstrip("/") != self.path
        }

    def status(self) -> FileStatus:
        """What a listing would say of this file at a URL."""
        with self.reaching():
            return FileStatus.of(self._ask("info", self.path))

    def read(self) -> bytes:
        """The file's whole content."""
        with self.reaching():
            if self.scheme:
                return bytes(self._ask("cat_file", self.path))
            with open(self.path, "rb", buffering=0) as file:
                return file.read()

    def check_is_whole(self, content: bytes) -> None:
        """Before what `read` has given is taken for damage: raise if the store says that the file has another size.

        A proxy may answer in the store's place, with a page of its own and the status of success.
        """
        size = self.status().size
        if size not in (None, len(content)):
            raise CheckpointError(f"Can't reach {self}: it has sent {len(content)} bytes for a file of {size}.")

    def download(self, target: Path) -> None:
        """Copy the file to the local path `target`, and make its folder if need be."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.reaching():
            if self.scheme:
                self._transfer(transfers.get_in_parts, self.path, os.path.abspath(target))
            else:
                shutil.copyfile(self.path, target)

    def write(self, content: bytes | Path, *, may_draw: bool = False) -> None:
        """Store bytes, or a copy of a local file. Readers find all of the bytes or none.

        `may_draw` says that this process is not training, so the store's client may retry the parts of a file, for
        which it draws from `random`.
        """
        with self.reaching():
            if self.scheme not in ("", "file"):
                if not getattr(self.fs, "async_impl", False):  # Object stores have no folders to make.
                    self._ask("makedirs", self.parent.path, exist_ok=True)
                if isinstance(content, bytes):
                    self._ask("pipe_file", self.path, content)
                elif may_draw or isinstance(self.fs, Relay):
                    with_retries(partial(self._transfer, transfers.put_in_parts, os.path.abspath(content), self.path))
                else:
                    self._ask("put_file", os.path.abspath(content), self.path)
                return
            file = Path(self.path)
            file.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                disk.replace_file(file, content)
            else:
                shutil.copyfile(content, file)
                disk.sync(file)
                disk.sync(file.parent)

    def append(self, size: int, content: bytes) -> bool:
        """Add to a file at a URL that has `size` bytes. After False, the caller must write it whole."""
        with self.reaching():
            try:
                return bool(self._transfer(transfers.append, self.path, size, content))
            except SilenceError:
                raise
            except Exception:  # Not every server of S3's protocol can copy a part.
                return False

    def copy_to(self, target: Location) -> None:
        """Copy a file within its file system, and return once the original may be removed or replaced."""
        with self.reaching():
            if not getattr(self.fs, "async_impl", False):
                self._ask("makedirs", target.parent.path, exist_ok=True)
            size = self.status().size
            try:
                self._ask("cp_file", self.path, target.path)
            except NotImplementedError:  # FTP and SFTP can only rename.
                self._ask("mv", self.path, target.path)
            # Azure's client only starts a copy, whose target is empty until that has succeeded.
            deadline = time.monotonic() + (0 if math.isinf(self.patience) else self.patience) + size / _SLOWEST_COPY
            pause = 0.05
            while target.status().size != size:
                if time.monotonic() > deadline:
                    raise CheckpointError(f"The copy of {self} to {target} has not come to its end.")
                time.sleep(pause)
                pause = min(2 * pause, 1.0)

    def remove(self) -> None:
        """Delete a file at a URL, if it is there."""
        with suppress(FileNotFoundError), self.reaching():
            self._ask("rm_file", self.path)

    def _list(self) -> list[dict[str, Any]]:
        request = partial(self._transfer, transfers.list_folder, self.path)
        return list(with_retries(partial(self._in_time, request)))

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the file system, with retries."""
        request = partial(getattr(self.fs, method), *arguments, **options)
        is_look = method in ("info", "cat_file") or arguments[:1] == ("head_bucket",)
        return with_retries(partial(self._in_time, request) if is_look else request)

    def _transfer(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of `transfers` where the store's client lives."""
        return self.fs.transfer(function, *arguments) if isinstance(self.fs, Relay) else function(self.fs, *arguments)

    def _in_time(self, look: Callable[[], Any]) -> Any:
        """Make a request that changes nothing and has a short answer. Once the patience is over, it is left behind."""
        if math.isinf(self.patience) or isinstance(self.fs, Relay):
            return look()
        answer: futures.Future[Any] = futures.Future()

        def ask() -> None:
            try:
                answer.set_result(look())
            except Exception as error:
                answer.set_exception(error)

        start_thread("request", ask)
        if not futures.wait([answer], self.patience).done:
            raise SilenceError(f"it has not answered for {self.patience:.0f} s", self.patience)
        return answer.result()

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn any failure but a missing file into our error. No credential gets into a message."""
        try:
            yield
        except SilenceError as error:
            raise SilenceError(f"Can't reach {self}: {error}", error.args[1]) from None
        except EngineError:
            raise
        except Exception as error:
            is_missing = isinstance(error, FileNotFoundError)
            if is_missing and not self.scheme:
                raise
            cause = hide(getattr(error, "strerror", None) or str(error) or type(error).__name__, self.secrets)
            if is_missing:
                raise FileNotFoundError(cause) from None
            raise CheckpointError(f"Can't reach {self}: {cause}") from None
