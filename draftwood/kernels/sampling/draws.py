"""From requests' sampling fields to the inputs of the sampling kernels. Target and drafter share it."""

import numpy as np
from numpy.typing import NDArray

from draftwood.core.request_table import NO_LIMIT
from draftwood.kernels.interface import Draw, Filters
from draftwood.kernels.layout import Tensors
from draftwood.kernels.sampling.noise import position_key


def draw_arrays(sampling: NDArray, positions: NDArray, sharpness: float = 1.0) -> dict[str, NDArray]:
    """For the tokens at some positions [..., n] of n entries of `RequestTable.sampling`.

    Sharpness scales the scores and keeps their order.
    """
    is_random = sampling["temperature"] > 0
    keys = positions.astype(np.uint64)
    return {
        "scales": sharpness / (sampling["temperature"] + ~is_random),
        "noise_scales": sharpness * is_random,
        "keys": position_key(sampling["noise_seed"], keys) if is_random.any() else keys,
    }


def blank_draws(*shape: int) -> dict[str, NDArray]:
    return {"scales": np.ones(shape[-1]), "noise_scales": np.zeros(shape[-1]), "keys": np.zeros(shape, np.uint64)}


def filter_arrays(sampling: NDArray) -> dict[str, NDArray]:
    scales = 1 / np.where(sampling["filters"], sampling["temperature"], 1)
    return {"filter_scales": scales, **{name: sampling[name] for name in ("top_k", "top_p", "min_p")}}


def blank_filters(count: int) -> dict[str, NDArray]:
    ones = np.ones(count)
    return {"filter_scales": ones, "top_k": np.full(count, NO_LIMIT), "top_p": ones, "min_p": np.zeros(count)}


def draw_of(inputs: Tensors, *, noisy: bool) -> Draw:
    return Draw(inputs["scales"], inputs["noise_scales"], inputs["keys"], noisy)


def filters_of(inputs: Tensors) -> Filters:
    return Filters(inputs["filter_scales"], inputs["top_k"], inputs["top_p"], inputs["min_p"])
