"""How vLLM holds a family's tensors: fused, padded, and cut for tensor parallelism."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from grpo_core.storage.plan import ModelShape

_VOCABULARY_MULTIPLE = 64
_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16, 32, 64)  # The padded vocabulary must divide too.


@dataclass(frozen=True)
class EngineLayout:
    """Layers go by the last part of their name on the hub. One that is not listed is whole on every rank."""

    fused: Mapping[str, tuple[str, ...]]
    """From a layer of vLLM's to the hub's layers that it joins, in order."""
    column_parallel: tuple[str, ...]
    """Each rank has a share of the outputs."""
    key_value: tuple[str, ...]
    """Likewise, but in whole key heads, which several ranks hold if there are too few."""
    row_parallel: tuple[str, ...]
    """Each rank has a share of the inputs."""
    vocabulary_parallel: tuple[str, ...]
    """Each rank has a share of the padded vocabulary."""

    def name_in_engine(self, hub_name: str, *, is_adapter: bool = False) -> str:
        """Return the name of the engine's tensor that holds this one. A fused layer's adapters stay apart, numbered."""
        *path, layer, kind = hub_name.split(".")
        index = 0
        for fused_layer, parts in self.fused.items():
            if layer in parts:
                index = parts.index(layer)
                layer = fused_layer
                break
        return ".".join([*path, layer, f"{kind}.{index}" if is_adapter else kind])

    def part_of_rank(self, hub_name: str, tensor: Tensor, *, rank: int, size: int, key_heads: int) -> Tensor:
        """Return what one of `size` tensor-parallel ranks holds of a whole tensor. It is empty if that is padding."""
        *_, layer, kind = hub_name.split(".")
        if layer in self.vocabulary_parallel:
            return _padded_rows(tensor, rank, size)
        if layer in self.row_parallel and kind in ("weight", "lora_A"):
            return tensor.chunk(size, dim=1)[rank]
        if layer in self.column_parallel and kind != "lora_A":
            return tensor.chunk(size)[rank]
        if layer in self.key_value and kind != "lora_A":
            part_count = min(size, key_heads)
            return tensor.chunk(part_count)[rank * part_count // size]
        return tensor


def tensor_parallel_sizes(shape: ModelShape) -> list[int]:
    """Return the numbers of GPUs among which vLLM can split a model of this shape, whatever its layout."""

    def fits(size: int) -> bool:
        key_heads_fit = shape.key_heads % size == 0 or size % shape.key_heads == 0
        return key_heads_fit and shape.query_heads % size == 0 and shape.intermediate % size == 0

    return [size for size in _TENSOR_PARALLEL_SIZES if fits(size)]


def _padded_rows(tensor: Tensor, rank: int, size: int) -> Tensor:
    padded_length = len(tensor) + -len(tensor) % _VOCABULARY_MULTIPLE
    row_count = padded_length // size
    rows = tensor[row_count * rank : row_count * (rank + 1)]
    if len(rows) in (0, row_count):  # Even padding of nothing would copy the whole embedding.
        return rows
    return nn.functional.pad(rows, (0, 0, 0, row_count - len(rows)))


LLAMA_LAYOUT = EngineLayout(
    fused={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")},
    column_parallel=("q_proj", "gate_proj", "up_proj"),
    key_value=("k_proj", "v_proj"),
    row_parallel=("o_proj", "down_proj"),
    vocabulary_parallel=("embed_tokens", "lm_head"),
)
