"""Checksums that are summed on a tensor's own device, so that no weight is copied to the host for them."""

from collections.abc import Iterable

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORD_BYTES = 8
_GRID_WIDTH = 1024
_MIXER = 0x2545F4914F6CDD1D  # Any large odd number.


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])


def _sum_along(grid: Tensor, axis: int) -> Tensor:
    """On a CPU this takes NumPy's single thread, since torch's threads are slow on cores that a server shares."""
    return torch.from_numpy(grid.numpy().sum(axis)) if grid.is_cpu else grid.sum(axis)


class RunningSum:
    """The sum of a tensor's memory as 64-bit words, and their sum weighted by position, both modulo 2**64.

    Integer sums are exact in any order, so every device gives the same. A change of one element always shows.
    Tensors that are added one after another give the sums of their concatenation.
    """

    def __init__(self) -> None:
        self._sums: Tensor | int = 0
        self._word_count = 0
        self._tail: Tensor | None = None  # The bytes that have yet to fill a word.

    def update(self, tensor: Tensor) -> None:
        """Add a tensor's elements, in row-major order. The host does not wait for the device."""
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        if self._tail is not None:
            data = torch.cat([self._tail, data])
        elif data.storage_offset() % _WORD_BYTES:
            data = data.clone()
        whole_bytes = len(data) - len(data) % _WORD_BYTES
        self._tail = data[whole_bytes:].clone() if whole_bytes < len(data) else None
        words = data[:whole_bytes].view(torch.int64)
        in_full_rows = len(words) - len(words) % _GRID_WIDTH
        if in_full_rows:
            self._add_grid(words[:in_full_rows].view(-1, _GRID_WIDTH))
        if in_full_rows < len(words):
            self._add_grid(words[in_full_rows:].view(1, -1))

    def _add_grid(self, grid: Tensor) -> None:
        """A position is its row's start plus its column. So the words are only read, and never multiplied or copied."""
        end = self._word_count + grid.numel()
        row_starts = torch.arange(self._word_count, end, grid.shape[1], device=grid.device)
        columns = torch.arange(grid.shape[1], device=grid.device)
        row_sums = _sum_along(grid, 1)
        weighted = (row_sums * row_starts).sum() + (_sum_along(grid, 0) * columns).sum()
        self._sums = self._sums + torch.stack([row_sums.sum(), weighted])
        self._word_count = end

    def hexdigest(self) -> str:
        """Return the length, the sums and any last bytes as text."""
        plain, weighted = torch.as_tensor(self._sums).expand(2).tolist()
        tail = b"" if self._tail is None else bytes(self._tail.tolist())
        return f"{self._word_count:x}/{plain:x}/{weighted:x}/{tail.hex()}"


def running_sum(tensor: Tensor) -> RunningSum:
    """Return the sums of one tensor."""
    total = RunningSum()
    total.update(tensor)
    return total


def vector_hashes(vectors: Tensor) -> Tensor:
    """Return a number for each row of `[vectors, rank]`, on the host. Rows of zeros, and zeros at the end, add none."""
    generator = torch.Generator().manual_seed(0)
    multipliers = torch.empty(vectors.shape[1], dtype=torch.int64, device="cpu").random_(generator=generator) | 1
    hashes = (_bits(vectors).long() * multipliers.to(vectors.device)).sum(1).cpu()
    return hashes[hashes != 0]


def set_digest(hashes: Iterable[Tensor]) -> tuple[int, str]:
    """Return how many distinct numbers there are, and a digest of them that neither order nor repeats change."""
    distinct = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *hashes]).unique()
    mixed = (distinct ^ (distinct >> 29)) * _MIXER
    return len(distinct), f"{mixed.sum().item():x}"
