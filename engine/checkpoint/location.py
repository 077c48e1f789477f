"""A place that holds files: a local path, or a URL that fsspec knows."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..config.secrets import redact
from ..errors import CheckpointError, EngineError, missing_extra


@dataclass(frozen=True)
class Location:
    path: str
    scheme: str = ""  # Empty for a local path.
    fs: Any = field(default=None, compare=False, repr=False)
    secrets: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def parse(cls, name: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Location:
        text = os.fspath(name).removeprefix("file://")
        if not (match := re.match(r"([a-zA-Z][\w+.:-]+)://", text)):
            return cls(os.path.normpath(os.path.expanduser(text)))
        import fsspec

        try:
            # A cached listing would hide what another machine has written since.
            fs, path = fsspec.url_to_fs(
                text, **{"use_listings_cache": False, "skip_instance_cache": True, **(options or {})}
            )
        except ImportError as error:
            raise (
                missing_extra("s3fs", "s3") if "s3" in match[1] else EngineError(f"{redact(text)}: {error}")
            ) from None
        except Exception as error:
            raise EngineError(f"Can't open {redact(text)}: {redact(str(error))}") from None
        secrets = [value for key, value in (options or {}).items() if isinstance(value, str) and "url" not in key]
        return cls(path.rstrip("/"), match[1], fs, tuple(secrets))

    def __str__(self) -> str:
        return redact(self.path if "://" in self.path or not self.scheme else f"{self.scheme}://{self.path}")

    def __truediv__(self, name: str) -> Location:
        return replace(
            self, path=f"{self.path}/{name}" if self.scheme else os.path.normpath(os.path.join(self.path, name))
        )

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
        assert not self.scheme
        return Path(self.path)

    def absolute(self) -> Location:
        return self if self.scheme else Location(os.path.realpath(self.path))

    def is_file(self) -> bool:
        with self.reaching():
            if not self.scheme:
                return os.path.isfile(self.path)
            try:  # fsspec's own `isfile` answers False when the server is down.
                return bool(self.fs.info(self.path)["type"] == "file")
            except FileNotFoundError:
                return False

    def is_dir(self) -> bool:
        return not self.is_file() and bool(self.names()) if self.scheme else os.path.isdir(self.path)

    def names(self) -> list[str]:
        """What the folder holds; nothing if there is no such folder."""
        with self.reaching():
            try:
                if not self.scheme:
                    return os.listdir(self.path)
                return [posixpath.basename(path.rstrip("/")) for path in self.fs.ls(self.path, detail=False)]
            except (FileNotFoundError, NotADirectoryError):
                return []

    def read(self) -> bytes:
        with self.reaching():
            if self.scheme:
                return bytes(self.fs.cat_file(self.path))
            with open(self.path, "rb", buffering=0) as file:
                return file.read()

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.reaching():
            if self.scheme:
                self.fs.get_file(self.path, str(target))
            else:
                shutil.copyfile(self.path, target)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn any failure but a missing file into our error, with no credential in it."""
        try:
            yield
        except (FileNotFoundError, EngineError):
            raise
        except Exception as error:
            cause = redact(getattr(error, "strerror", None) or str(error) or type(error).__name__)
            for secret in self.secrets:
                cause = cause.replace(secret, "***")
            raise CheckpointError(f"Can't reach {self}: {cause}") from None
