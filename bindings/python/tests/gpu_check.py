"""CUDA tensors on real GPUs. It is the pytorch case of gpu-check, and so does without pytest."""

import itertools
from functools import partial

import torch
import torch.distributed as dist
from ranks import assert_equal, run, sample
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from workloads import assert_matches, every_collective, network, sharded, strided, train

# GPU cycles: long enough for the host to get far ahead.
DELAY = 200_000_000


def use(kind, rank):
    if kind == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_default_device(kind)


def calls(rank, size, kind):
    use(kind, rank)
    dtypes, layouts = [torch.float32, torch.bfloat16, torch.bool], [torch.clone, strided]
    for layout, dtype, columns, async_op in itertools.product(
        layouts, dtypes, [5, 40_001], [False, True]
    ):
        every_collective(rank, size, layout, dtype, columns, async_op)
    for layout in layouts:
        received, sent = layout(torch.zeros(2, 1 << 20)), layout(sample(rank, 2, 1 << 20))
        pair = [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, sent, 1 - rank)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        assert_equal(received, sample(1 - rank, 2, 1 << 20))


def training(rank, size, kind):
    use(kind, rank)
    reference = train(network())
    for hook, tolerance in [(None, 1e-4), (fp16_compress_hook, 2e-3)]:
        model = DistributedDataParallel(network(rank), bucket_cap_mb=1e-4)
        if hook:
            model.register_comm_hook(None, hook)
        assert_matches(train(model, rank, size), reference, tolerance)
    model = sharded(network(), init_device_mesh(kind, (size,)))
    assert_matches(train(model, rank, size), reference, 1e-4)


def streams_and_the_allocator(rank, size, kind):
    use(kind, rank)
    dist.all_reduce(torch.zeros(1))
    for ending in ("blocking", "wait", "future"):
        with torch.cuda.stream(torch.cuda.Stream()):
            share, whole = torch.zeros(1 << 20), torch.zeros(2, 1 << 20)
            torch.cuda._sleep(DELAY * (1 + rank))
            share += rank + 1
            work = dist.all_gather_into_tensor(whole.view(-1), share, async_op=ending != "blocking")
            # If the input were free, this would take its memory.
            del share
            torch.full([1 << 20], -1.0)
            if ending == "wait":
                work.wait()
            elif ending == "future":
                work.get_future().wait()
            assert whole.amin(1).tolist() == whole.amax(1).tolist() == [1, 2]


if __name__ == "__main__":
    for case in (calls, training, streams_and_the_allocator):
        run(2, partial(case, kind="cuda"))
    print(f"ccl_rs under PyTorch {torch.__version__}: calls, DDP, FSDP2, streams, the allocator")
