"""Runs two ranks as one of two hosts. They train until an error, and print JSON status lines."""

import json
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # The first optimizer imports it; import it once, before the ranks fork.

import shardline
from support.models import Batch, Net, compute_net_loss
from support.ranks import Rank
from support.reference import ParityHarness

WORLD_SIZE = 4


def print_status(**fields):
    os.write(1, f"{json.dumps(fields)}\n".encode())


def run_rank(index, directory, timeout):
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index % 2), WORLD_SIZE=str(WORLD_SIZE))
    torch.manual_seed(0)
    rank_directory = directory / f"rank-{index}"
    rank_directory.mkdir()
    rank = Rank(WORLD_SIZE, rank_directory)
    rank.index = index
    sections = {"offload": {"parameters": "nvme"}, "timeout": timeout}
    harness = ParityHarness(rank, Net(), 3, "nvme", **sections)
    harness.train(1)
    harness.engine.save(directory / "saved")
    harness.engine.load(directory / "saved")
    harness.train(1)
    print_status(rank=index, host=socket.gethostname())
    try:
        while True:
            harness.engine.backward(compute_net_loss(harness.model, Batch(index)))
            harness.engine.step()
    except shardline.Error as error:
        print_status(
            rank=index, error=type(error).__name__, message=str(error), at=time.monotonic()
        )


if __name__ == "__main__":
    host, directory, timeout = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    socket.sethostname(f"host-{host}")
    print_status(host=host)
    # Waits until both hosts have finished their imports, which may exceed the timeout.
    sys.stdin.readline()
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=run_rank, args=(2 * host + local_rank, directory, timeout))
        for local_rank in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
