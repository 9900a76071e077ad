"""Faster linear layers for decoding on a CPU.

With few rows, MKL computes `weight @ rows.T` up to twice as fast as `rows @ weight.T`.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_FASTER_SWAPPED = range(9, 49)


@contextmanager
def swapped_products(model: nn.Module, *, enabled: bool) -> Iterator[None]:
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear] if enabled else []
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() // layer.in_features not in _FASTER_SWAPPED:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = torch.mm(layer.weight, inputs.reshape(-1, layer.in_features).T).T.contiguous()
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).view(*inputs.shape[:-1], -1)
