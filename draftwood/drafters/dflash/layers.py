"""The layers that a block passes through: DFlash's, and DFlash2's, which convolve along the block."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from draftwood.drafters.dflash.format import ConvolutionShape, DFlashFormat
from draftwood.kernels.layout import Batch
from draftwood.models.architectures.llama import Attention
from draftwood.models.layers.linear import ColumnLinear, GatedMlp, Loader
from draftwood.models.loading.weights import ALL


class BlockLayer:
    def __init__(self, form: DFlashFormat, loader: Loader, layer: str) -> None:
        self.attention, self._mlp = Attention(form.layers, loader, layer), form.layers.mlp(loader, layer)

    def __call__(self, x: Tensor, batch: Batch, angles: Tensor) -> Tensor:
        return self._mlp(self.attention(x, batch, angles))


class ConvolvedLayer:
    def __init__(self, form: DFlashFormat, shape: ConvolutionShape, loader: Loader, layer: str) -> None:
        arch = form.layers
        self.attention = Attention(arch, loader, layer, inputs=arch.hidden_size)
        self._mlp = GatedMlp(loader, f"{layer}.mlp", arch.hidden_size, arch.mlp_width, None, bias=arch.mlp_bias)
        self._around_attention, self._around_mlp = (
            _Convolutions(form, shape, loader, f"{layer}.{name}", f"{layer}.{norm}")
            for name, norm in (("attention_conv", "input_layernorm"), ("mlp_conv", "post_attention_layernorm"))
        )

    def __call__(self, x: Tensor, batch: Batch, angles: Tensor) -> Tensor:
        x = self._around_attention(x, lambda inputs: self.attention.attend(inputs, batch, angles))
        return self._around_mlp(x, lambda inputs: self._mlp.down(self._mlp.gate_up(inputs)))


class _Convolutions:
    """One before half a layer and one after it. Each token changes both kernels, for each group of channels."""

    def __init__(self, form: DFlashFormat, shape: ConvolutionShape, loader: Loader, name: str, norm: str) -> None:
        hidden = form.layers.hidden_size
        self._kernels, self._norm, self._block = loader.kernels, form.layers.norm(loader, norm), form.block_size
        base = loader.weights.read(f"{name}.base_kernel", [2, shape.taps, hidden])
        self._base = loader.kernels.vector(base).unflatten(2, (-1, shape.group))  # [2, taps, groups, channels]
        projection = f"{name}.kernel_projection", 2 * shape.taps * hidden // shape.group, ALL
        self._changes = ColumnLinear(loader, [projection], hidden, None)

    def __call__(self, residual: Tensor, half_layer: Callable[[Tensor], Tensor]) -> Tensor:
        x = self._kernels.normalize(residual, self._norm)
        changes = self._changes(x).view(-1, self._block, *self._base.shape[:3], 1)
        before, after = (self._base + changes).unbind(2)
        return residual + _convolve(half_layer(_convolve(x, before)), after)


def _convolve(x: Tensor, kernels: Tensor) -> Tensor:
    """x [blocks * block, width] with kernels [blocks, block, taps, groups, channels]. Tap t reads t tokens back."""
    blocks, size, taps, *channels = kernels.shape
    padded = F.pad(x.view(blocks, size, *channels), (0, 0, 0, 0, taps - 1, 0))
    total = kernels[:, :, 0] * padded[:, taps - 1 :]
    for tap in range(1, taps):
        total.addcmul_(kernels[:, :, tap], padded[:, taps - 1 - tap : -tap])
    return total.reshape(x.shape).to(x.dtype)
