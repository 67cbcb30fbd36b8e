"""Each way of training in parallel, against one process that trains on all the data."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from ranks import assert_equal, folder, on_ranks
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from workloads import STEPS, assert_matches, batch, network, sgd, sharded, train


@on_ranks(3)
def test_ddp_options(rank, size):
    reference = train(network())
    for options in [
        {},
        {"bucket_cap_mb": 1e-4},
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
        {"find_unused_parameters": True},
        {"broadcast_buffers": False},
        {"device_mesh": init_device_mesh("cpu", (size,))},
    ]:
        # Every rank starts from other weights.
        model = DistributedDataParallel(network(rank), **options)
        assert_matches(train(model, rank, size), reference)

    model = DistributedDataParallel(network(rank))
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.5)
    assert_matches(train(model, rank, size, zero), reference)


@on_ranks(3)
def test_ddp_hooks(rank, size):
    reference = train(network())
    for hook, tolerance in [
        (default_hooks.allreduce_hook, 1e-5),
        (default_hooks.fp16_compress_hook, 1e-3),
        (default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook), 1e-3),
        (default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook), 1e-2),
    ]:
        model = DistributedDataParallel(network(), bucket_cap_mb=1e-4)
        # PyTorch refuses the hooks named bf16 unless it was built with NCCL.
        hook.__name__ = "hook"
        model.register_comm_hook(None, hook)
        assert_matches(train(model, rank, size), reference, tolerance)

    model = DistributedDataParallel(network())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    assert_matches(train(model, rank, size), reference)

    # Its callbacks make collectives and wait for them. At full rank it loses nothing.
    state = powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=16, start_powerSGD_iter=2, min_compression_rate=0
    )
    model = DistributedDataParallel(network(), bucket_cap_mb=1e-4)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    assert_matches(train(model, rank, size), reference, 1e-3)
    assert state.total_numel_after_compression > 0


@on_ranks(2)
def test_ddp_with_unused_parameters_buffers_and_accumulation(rank, size):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = nn.ModuleList(network(seed) for seed in range(3))
            self.register_buffer("owner", torch.tensor([rank == 0, rank != 0]))

        def forward(self, inputs, branch):
            return self.branches[branch](inputs)

    def backward(model, step, part):
        inputs, targets = batch(step, part, size)
        mse_loss(model(inputs, part), targets).backward()

    model, reference = DistributedDataParallel(Branches(), find_unused_parameters=True), Branches()
    for step in range(2):
        with model.no_sync() if step == 0 else contextlib.nullcontext():
            backward(model, step, rank)
        for part in range(size):
            backward(reference, step, part)
    expected = [None if w.grad is None else w.grad / size for w in reference.parameters()]
    torch.testing.assert_close([w.grad for w in model.parameters()], expected)
    assert model.module.owner.tolist() == [True, False]


@on_ranks(2)
def test_ddp_with_uneven_inputs(rank, size):
    model, reference = DistributedDataParallel(network(), find_unused_parameters=True), network()
    optimizer = sgd(model)
    with model.join():
        for step in range(STEPS - 2 * rank):
            inputs, targets = batch(step, rank, size)
            mse_loss(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()

    optimizer = sgd(reference)
    for step in range(STEPS):
        for part in range(size if step < STEPS - 2 else 1):
            inputs, targets = batch(step, part, size)
            (mse_loss(reference(inputs), targets) / size).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_matches(model, reference)


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@on_ranks(3)
def test_fsdp2(rank, size):
    model = sharded(network(), init_device_mesh("cpu", (size,)))
    assert_matches(train(model, rank, size), train(network()))


@on_ranks(2)
def test_tensor_parallelism(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    assert_matches(train(split(network(), mesh)), train(network()))

    whole = batch(0)[0]
    spread = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert_equal(spread.to_local() + 0, whole.chunk(size, 1)[rank])
    assert_equal(spread.redistribute(mesh, [Replicate()]).to_local() + 0, whole)


@on_ranks(4)
def test_meshes_of_two_dimensions(rank, size):
    reference = train(network())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    assert_matches(train(sharded(network(), mesh), rank, size), reference)
    model = sharded(split(network(), mesh["inner"]), mesh["outer"])
    assert_matches(train(model, mesh["outer"].get_local_rank(), 2), reference)


@on_ranks(4)
def test_subgroups(rank, size):
    def total(group):
        dist.all_reduce(tensor := torch.tensor([10**rank]), group=group)
        return tensor.item()

    odd, alone = dist.new_group([1, 3], group_desc="odd"), dist.new_group([2])
    pair, _ = dist.new_subgroups(2)
    assert total(pair) == [11, 1100][rank // 2]
    if rank == 2:
        assert total(alone) == 100
    if rank in (1, 3):
        assert (total(odd), odd.group_desc, odd.name()) == (1010, "odd", "ccl_rs")
        dist.broadcast(tensor := torch.tensor([rank]), 3, odd)
        assert tensor.item() == 3
        dist.destroy_process_group(odd)
    assert total(None) == 1111


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
@on_ranks(3)
def test_pipeline_parallelism(rank, size, schedule):
    layers = slice(2 * rank, 2 * rank + 2)
    part = network()[layers]
    pipeline = schedule(PipelineStage(part, rank, size, torch.device("cpu")), 4, loss_fn=mse_loss)
    optimizer = sgd(part)
    for step in range(STEPS):
        inputs, targets = batch(step)
        pipeline.step(*[inputs][: rank == 0], target=targets if rank == size - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
    assert_matches(part, train(network())[layers])


@on_ranks(3)
def test_checkpoints(rank, size):
    mesh, reference = init_device_mesh("cpu", (size,)), train(network())
    model = train(sharded(network(), mesh), rank, size)
    checkpoint.save(model.state_dict(), checkpoint_id=f"{folder()}/now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=f"{folder()}/later").result()

    for name in ("now", "later"):
        # Into another layout.
        restored = split(network(1), mesh)
        checkpoint.load(state := restored.state_dict(), checkpoint_id=f"{folder()}/{name}")
        restored.load_state_dict(state)
        assert_matches(restored, reference)
    dcp_to_torch_save(f"{folder()}/now", whole := f"{folder()}/whole-{rank}.pt")
    torch.testing.assert_close(torch.load(whole), dict(reference.state_dict()))
