"""Runs PyTorch's "nccl" backend with two ranks, and checks that ccl is what answers."""

import ctypes
import tempfile

import torch
import torch.distributed as dist

RANKS = 2
LENGTH = 100_000


def check_library() -> None:
    # The global scope is where PyTorch's own references are resolved.
    describe = ctypes.CDLL(None).ncclGetErrorString
    describe.restype = ctypes.c_char_p
    assert b"ccl" in describe(3).split(), "NVIDIA's library is in use"


def check_collectives(rank: int, device: torch.device) -> None:
    ramp = torch.arange(RANKS * LENGTH, dtype=torch.float32, device=device)
    own, other = ramp * (rank + 1), 1 - rank
    whole, share = torch.empty_like(ramp), torch.empty(LENGTH, device=device)

    dist.all_reduce(whole.copy_(own))
    assert torch.equal(whole, ramp * 3)
    dist.broadcast(whole.copy_(own), src=1)
    assert torch.equal(whole, ramp * 2)
    dist.reduce_scatter_tensor(share, own)
    dist.all_gather_into_tensor(whole, share)
    assert torch.equal(whole, ramp * 3)
    dist.all_to_all_single(whole, own)
    part = ramp.chunk(RANKS)[rank]
    assert torch.equal(whole, torch.cat([part, part * 2]))
    swap = [dist.P2POp(dist.isend, own, other), dist.P2POp(dist.irecv, whole, other)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    assert torch.equal(whole, ramp * (other + 1))


def check_ddp(rank: int, device: torch.device) -> None:
    layer = torch.nn.Linear(64, 8, bias=False, device=device)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(torch.full((1, 64), rank + 1.0, device=device)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full_like(layer.weight, 1.5))


def run(rank: int, folder: str) -> None:
    check_library()
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS, device_id=device)
    check_collectives(rank, device)
    check_ddp(rank, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, args=(scratch,), nprocs=RANKS)
