"""Gumbel noise as a pure function of (seed, choice, position, token id).

Nothing about the batch, the tree or the shard enters it, so one seed gives one text, and the drafter can draw the
very noise that the target will.
"""

from typing import Any

import torch
from torch import Tensor

_MASK_64 = 2**64 - 1
_MASK_32 = 2**32 - 1
_INCREMENT = 0x9E3779B97F4A7C15


def _splitmix(state: Any, counter: Any) -> Any:
    x = (state + (counter + 1) * _INCREMENT) & _MASK_64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return x ^ (x >> 31)


def choice_seed(seed: int, choice: int) -> int:
    return _splitmix(_splitmix(seed, 0), choice)


def position_key(noise_seed: Any, position: Any) -> Any:
    """The key for the token at `position`, in 63 bits so that it fits an int64. It takes integers or uint64 arrays."""
    return _splitmix(noise_seed, position) >> 1


def shifted_seed(noise_seed: int, first: int) -> int:
    """The seed that gives a text the same noise after its tokens before `first` are cut off."""
    return (noise_seed + first * _INCREMENT) & _MASK_64


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on 32-bit words held in int64."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _MASK_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _MASK_32
    return x ^ (x >> 16)


def gumbel(keys: Tensor, token_ids: Tensor) -> Tensor:
    """Noise [nodes, tokens] in float32, from int64 keys [nodes] and token ids [tokens]."""
    keys = keys[:, None]
    bits = _mix(_mix(token_ids ^ (keys & _MASK_32)) ^ (keys >> 32))
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    # Winners come from the small uniforms, where float32 is dense: that keeps very rare tokens reachable.
    return -torch.log(-torch.log1p(-uniform))
