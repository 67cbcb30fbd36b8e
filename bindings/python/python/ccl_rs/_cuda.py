"""Runs batches of CUDA tensors, by the rules that torch's NCCL backend follows.

A blocking call goes on the current stream. Any other goes on a side stream that first waits for the
current one. The caching allocator knows nothing of that stream, so the call's tensors are kept until
the caller's stream waits for it or it is seen to be complete.
"""

import inspect
import math
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, cuda

from ._batch import Batch
from ._errors import ArgumentError, Error
from ._native import Communicator

# The longest pause between two looks at an event, in seconds.
_LONGEST_NAP = 0.002


class Gpu:
    """The CUDA side of a process group. All ranks make theirs together."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        comm.attach(device.index)
        self._comm = comm
        self._device = device
        # One is enough, since a communicator runs its calls in order anyway.
        self._side_stream = cuda.Stream(device, priority=-1)
        self._unfinished: list[CudaWork] = []
        self._lock = threading.Lock()

    def run(self, batch: Batch, blocks: bool) -> "CudaWork":
        if batch.device != self._device:
            raise ArgumentError(
                f"{batch.name}: this group uses {self._device}, but the tensors are on {batch.device}"
            )
        stream = current = cuda.current_stream(self._device)
        if not blocks:
            stream = self._side_stream
            stream.wait_stream(current)
        with cuda.stream(stream):
            try:
                for operation in batch.submissions():
                    self._comm.enqueue(operation, stream.cuda_stream)
                if batch.epilogue:
                    batch.finish()
            except BaseException:
                # What was enqueued uses tensors that are about to be freed.
                if not blocks:
                    current.wait_stream(stream)
                raise
            work = CudaWork(self._comm, batch, stream, is_on_side_stream=not blocks)
            # A capture forbids looking at events, and must join its side streams before it ends.
            if not cuda.is_current_stream_capturing():
                with self._lock:
                    self._unfinished = [w for w in [*self._unfinished, work] if w.needs_tensors()]
        return work

    def drain(self) -> None:
        """Blocks until the current stream and this group's calls are complete."""
        for stream in [cuda.current_stream(self._device), self._side_stream]:
            _await(self._comm, stream.record_event(), math.inf)


class CudaWork(dist.Work):
    """A call on CUDA tensors. Waiting holds up the current stream, not the thread."""

    def __init__(
        self, comm: Communicator, batch: Batch, stream: cuda.Stream, is_on_side_stream: bool
    ) -> None:
        super().__init__()
        self._comm = comm
        self._name = batch.name
        self._results = batch.results
        self._stream = stream
        self._end = stream.record_event()
        self._kept = batch.kept if is_on_side_stream else []
        self._future: torch.futures.Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        cuda.current_stream(self._stream.device).wait_event(self._end)
        self._kept = []
        if timeout and not _await(self._comm, self._end, timeout.total_seconds()):
            raise Error(
                f"{self._name} did not complete within {timeout.total_seconds():g} s, "
                "and is still in flight"
            )
        self._comm.check()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            self._comm.check()
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if self._future is None:
            # It is complete at once, and makes the streams of those who use it wait for ours.
            self._future = torch.futures.Future(devices=[self._stream.device])
            with cuda.stream(self._stream):
                self._future.set_result(self._results)
        return self._future

    def needs_tensors(self) -> bool:
        return bool(self._kept) and not self.is_completed()


def batched_transfers() -> int:
    """The length of the ``batch_isend_irecv`` that is calling, or 1.

    A GPU runs separate transfers in order, so those of a batch would deadlock unless they go as one.
    PyTorch 2.10 announces a batch only to groups written in C++, which leaves us its stack frame.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "batch_isend_irecv" and "p2p_op_list" in frame.f_locals:
            return len(frame.f_locals["p2p_op_list"])
        frame = frame.f_back
    return 1


def _await(comm: Communicator, event: cuda.Event, seconds: float) -> bool:
    """Unlike ``Event.synchronize``, it hears Ctrl-C and failures."""
    started = time.monotonic()
    while not event.query():
        comm.check()
        waited = time.monotonic() - started
        if waited >= seconds:
            return False
        time.sleep(min(waited / 16, _LONGEST_NAP))
    comm.check()
    return True
