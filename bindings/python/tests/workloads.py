"""What the tests and the check on real GPUs both run."""

import torch
import torch.distributed as dist
from ranks import assert_equal, sample
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss

STEPS = 4
ROWS = 24


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 10), nn.Tanh(), nn.Linear(10, 5)
    )


def batch(step, part=0, parts=1):
    generator = torch.Generator().manual_seed(step)
    pair = [torch.randn(ROWS, n, generator=generator, device="cpu") for n in (7, 5)]
    return [each.chunk(parts)[part].to(torch.get_default_device()) for each in pair]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


def train(model, part=0, parts=1, optimizer=None):
    optimizer = optimizer or sgd(model)
    for step in range(STEPS):
        inputs, targets = batch(step, part, parts)
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def weights(model):
    return [w.full_tensor() if isinstance(w, DTensor) else w.data for w in model.parameters()]


def assert_matches(model, reference, tolerance=1e-5):
    torch.testing.assert_close(weights(model), weights(reference), rtol=0, atol=tolerance)


def sharded(model, mesh):
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def strided(tensor):
    """The same values, with gaps and in the other order."""
    return tensor.new_zeros(tensor.shape[1], tensor.shape[0], 2)[..., 0].T.copy_(tensor)


def every_collective(rank, size, layout, dtype, columns, async_op):
    def of(source, rows=2):
        return sample(source, rows, columns, dtype=dtype)

    def blank(rows=2):
        return layout(torch.zeros(rows, columns, dtype=dtype))

    def call(collective, *arguments, **options):
        work = collective(*arguments, **options, async_op=async_op)
        assert work.wait() if async_op else work is None

    everyone, root = range(size), size - 1
    total = sum(of(source) for source in everyone).to(dtype)

    call(dist.all_reduce, tensor := layout(of(rank)))
    assert_equal(tensor, total)
    call(dist.reduce, tensor := layout(of(rank)), root)
    assert_equal(tensor, total if rank == root else of(rank))
    call(dist.broadcast, tensor := layout(of(rank)), root)
    assert_equal(tensor, of(root))

    call(dist.all_gather_into_tensor, whole := blank(2 * size), layout(of(rank)))
    assert_equal(whole, torch.cat([of(source) for source in everyone]))
    call(dist.all_gather, parts := [blank() for _ in everyone], layout(of(rank)))
    assert_equal(parts, [of(source) for source in everyone])
    call(dist.all_gather, parts := [blank(source) for source in everyone], layout(of(rank, rank)))
    assert_equal(parts, [of(source, source) for source in everyone])

    totals = sum(of(source, 2 * size) for source in everyone).to(dtype).chunk(size)
    call(dist.reduce_scatter_tensor, tensor := blank(), layout(of(rank, 2 * size)))
    assert_equal(tensor, totals[rank])
    parts = [layout(part) for part in of(rank, 2 * size).chunk(size)]
    call(dist.reduce_scatter, tensor := blank(), parts)
    assert_equal(tensor, totals[rank])
    call(dist.reduce_scatter, tensor := blank(rank), [layout(of(rank, to)) for to in everyone])
    assert_equal(tensor, sum(of(source, rank) for source in everyone).to(dtype))

    if not dtype.is_complex:
        parts = [blank() for _ in everyone] if rank == root else None
        call(dist.gather, layout(of(rank)), parts, root)
        assert_equal(parts, [of(source) for source in everyone] if rank == root else None)
    parts = [layout(of(to)) for to in everyone] if rank == root else None
    call(dist.scatter, tensor := blank(), parts, root)
    assert_equal(tensor, of(rank))

    call(dist.all_to_all_single, whole := blank(2 * size), layout(of(rank, 2 * size)))
    assert_equal(whole, torch.cat([of(source, 2 * size).chunk(size)[rank] for source in everyone]))
    # Some pairs exchange nothing.
    sent = [of(10 * rank + to, (rank + 2 * to) % 3) for to in everyone]
    received = [of(10 * source + rank, (source + 2 * rank) % 3) for source in everyone]
    rows = [[len(part) for part in parts] for parts in (received, sent)]
    call(dist.all_to_all_single, whole := blank(sum(rows[0])), layout(torch.cat(sent)), *rows)
    assert_equal(whole, torch.cat(received))
    call(dist.all_to_all, parts := [blank(n) for n in rows[0]], [layout(part) for part in sent])
    assert_equal(parts, received)
    call(dist.barrier)
