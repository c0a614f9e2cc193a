"""Loads a pretrained model with NVMe offload, and prints the increase in peak RSS in bytes."""

import re
import sys
from pathlib import Path

from transformers import LlamaForCausalLM

from shardline import from_pretrained


def get_peak_rss():
    """Reads VmHWM, since getrusage() would include the parent process's peak RSS."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    model_directory, swap_directory = sys.argv[1:]
    offload = {
        "optimizer": "nvme",
        "parameters": "nvme",
        "paths": [swap_directory],
        "host_memory": "16MiB",
    }
    before = get_peak_rss()
    config = {"device": "cpu", "zero": {"stage": 3}, "offload": offload}
    _, engine = from_pretrained(model_directory, config, model_class=LlamaForCausalLM)
    engine.synchronize()
    print(get_peak_rss() - before)
