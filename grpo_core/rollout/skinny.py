"""Faster linear layers for decoding on a CPU, where a product has few rows and its time goes to reading the weight.

MKL computes `weight @ rows.T` up to twice as fast as `rows @ weight.T`, and where a layer widens, oneDNN is faster at
it still. The other layers gain from a copy of the weight in narrow panels, which some fifteen tokens repay.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_FASTER_SWAPPED = range(2, 65)
_FASTER_WIDENING = range(6, 33)
_FASTER_IN_PANELS = range(6, 16)
_PANEL_WIDTH = 16
_TOKENS_THAT_REPAY_A_COPY = 24


def copies_weights(new_tokens: int) -> bool:
    return _HAS_ONEDNN and new_tokens >= _TOKENS_THAT_REPAY_A_COPY


@contextmanager
def skinny_products(model: nn.Module, new_tokens: int, *, enabled: bool) -> Iterator[None]:
    """The copies last only as long as this context, so none outlives an update."""
    layers = {layer: name for name, layer in model.named_modules() if enabled and type(layer) is nn.Linear}
    for layer, name in layers.items():
        is_gated = name.endswith(("gate_proj", ".up_proj"))  # What follows these takes either order in memory.
        vars(layer)["forward"] = _Product(layer, may_copy=copies_weights(new_tokens), may_stay_swapped=is_gated)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


class _Product:
    def __init__(self, layer: nn.Linear, *, may_copy: bool, may_stay_swapped: bool) -> None:
        self._may_stay_swapped = may_stay_swapped
        self._weight, self._bias, self._width = layer.weight, layer.bias, layer.in_features
        self._widens = _HAS_ONEDNN and layer.out_features >= 2 * layer.in_features
        self._may_copy = may_copy and not self._widens and layer.out_features % _PANEL_WIDTH == 0
        self._panels: Tensor | None = None  # [panel, input, output]

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias, rows = self._weight, self._bias, inputs.numel() // self._width
        if self._may_copy and rows in _FASTER_IN_PANELS:
            if self._panels is None:
                self._panels = weight.unflatten(0, (-1, _PANEL_WIDTH)).mT.contiguous()
            products = torch.bmm(inputs.reshape(1, rows, -1).expand(len(self._panels), -1, -1), self._panels)
            outputs = products.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
            return outputs if bias is None else outputs.add_(bias)
        if rows not in _FASTER_SWAPPED:
            return nn.functional.linear(inputs, weight, bias)
        flat = inputs.reshape(rows, -1)
        flat = flat.contiguous() if rows < _FASTER_IN_PANELS.stop else flat
        swapped = _onednn_linear(weight, flat) if self._widens and rows in _FASTER_WIDENING else weight @ flat.T
        outputs = swapped.T if self._may_stay_swapped else swapped.T.contiguous()
        return (outputs if bias is None else outputs.add_(bias)).view(*inputs.shape[:-1], -1)


def _onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")
