"""Faster linear layers for decoding on a CPU, where a product has few rows and its time goes to reading the weight.

MKL computes `weight @ rows.T` up to twice as fast as `rows @ weight.T`. oneDNN is faster still on a copy of the weight
in its own layout, which takes as long to make as some fifteen tokens save.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_FASTER_SWAPPED = range(2, 49)
_FASTER_REORDERED = range(2, 17)
_TOKENS_THAT_REPAY_A_COPY = 24


def copies_weights(new_tokens: int) -> bool:
    is_supported = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
    return is_supported and new_tokens >= _TOKENS_THAT_REPAY_A_COPY


@contextmanager
def skinny_products(model: nn.Module, new_tokens: int, *, enabled: bool) -> Iterator[None]:
    """The copies last only as long as this context, so none outlives an update."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear] if enabled else []
    for layer in layers:
        vars(layer)["forward"] = _Product(layer, may_copy=copies_weights(new_tokens))
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


class _Product:
    def __init__(self, layer: nn.Linear, *, may_copy: bool) -> None:
        self._layer, self._may_copy = layer, may_copy
        self._reordered: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias, width = self._layer.weight, self._layer.bias, self._layer.in_features
        rows = inputs.numel() // width
        if self._may_copy and rows in _FASTER_REORDERED:
            if self._reordered is None:
                self._reordered = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            return torch.ops.mkldnn._linear_pointwise(inputs, self._reordered, bias, "none", [], "")
        if rows not in _FASTER_SWAPPED:
            return nn.functional.linear(inputs, weight, bias)
        outputs = torch.mm(weight, inputs.reshape(-1, width).T).T.contiguous()
        return (outputs if bias is None else outputs.add_(bias)).view(*inputs.shape[:-1], -1)
