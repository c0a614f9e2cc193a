"""For torchrun: starts two engines without a process group and one with, and writes each mean."""

import sys
from pathlib import Path

import torch.distributed as dist

import shardline
from support.models import Vectors

if __name__ == "__main__":
    means = []
    for with_group in (False, False, True):
        if with_group:
            dist.init_process_group("gloo")
        model = Vectors(1)
        engine = shardline.Engine(model, {"device": "cpu", "zero": {"stage": 3}, "timeout": "60s"})
        engine.backward(model(1.0 + engine.rank))
        means.append(engine.step().grad_norm)
        engine.close()
    dist.destroy_process_group()
    Path(sys.argv[1], str(engine.rank)).write_text(str(means))
