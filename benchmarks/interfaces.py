"""Times start-up, loading, evaluation and the Trainer against baselines, on one CPU rank."""

import argparse
import copy
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import shardline
import shardline.hf

ROUND_COUNT = 3
STEP_COUNT = 4


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


class StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
        self.times.append(time.perf_counter())

    def get_median_iteration_seconds(self) -> float:
        return statistics.median(b - a for a, b in itertools.pairwise(self.times[1:]))


def run_round(
    model_directory: str, directory: str, config: dict[str, Any]
) -> dict[str, list[float]]:
    """Returns the seconds of each operation, for the baseline and for Shardline."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    plain: Any = load(model_directory)
    tokens = torch.randint(plain.config.vocab_size, (1, 128))
    created: list[Any] = []
    times = {
        "Start-up, vs. a copy of the model": [
            time_call(lambda: created.append(copy.deepcopy(plain))),
            time_call(lambda: shardline.Engine(created[0], config).close()),
        ],
        # transformers only maps the file, so its copy is what reads the weights.
        "from_pretrained, vs. transformers' and a copy": [
            time_call(lambda: copy.deepcopy(load(model_directory))),
            time_call(lambda: created.extend(shardline.from_pretrained(model_directory, config))),
        ],
    }
    _, model, engine = created
    with torch.no_grad():
        times["A forward in evaluation"] = [
            statistics.median(time_call(lambda m=m: m(tokens)) for _ in range(5))  # type: ignore[misc]
            for m in (plain, model)
        ]

    loop_timer, trainer_timer = StepTimer(), StepTimer()
    for _ in range(STEP_COUNT + 2):
        engine.backward(model.train()(tokens, labels=tokens).loss)
        engine.step()
        loop_timer.on_step_end()
    engine.close()
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=STEP_COUNT + 2,
        per_device_train_batch_size=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [{"input_ids": tokens[0], "labels": tokens[0]}] * arguments.max_steps
    trainer = shardline.hf.Trainer(
        plain, arguments, train_dataset=data, callbacks=[trainer_timer], shardline=config
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    times["A Trainer iteration, vs. a plain loop's"] = [
        loop_timer.get_median_iteration_seconds(),
        trainer_timer.get_median_iteration_seconds(),
    ]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swap", default=".", help="a directory on the drive to use")
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=args.swap) as directory:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        model.bfloat16().save_pretrained(model_directory := f"{directory}/model")
        offload = {"optimizer": "nvme", "paths": [directory]}
        config = {"device": "cpu", "zero": {"stage": 3}, "max_grad_norm": 1.0, "offload": offload}
        rounds = [run_round(model_directory, directory, config) for _ in range(ROUND_COUNT)]

    print(
        f"{'GPT-2 124M, bf16, stage 3, optimizer on NVMe; ms':<52}{'baseline':>10}{'Shardline':>10}"
    )
    for name in rounds[0]:
        columns = zip(*(times[name] for times in rounds), strict=True)
        print(f"{name:<52}" + "".join(f"{statistics.median(c) * 1e3:>10.0f}" for c in columns))


if __name__ == "__main__":
    main()
