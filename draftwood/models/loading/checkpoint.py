"""Finds a checkpoint's files, in a folder or on the Hub."""

import contextlib
import json
import os
import re
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError

from draftwood.core.environment import cache_folder
from draftwood.core.errors import ConfigError, first_line
from draftwood.models.loading.downloads import download, download_all, gate_advice

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


@dataclass(frozen=True)
class Checkpoint:
    """Names files without holding their paths, so that each node can fetch its own copy."""

    name: str
    files: frozenset[str]
    commit: str | None = None  # None for a folder.

    @staticmethod
    def locate(name: str, revision: str | None = None) -> "Checkpoint":
        folder = Path(name).expanduser()
        if folder.is_file() and folder.suffix == ".json":
            return _LoneConfig(str(folder.resolve()), frozenset({"config.json"}))
        if folder.is_dir():
            return Checkpoint(str(folder.resolve()), _files_in(folder))
        cached = None
        try:
            cached = _cached_config(name, revision)
            listing = hub.model_info(name, revision=revision, timeout=5 if cached else 60)
            if not (cached and cached.parent.name == listing.sha):
                with contextlib.suppress(Exception):  # Only a download by name records what the name stands for.
                    hub.hf_hub_download(name, "config.json", revision=revision)
            _remember(str(listing.sha), files := frozenset(file.rfilename for file in listing.siblings or ()))
            return Checkpoint(name, files, listing.sha)
        except HFValidationError:
            raise ConfigError(f"{name!r} is neither a folder nor a Hub name such as 'org/model'.") from None
        except Exception as error:  # The Hub client's network errors share no base class.
            if cached:
                return Checkpoint(name, _files_in(cached.parent).union(_recall(cached.parent.name)), cached.parent.name)
            raise ConfigError(
                gate_advice(name, error)
                or f"{name!r} is not a folder, and the Hub did not provide it ({first_line(error)}). Check the name, "
                "--revision and the network; for a private model set HF_TOKEN or run `hf auth login`."
            ) from None

    def identity(self) -> str:
        """Its name, and what changes when its weights do."""
        if self.commit:
            return f"{self.name}@{self.commit[:12]}"
        return f"{self.name}@{max(int(file.stat().st_mtime) for file in self.weight_files())}"

    def path(self, file: str) -> Path:
        """Where a file lies, after downloading it if need be."""
        if file not in self.files:
            raise ConfigError(f"{self.name} lacks {file}; download or copy the whole checkpoint again.")
        if self.commit is None:
            if not Path(self.name).is_dir():
                raise ConfigError(
                    f"The node {socket.gethostname()} has no folder {self.name}; copy it to that path on every node, "
                    "or give a Hub name, which each node downloads."
                )
            return Path(self.name) / file
        return download(self.name, self.commit, file)

    def paths(self, files: Sequence[str]) -> list[Path]:
        """As `path`, with the downloads side by side."""
        if self.commit and self.files.issuperset(files):
            return download_all(self.name, self.commit, files)
        return [self.path(file) for file in sorted(files, key=self.files.__contains__)]  # A missing one fails first.

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {path} ({error}); download or copy it again.") from None
        if not isinstance(content, dict):
            raise ConfigError(f"{path} does not hold a JSON object; download or copy it again.")
        return content

    @contextlib.contextmanager
    def reading_config(self) -> Iterator[None]:
        """Lets code read config.json as if it were sound, and names the checkpoint if it is not."""
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self.name}: {error}") from None
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            cause = f"lacks {error}" if isinstance(error, KeyError) else f"is inconsistent: {error}"
            raise ConfigError(f"config.json of {self.name} {cause}; restore the original file.") from None

    def small_files(self) -> Path:
        """A folder with everything but the weights."""
        paths = self.paths([file for file in sorted(self.files) if file.endswith(_SMALL_FILES) and "/" not in file])
        return paths[0].parent if paths else Path(self.name)

    def weight_files(self, tensors: str | None = None) -> list[Path]:
        """With a regex of the tensors that are wanted, the Hub's other files need not be downloaded."""
        if tensors and self.commit and (indexed := self.indexed_tensors()):
            return self.paths(sorted({file for name, file in indexed.items() if re.search(tensors, name)}))
        return self.paths(self.weight_names())

    def indexed_tensors(self) -> dict[str, str] | None:
        """Each tensor's file, if an index says so."""
        return self.read_json(_INDEX).get("weight_map", {}) if _INDEX in self.files else None

    def weight_names(self) -> list[str]:
        if (tensors := self.indexed_tensors()) is not None:
            return sorted(set(tensors.values()))
        if _SINGLE in self.files:
            return [_SINGLE]
        raise ConfigError(
            f"{self.name} has neither {_SINGLE} nor {_INDEX}. Save it in the safetensors format, "
            "or use --load-format dummy for random weights."
        )


@dataclass(frozen=True)
class _LoneConfig(Checkpoint):
    """Enough for `plan`, and for dummy weights."""

    def path(self, file: str) -> Path:
        return Path(self.name) if file in self.files else super().path(file)


def _remember(commit: str, files: frozenset[str]) -> None:
    """For when the Hub cannot be reached. This node's cache may lack the weights, which other nodes load."""
    with contextlib.suppress(OSError):
        (path := cache_folder() / "listings" / commit).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(sorted(files)), "utf-8")


def _recall(commit: str) -> list[str]:
    with contextlib.suppress(OSError):
        return (cache_folder() / "listings" / commit).read_text("utf-8").splitlines()
    return []


def _cached_config(name: str, revision: str | None) -> Path | None:
    found = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(found) if isinstance(found, str) else None


def _files_in(folder: Path) -> frozenset[str]:
    return frozenset(name for name in os.listdir(folder) if (folder / name).is_file())
