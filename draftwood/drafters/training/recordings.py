"""A folder of the target's answers with their hidden states, a file for each."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import asdict
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from draftwood.core.errors import ConfigError
from draftwood.core.messages.step import Sampling
from draftwood.drafters.training.files import write_whole

_FORMAT = 1
_MANIFEST = "recordings.json"


@dataclass(frozen=True, slots=True)
class Recording:
    tokens: Tensor  # [positions + 1] int64: the last was drawn and never processed.
    hidden: Tensor  # [positions, taps, width]
    num_prompt_tokens: int
    sampling: Sampling

    @property
    def answer_tokens(self) -> int:
        return len(self.hidden) - self.num_prompt_tokens


@dataclass(frozen=True)
class Recordings:
    folder: Path
    model: str
    taps: tuple[int, ...]

    @staticmethod
    def open(folder: Path, model: str, taps: Sequence[int], spare: Sequence[int] = ()) -> "Recordings":
        """Creates the folder with the spare taps too, or checks that it holds at least these taps of this model."""
        if not (folder / _MANIFEST).exists():
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise ConfigError(f"{folder} holds something other than recordings; name a new folder.")
            folder.mkdir(parents=True, exist_ok=True)
            (created := Recordings(folder, model, tuple(sorted({*taps, *spare})))).note_seconds(0)
            return created
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            found, is_known = (
                Recordings(folder, manifest["model"], tuple(manifest["taps"])),
                manifest["format"] == _FORMAT,
            )
        except (KeyError, TypeError, ValueError):
            is_known = False
        if not is_known:
            raise ConfigError(f"{folder / _MANIFEST} is damaged or from a later Draftwood; name a new folder.")
        if found.model != model or not set(taps) <= set(found.taps):
            layers = layer_ids(found.taps)
            raise ConfigError(f"{folder} holds layers {layers} of {found.model}; choose among those, or a new folder.")
        return found

    @property
    def seconds(self) -> float:
        """How long recording has taken, over all runs."""
        return json.loads((self.folder / _MANIFEST).read_bytes())["seconds"]

    def note_seconds(self, seconds: float) -> None:
        manifest = {"format": _FORMAT, "model": self.model, "taps": self.taps, "seconds": seconds}
        write_whole(self.folder / _MANIFEST, json.dumps(manifest).encode(), syncs=False)

    def path(self, noise_seed: int) -> Path:
        return self.folder / f"{noise_seed:016x}.safetensors"

    def paths(self) -> list[Path]:
        """In an order that is random, and the same each time."""
        return sorted(self.folder.glob("[0-9a-f]" * 16 + ".safetensors"))

    def texts(self, paths: Sequence[Path], taps: Sequence[int]) -> Sequence[Recording]:
        """Each is read when it is asked for."""
        return _Texts(self, paths, taps)

    def save(self, recording: Recording) -> None:
        path = self.path(recording.sampling.noise_seed)
        facts = {"prompt": str(recording.num_prompt_tokens), "sampling": json.dumps(asdict(recording.sampling))}
        taps = {str(tap): part.contiguous() for tap, part in zip(self.taps, recording.hidden.unbind(1), strict=True)}
        write_whole(path, save({"tokens": recording.tokens, **taps}, facts), syncs=False)

    def load(self, path: Path, taps: Sequence[int]) -> Recording:
        try:
            with safe_open(path, framework="pt") as file:
                facts, tokens = file.metadata(), file.get_tensor("tokens").clone()
                parts = [file.get_tensor(str(tap)) for tap in taps]
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"Cannot read the recording {path} ({error}); delete it and run again.") from None
        hidden = torch.stack(parts, dim=1) if parts else torch.empty(len(tokens) - 1, 0, 0)
        return Recording(tokens, hidden, int(facts["prompt"]), Sampling(**json.loads(facts["sampling"])))


@dataclass(frozen=True)
class _Texts(Sequence[Recording]):
    recordings: Recordings
    paths: Sequence[Path]
    taps: Sequence[int]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        return self.recordings.load(self.paths[index], self.taps)


def layer_ids(taps: Sequence[int]) -> str:
    """As --speculative-target-layer-ids takes them."""
    return ",".join(str(tap - 1) for tap in taps)
