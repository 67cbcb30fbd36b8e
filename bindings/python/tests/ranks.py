"""Runs a function as each rank of a job. Ranks are forked, since importing torch takes seconds."""

import functools
import inspect
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta

import ccl_rs  # noqa: F401
import torch
import torch.distributed as dist

DEADLINE = 120


def run(size, body, *, timeout=60, joins=True, killed=(), environment=None):
    """Calls ``body(rank, size)``. Every rank must succeed, but for those that end up ``killed``."""
    fork = multiprocessing.get_context("fork")
    done = fork.Barrier(size - len(killed))

    def main(rank, folder):
        try:
            os.environ |= {"JOB_FOLDER": folder, **(environment or {})}
            if joins:
                join(rank, size, timeout)
            body(rank, size)
            done.wait(DEADLINE)
            if dist.is_initialized():
                dist.destroy_process_group()
        except BaseException:
            os.write(2, f"rank {rank}: {traceback.format_exc()}".encode())
            done.abort()
            os._exit(1)

    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=main, args=(rank, folder)) for rank in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + DEADLINE
        for rank, process in enumerate(ranks):
            if rank not in killed:
                process.join(deadline - time.monotonic())
        for process in ranks:
            process.kill()
            process.join()
    expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
    assert [process.exitcode for process in ranks] == expected, "unexpected exit codes"


def on_ranks(count, **options):
    """Makes a test of ``body(rank, size, ...)``, whose further parameters pytest gives."""

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            run(count, functools.partial(body, **parameters), **options)

        test.__signature__ = inspect.Signature(
            list(inspect.signature(body).parameters.values())[2:]
        )
        return test

    return decorate


def folder():
    return os.environ["JOB_FOLDER"]


def join(rank, size, timeout=60, store=None):
    dist.init_process_group(
        "ccl_rs",
        store=store or dist.FileStore(f"{folder()}/store", -1),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )


def announce(event):
    open(f"{folder()}/{event}", "w").close()


def wait_for(event):
    while not os.path.exists(f"{folder()}/{event}"):
        time.sleep(0.005)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def sample(seed, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products every type holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_complex:
        return torch.view_as_complex(sample(seed, *shape, 2, dtype=dtype.to_real()))
    values = torch.randint(
        2 if dtype == torch.bool else 3, shape, generator=generator, device="cpu"
    )
    return values.to(torch.get_default_device(), dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
