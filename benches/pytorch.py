#!/usr/bin/env python3
"""Times ccl_rs and Gloo side by side from PyTorch, on this host: all_reduce, and a step of DDP.

It needs a release build of ccl_rs: pip install ./bindings/python
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# Each column's backend, and its CCL_TRANSPORT.
CONTENDERS = {"Gloo": ("gloo", "auto"), "shm": ("ccl_rs", "shm"), "TCP": ("ccl_rs", "tcp")}
SIZES = [8 << 3 * step for step in range(8)] + [64 << 20]
ROUNDS = 7
ROUND_SECONDS = 0.03


def timed(call: Callable[[], object], repeats: int) -> float:
    """Seconds per call, on the slowest rank."""
    dist.barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor([(time.perf_counter() - started) / repeats], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def race(calls: list[Callable[[], object]]) -> list[float]:
    """Each call's median over rounds in which they take turns, so that noise hits all alike."""
    for call in calls:
        timed(call, 2)
    repeats = [max(2, int(ROUND_SECONDS / timed(call, 2))) for call in calls]
    rounds = [list(map(timed, calls, repeats)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def row(*cells: str) -> None:
    if dist.get_rank() == 0:
        print("| " + " | ".join(f"{cell:>11}" for cell in cells) + " |", flush=True)


def size_name(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {['B', 'KiB', 'MiB'][power]}"


def all_reduce(groups: list[Any]) -> None:
    row("all_reduce", *(f"{name}, µs" for name in CONTENDERS), "Gloo ÷ shm", "Gloo ÷ TCP")
    for size in SIZES:
        tensor = torch.empty(size // 4)
        for group in groups:
            dist.all_reduce(tensor.fill_(1), group=group)
            if not tensor.eq(dist.get_world_size()).all():
                raise RuntimeError(f"{dist.get_backend(group)} gave a wrong sum")
        tensor.zero_()
        times = race([partial(dist.all_reduce, tensor, group=group) for group in groups])
        ratios = [f"{times[0] / seconds:.1f}" for seconds in times[1:]]
        row(size_name(size), *(f"{seconds * 1e6:.0f}" for seconds in times), *ratios)


def ddp(groups: list[Any]) -> None:
    def network() -> torch.nn.Module:
        layer = partial(torch.nn.TransformerEncoderLayer, 512, 8, dropout=0, batch_first=True)
        return torch.nn.Sequential(*(layer() for _ in range(8)))

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    tokens = torch.randn(1, 32, 512)
    models: list[torch.nn.Module] = [
        DistributedDataParallel(network(), process_group=group) for group in groups
    ]
    models.append(network())
    times = race([partial(step, each, torch.optim.SGD(each.parameters())) for each in models])
    millions = sum(weights.numel() for weights in models[0].parameters()) / 1e6
    row("DDP step", *(f"{name}, ms" for name in [*CONTENDERS, "no DDP"]))
    row(f"{millions:.0f} million", *(f"{seconds * 1e3:.0f}" for seconds in times))


def run_rank(rank: int, ranks: int, store: str, parts: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("ccl_rs", f"file://{store}", rank=rank, world_size=ranks)
    groups = []
    for backend, transport in CONTENDERS.values():
        os.environ["CCL_TRANSPORT"] = transport
        groups.append(dist.new_group(backend=backend))
    for part in parts:
        PARTS[part](groups)
    dist.destroy_process_group()


PARTS = {"all_reduce": all_reduce, "ddp": ddp}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=2, choices=range(2, 257), metavar="N")
    parser.add_argument("--only", choices=list(PARTS))
    arguments = parser.parse_args()
    parts = [arguments.only] if arguments.only else list(PARTS)

    importlib.import_module("ccl_rs")
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CCL_SOCKET_IFNAME": "lo"}
    print(f"PyTorch {torch.__version__}, {arguments.ranks} ranks", flush=True)
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=run_rank, args=(rank, arguments.ranks, f"{folder}/store", parts))
            for rank in range(arguments.ranks)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return int(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    sys.exit(main())
