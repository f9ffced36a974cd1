"""The folder of `--speculative-learn`: a drafter like any other, and the record of its updates."""

import contextlib
import fcntl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from draftwood.core.errors import ConfigError
from draftwood.core.files import require_lasting
from draftwood.core.messages.learning import Learning, Update
from draftwood.drafters.training.files import CONFIG, publish, write_json
from draftwood.models.loading.checkpoint import Checkpoint

_FORMAT, _FLAG = 1, "--speculative-learn"
_RECORD, _LOCK = "learning.json", "learning.lock"
_LISTED = 100  # Of the latest updates.


class _Record(msgspec.Struct):
    format: int
    origin: str | None  # The drafter that it started from.
    updates: int = 0
    adopted: int = 0
    latest: list[dict[str, Any]] = []

    @property
    def learning(self) -> Learning:
        return Learning(self.updates, self.adopted, tuple(Update(**each) for each in self.latest))


@dataclass(frozen=True)
class LearningFolder:
    path: Path

    def drafter(self) -> Checkpoint | None:
        """What has been learned, if anything."""
        return Checkpoint.locate(str(self.path)) if self._read() and (self.path / CONFIG).exists() else None

    def require_origin(self, named: Checkpoint) -> None:
        """Learning from another drafter would overwrite this one, and going on with this one ignore the other."""
        if (record := self._read()) and named.name not in (record.origin, str(self.path)):
            raise ConfigError(
                f"{self.path} holds a drafter that was learned from {record.origin or 'nothing'}, and not from "
                f"{named.name}; drop --speculative-draft-model-path to go on with it, or give {_FLAG} a new folder."
            )

    def open(self, origin: str | None) -> Learning:
        """Makes it if need be, for its owner alone, since the weights come from users' text."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._locked():
                if (record := self._read()) is None or not self.drafter():
                    write_json(self.path / _RECORD, msgspec.to_builtins(record := _Record(_FORMAT, origin)))
        except OSError as error:
            raise ConfigError(f"Cannot write to {_FLAG} {self.path} ({error}); name another folder.") from None
        return record.learning

    def learning(self) -> Learning:
        """With the updates of every replica that shares it."""
        return self._record().learning

    def add(self, update: Update, config: Mapping[str, Any], weights: bytes | None, adopted: int) -> Learning:
        """Weights come with it if they beat those that were the `adopted`-th. They are kept if those are the last."""
        with self._locked():
            record = self._record()
            is_kept = weights is not None and record.adopted == adopted
            if weights and is_kept:
                publish(self.path, config, weights)
            record.updates, record.adopted = record.updates + 1, record.adopted + is_kept
            entry = asdict(update) | {"number": record.updates, "adopted": is_kept}
            record.latest = [*record.latest, entry][-_LISTED:]
            write_json(self.path / _RECORD, msgspec.to_builtins(record))
        return record.learning

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.path / _LOCK).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _record(self) -> _Record:
        if (record := self._read()) is None:
            raise FileNotFoundError(f"{self.path / _RECORD} is gone")
        return record

    def _read(self) -> _Record | None:
        require_lasting(self.path, _FLAG)
        try:
            # Another replica may be writing the record just now, and a new disk's root is not empty.
            names = {each.name for each in self.path.iterdir() if each.suffix != ".partial"} - {"lost+found", _LOCK}
            if names and _RECORD not in names:
                raise ConfigError(
                    f"{self.path} holds something other than a learned drafter; give {_FLAG} a new folder."
                )
            record = msgspec.json.decode((self.path / _RECORD).read_bytes(), type=_Record)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            raise ConfigError(f"Cannot read {_FLAG} {self.path} ({error}); name another folder.") from None
        if record.format != _FORMAT:
            raise ConfigError(f"{self.path} is from a later Draftwood; give {_FLAG} a new folder.")
        return record
