"""A pool of worker processes that run a function as ranks connected over loopback."""

import contextlib
import faulthandler
import gc
import inspect
import multiprocessing
import signal
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch._dynamo  # The first optimizer imports it; import it once, before workers fork.
import torch.distributed as dist

import shardline

STAGES = (0, 1, 2, 3)
TIERS = ("none", "cpu", "nvme")
TIMEOUT_SECONDS = 120
ON_CPU = {"device": "cpu"}  # By default an engine uses a GPU if one is available.

# Small buckets make parameters straddle buckets and shards. A large eps keeps Adam from amplifying
# the rounding error in gradients that are mathematically zero.
DEFAULTS = {
    **ON_CPU,
    "optimizer": {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1},
    "reducer": {"bucket_size": "1KiB"},
    "threads": 1,
    "timeout": "30s",
}


class RankError(Exception):
    pass


class Rank:
    """One rank's test context. Initializes torch.distributed, and closes engines on teardown."""

    def __init__(self, world_size, directory):
        self.index = 0
        self.world_size = world_size
        self.directory = directory
        self.swap_directory = directory / "swap"
        self.swap_directory.mkdir()
        self._engines = []

    def create_config(self, stage=2, tier="none", **sections):
        """Returns DEFAULTS, with the keys of `sections` merged in."""
        offload = {"optimizer": tier, "paths": [self.swap_directory]}
        config = {**DEFAULTS, "zero": {"stage": stage}, "offload": offload}
        for key, value in sections.items():
            config[key] = {**config.get(key, {}), **value} if isinstance(value, dict) else value
        return config

    def create_engine(self, model, *args, param_groups=None, torch_optimizer=None, **sections):
        config = self.create_config(*args, **sections)
        options = {"param_groups": param_groups, "optimizer": torch_optimizer}
        self._engines.append(shardline.Engine(model, config, **options))
        return self._engines[-1]

    def from_pretrained(self, name, config, **options):
        model, engine = shardline.from_pretrained(name, config, **options)
        self._engines.append(engine)
        return model, engine

    def register_for_cleanup(self, engine):
        self._engines.append(engine)

    def assert_equal_across_ranks(self, tensors):
        """Asserts that `tensors` are bitwise equal on all ranks."""
        gathered = [None] * self.world_size
        dist.all_gather_object(gathered, tensors)
        torch.testing.assert_close(gathered, [tensors] * self.world_size, rtol=0, atol=0)

    @contextlib.contextmanager
    def join_process_group(self, index):
        self.index = index
        store = dist.FileStore(str(self.directory / "store"), -1)
        dist.init_process_group("gloo", store=store, rank=index, world_size=self.world_size)
        yield
        dist.barrier()
        for engine in self._engines:
            engine.close()
        dist.destroy_process_group()


class RankPool:
    """Forks workers from the pytest process, which has imported all modules and runs no kernels.

    Workers are reused across tests. When one fails, all are replaced.
    """

    def __init__(self):
        self._workers = []

    def run(self, function, fixtures, timeout_seconds=TIMEOUT_SECONDS):
        arguments = {name: fixtures[name] for name in inspect.signature(function).parameters}
        world_size = arguments["rank"].world_size if "rank" in arguments else 1
        try:
            while len(self._workers) < world_size:
                self._workers.append(_Worker(len(self._workers)))
            pending = {worker.pipe: worker for worker in self._workers[:world_size]}
            for pipe in pending:
                pipe.send((function, arguments))
            while pending:
                ready = wait(pending, timeout_seconds)
                if not ready:
                    raise RankError("\n".join(worker.interrupt() for worker in pending.values()))
                if failures := list(
                    filter(None, (pending.pop(pipe).receive_failure() for pipe in ready))
                ):
                    raise RankError("\n".join(failures))
        except BaseException:
            self.stop()
            raise

    def stop(self):
        while self._workers:
            self._workers.pop().stop()


class _Skipped(str):
    pass


class _Worker:
    def __init__(self, index):
        context = multiprocessing.get_context("fork")
        self._index = index
        self._stack_dump_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=self._serve_requests, args=(child_pipe,))
        self._process.start()
        child_pipe.close()

    def receive_failure(self):
        try:
            trace = self.pipe.recv()
        except EOFError:
            return self._format_exit_report("died")
        if isinstance(trace, _Skipped):
            pytest.skip(trace)
        return trace and f"Rank {self._index} failed:\n{trace}"

    def interrupt(self):
        self._process.terminate()
        return self._format_exit_report("hung")

    def stop(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()
        self._stack_dump_file.close()

    def _format_exit_report(self, status):
        self._process.join()
        self._stack_dump_file.seek(0)
        stacks = self._stack_dump_file.read()
        return f"Rank {self._index} {status} ({self._process.exitcode}):\n{stacks}"

    def _serve_requests(self, pipe):
        self.pipe.close()
        gc.freeze()  # Excludes the imported modules from garbage collection.
        faulthandler.enable(self._stack_dump_file)
        faulthandler.register(signal.SIGTERM, self._stack_dump_file, chain=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        torch.set_num_threads(1)
        while True:
            pipe.send(self._call_function(*pipe.recv()))

    def _call_function(self, function, arguments):
        rank = arguments.get("rank")
        torch.manual_seed(0)
        try:
            with rank.join_process_group(self._index) if rank else contextlib.nullcontext():
                function(**arguments)
        except pytest.skip.Exception as skip:
            return _Skipped(skip.msg)
        except BaseException as error:
            self._error = error  # Keeps the engines open, so that no peer fails before this report.
            return traceback.format_exc()
        return None
