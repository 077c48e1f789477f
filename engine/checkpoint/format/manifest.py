"""The manifest: the JSON file whose presence makes a checkpoint one.

It lists the checkpoint's files with their checksums, and says where the checkpoint stands in its run and how long it is
kept. The fields of these classes are the stored format.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage.checksum import Digest
from ...storage.json_lines import json_value
from ...storage.location import Location
from ...trees import map_leaves
from ...version import __version__

FORMAT = 3  # The newest that this engine reads. A checkpoint says the oldest that it can be read as.
SUFFIX = ".manifest.json"
MODEL_SUFFIX = ".pth"
STATE_SUFFIX = "_trainer_state.pth"
# The endings of the files that the default processor writes.
FILE_SUFFIX = re.compile(rf"(_rank\d+)?({re.escape(MODEL_SUFFIX)}|{re.escape(STATE_SUFFIX)})")
COUNTERS = ("epoch", "iter", "inner_iter", "updates")
ALL = -1  # As the number of checkpoints to keep.

# Each set of limits that a run has had, such as `max_epochs`, with the iteration after which it came into force.
LimitHistory = tuple[tuple[int, dict[str, int | None]], ...]


class FileRecord(BaseModel):
    """One file of a checkpoint, with what verifies it."""

    name: str
    size: int = Field(ge=0)
    crc32: str

    @classmethod
    def of(cls, name: str, digest: Digest) -> FileRecord:
        return cls(name=name, size=digest.size, crc32=f"{digest.crc:08x}")


class Policy(BaseModel):
    """Why a checkpoint was saved. Those of one `series` compete for its `keep` places."""

    model_config = ConfigDict(frozen=True)

    series: str
    keep: int = ALL
    permanent: bool = False
    # A series with scores keeps its best; any other, its most recent.
    score: float | None = None
    rule: Literal["min", "max"] = "max"
    metric_key: str | None = None
    primary: bool = False  # The series that `<dir>/best` means.


class Summary(BaseModel):
    """The part of a manifest that finding and pruning need. A folder may hold thousands."""

    format: int = 1
    run_id: str
    serial: int  # Counts the points at which the run has saved. One point may have several checkpoints.
    time: str  # Of the save, in UTC.
    epoch: int = 0
    iter: int = 0
    resumable: bool  # It has the trainer state.
    policy: Policy
    name: str
    save_dir: str = "."  # As the run names it: relative to the work folder, unless it lies outside.
    inherited: bool = False  # Copied from the run that this one was started from, so no progress of its own.
    # Where the run has rolled back on its way here: each serial, which it has counted on from again, with a token.
    forks: tuple[tuple[int, str], ...] = ()

    @staticmethod
    def read(file: Location) -> Summary:
        """Parse only a manifest's summary, which is much quicker. It is still verified, as retention deletes by it.

        If the seal does not fit, as after a tool has reformatted the file, `parse_manifest` decides.
        """
        raw = file.read()
        sealed, _, rest = raw.rpartition(b',\n "seal": "')
        if rest[:8] == b"%08x" % Digest.of(sealed).crc:
            with contextlib.suppress(ValidationError):
                summary = Summary.model_validate_json(raw)
                if 1 <= summary.format <= FORMAT:
                    return summary
        return parse_manifest(raw, file)


class Manifest(Summary):
    """All that is known of a checkpoint without opening its files."""

    engine_version: str = __version__
    torch_version: str = ""
    inner_iter: int = 0
    updates: int = 0
    metrics: dict[str, Any] = {}
    shards: int = 0  # The number of parts, or 0 if the model was not sharded.
    root: str = "."  # The work folder, seen from here.
    origin: dict[str, Any] | None = None  # The checkpoint that the run was started from.
    limits: LimitHistory = ()  # Only a replay reads it.
    time_use: dict[str, float] = {}  # When the run was first started, and where its seconds have gone since.
    base: dict[str, Any] | None = None  # The fingerprint of the weights that `trainable_only` left out.
    pretrained: dict[str, Any] | None = None  # What `export` needs to write a folder for `from_pretrained`.
    files: list[FileRecord] = []
    config: dict[str, Any] = {}

    @staticmethod
    def read(file: Location) -> Manifest:
        """Read and verify a whole manifest. It raises `FileNotFoundError`, or else what `parse_manifest` does."""
        return parse_manifest(file.read(), file)

    def suffixes(self) -> dict[str, FileRecord]:
        """The files by what follows the prefix, so that a checkpoint can be renamed as a whole."""
        return {record.name[len(self.name) :]: record for record in self.files}

    def renamed(self, name: str, **changes: Any) -> Manifest:
        """A copy for the same files under another prefix, with `changes` to further fields."""
        files = [record.model_copy(update={"name": name + suffix}) for suffix, record in self.suffixes().items()]
        return self.model_copy(update={"name": name, "files": files, **changes})

    def to_bytes(self) -> bytes:
        """The file's content, which ends with a seal and a checksum of the manifest itself."""
        content = json.loads(json.dumps(map_leaves(json_value, self.model_dump())))
        # The checksum is of the content, however it is laid out. The seal is of the bytes before it, and quick.
        content["seal"] = f"{Digest.of(json.dumps(content, indent=1).encode()[:-2]).crc:08x}"
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode() + b"\n"

    def is_from_newer_engine(self) -> bool:
        """Whether a later release than this one has saved the checkpoint."""
        try:
            return Version(self.engine_version) > Version(__version__)
        except InvalidVersion:
            return False


def parse_manifest(raw: bytes, file: Location) -> Manifest:
    """Parse and verify the content of the manifest `file`.

    Raises:
        DamagedCheckpointError: It is no manifest, fails its checksum, or names files outside its checkpoint.
        CheckpointError: It has a newer format. That is no damage, so a resume must not pass over it.
    """
    try:
        content = json.loads(raw)
        version = content["format"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DamagedCheckpointError(f"{file} is damaged (it is not a manifest).") from None
    if isinstance(version, int) and version > FORMAT and not _is_flipped_version(content):
        raise CheckpointError(
            f"{file} has checkpoint format {version}, from a newer trainer-engine "
            f"({content.get('engine_version')}). This is {__version__}, which reads formats up to {FORMAT}: upgrade it."
        )
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise DamagedCheckpointError(
            f"{file} is damaged ({'.'.join(map(str, problem['loc']))}: {problem['msg']})."
        ) from None
    for suffix, record in manifest.suffixes().items():
        if not record.name.startswith(manifest.name) or not is_own_suffix(suffix) or "/" in manifest.name:
            raise DamagedCheckpointError(f"{file} is damaged (it points outside its checkpoint, to {record.name!r}).")
    if content.pop("checksum", None) != _checksum(content):
        raise DamagedCheckpointError(f"{file} is damaged (checksum mismatch).")
    return manifest


def _is_flipped_version(content: dict[str, Any]) -> bool:
    """Whether this is a sound manifest of ours but for its format. A newer engine's has a checksum that fits."""
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return any(_checksum({**rest, "format": known}) == content.get("checksum") for known in range(1, FORMAT + 1))


def is_own_suffix(suffix: str) -> bool:
    """Whether a file with this suffix stays inside its checkpoint, on every system."""
    return not re.search(r"[\\\0]|/\.\.(/|$)", suffix)


def _checksum(content: Mapping[str, Any]) -> str:
    return f"{Digest.of(json.dumps(content, sort_keys=True).encode()).crc:08x}"


def suffixes_found(prefix: Location) -> list[str]:
    """The suffixes of the files at `prefix` that have standard names, for a checkpoint whose manifest can't say."""
    rests = [name.removeprefix(prefix.name) for name in prefix.parent.names() if name.startswith(prefix.name)]
    return list(filter(FILE_SUFFIX.fullmatch, rests))
