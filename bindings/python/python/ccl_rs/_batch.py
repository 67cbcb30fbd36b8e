"""What one call from torch amounts to: operations on addresses, and the tensors behind them."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ._errors import ArgumentError, unsupported
from ._native import Operation

# Whether it sends, the address, the count, the type and the peer.
Transfer = tuple[bool, int, int, str, int]


class Batch:
    """Gives the library tensors that it can address: the caller's own if possible, else stand-ins."""

    __slots__ = ("device", "epilogue", "kept", "name", "operations", "results", "transfers")

    def __init__(self, name: str, results: Sequence[Tensor] = ()) -> None:
        self.name = name
        self.results = list(results)
        self.device: torch.device | None = None
        self.operations: list[Operation] = []
        self.transfers: list[Transfer] = []
        # The owners of every address in the operations and transfers.
        self.kept: list[Tensor] = []
        # What is left to do once those are complete.
        self.epilogue: list[Callable[[], object]] = []

    def submissions(self) -> list[Operation]:
        if self.transfers:
            return [*self.operations, Operation.transfers(self.transfers)]
        return self.operations

    def is_on_gpu(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def finish(self) -> None:
        # Only this mode may write both to parameters and to inference tensors.
        with torch.inference_mode():
            for step in self.epilogue:
                step()

    def keep(self, tensor: Tensor) -> Tensor:
        self.kept.append(tensor)
        return tensor

    def buffer(self, tensor: Tensor, dtype: torch.dtype, *, reads: bool, writes: bool) -> Tensor:
        """``tensor`` as contiguous elements of ``dtype``."""
        tensor = self._admit(tensor)
        if _is_addressable(tensor, dtype):
            return tensor
        stand_in = self.keep(torch.empty(tensor.shape, dtype=dtype, device=tensor.device))
        self._connect(tensor, stand_in, reads, writes)
        return stand_in

    def source(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return self.buffer(tensor, dtype, reads=True, writes=False)

    def target(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return self.buffer(tensor, dtype, reads=False, writes=True)

    def joined(self, tensors: Sequence[Tensor], dtype: torch.dtype, *, writes: bool) -> Tensor:
        """``tensors`` laid end to end, to be read or else written."""
        tensors = [self._admit(tensor) for tensor in tensors]
        counts = [tensor.numel() for tensor in tensors]
        if _are_adjacent(tensors) and all(_is_addressable(tensor, dtype) for tensor in tensors):
            return tensors[0].data.as_strided([sum(counts)], [1])
        whole = self.keep(torch.empty(sum(counts), dtype=dtype, device=tensors[0].device))
        for tensor, part in zip(tensors, whole.split(counts), strict=True):
            self._connect(tensor, part.view(tensor.shape), not writes, writes)
        return whole

    def _connect(self, tensor: Tensor, stand_in: Tensor, reads: bool, writes: bool) -> None:
        # Autograd sees no other backend's writes either.
        data = tensor.data
        if writes:
            if any(step == 0 and n > 1 for step, n in zip(data.stride(), data.shape, strict=True)):
                raise ArgumentError(f"{self.name} cannot write to an expanded tensor; clone it")
            self.epilogue.append(lambda: data.copy_(stand_in))
        if reads:
            stand_in.copy_(data)

    def _admit(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor:
            tensor = self._unwrap(tensor)
        if tensor.layout is not torch.strided:
            raise unsupported(f"{self.name} on {tensor.layout} tensors")
        if tensor.is_quantized or tensor.is_nested:
            raise unsupported(f"{self.name} on quantized or nested tensors")
        device = tensor.device
        if self.device is None:
            if not (tensor.is_cpu or tensor.is_cuda):
                raise unsupported(f"{self.name} on {device.type} tensors")
            self.device = device
        elif device != self.device:
            raise ArgumentError(f"{self.name}: tensors are on both {self.device} and {device}")
        # The storage, since the caller may point the tensor itself at another.
        self.kept.append(tensor.data)
        return tensor

    def _unwrap(self, tensor: Tensor) -> Tensor:
        if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            return tensor
        # Late, since importing it takes long.
        from torch.distributed._functional_collectives import AsyncCollectiveTensor

        if isinstance(tensor, AsyncCollectiveTensor):
            return self._unwrap(tensor.trigger_wait())
        raise unsupported(
            f"{self.name} on a {type(tensor).__name__}; pass the tensor that it wraps"
        )


def _is_addressable(tensor: Tensor, dtype: torch.dtype) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.dtype is dtype and tensor.is_contiguous() and not is_lazy


def _are_adjacent(tensors: Sequence[Tensor]) -> bool:
    return all(
        one.data_ptr() + one.nbytes == other.data_ptr()
        and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
        for one, other in pairwise(tensors)
    )
