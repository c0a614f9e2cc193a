"""The shardline command."""

import argparse
import json
import math
import signal
import sys
from typing import Any

from shardline import _native
from shardline._config import load_config, print_notes
from shardline._utils.paths import to_path
from shardline._utils.progress import show_progress

_DTYPES = {
    "bf16": _native.DType.BFLOAT16,
    "fp16": _native.DType.FLOAT16,
    "fp32": _native.DType.FLOAT32,
}
_MAX_WORLD_SIZE = 65536


def main() -> None:
    """Runs the command in sys.argv. Exits with a message if it raises a shardline.Error."""
    args = _create_parser().parse_args()
    try:
        args.run(args)
    except _native.Error as error:
        sys.exit(f"shardline: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardline")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    plan = commands.add_parser("plan", help="print a run's memory and traffic, allocating nothing")
    plan.add_argument("config", help="a native, DeepSpeed or accelerate config")
    plan.add_argument("--model", required=True, help="a Hugging Face name, or a directory")
    plan.add_argument("--ranks", type=_parse_world_size, default=1)
    plan.add_argument(
        "--device", choices=["cuda", "cpu"], help="by default the config's, or else cuda"
    )
    plan.add_argument(
        "--precision",
        choices=_DTYPES,
        default="bf16",
        help='what "auto" means in a DeepSpeed config (default: bf16)',
    )
    plan.add_argument("--host-memory", metavar="SIZE", help="each rank's RAM, such as 64GiB")
    plan.add_argument("--gpu-memory", metavar="SIZE", help="each GPU's memory, such as 24GB")
    plan.add_argument("--json", action="store_true", help="print exact byte counts")
    plan.set_defaults(run=_run_plan)

    probe = commands.add_parser("probe", help="measure the drive under a directory")
    probe.add_argument("directory", type=to_path)
    probe.set_defaults(run=_run_probe)

    inspect = commands.add_parser("inspect", help="list a checkpoint and verify its checksums")
    inspect.add_argument("checkpoint", type=to_path)
    inspect.set_defaults(run=_run_inspect)

    export = commands.add_parser("export", help="write a checkpoint's weights for from_pretrained")
    export.add_argument("checkpoint", type=to_path)
    export.add_argument("directory", type=to_path)
    export.add_argument("--dtype", choices=_DTYPES, help="by default each parameter's own")
    export.set_defaults(run=_run_export)

    importer = commands.add_parser("import", help="convert a DeepSpeed or stock Trainer checkpoint")
    importer.add_argument("source", type=to_path)
    importer.add_argument("directory", type=to_path, help="a new or empty directory")
    importer.add_argument(
        "--model",
        help="for a stock Trainer: the name or directory with the (base) model's config.json",
    )
    importer.add_argument(
        "--frozen",
        action="append",
        default=[],
        metavar="PATTERN",
        help="for a stock Trainer: parameters that were frozen, such as 'model.layers.0.*'",
    )
    importer.set_defaults(run=_run_import)
    return parser


def _parse_world_size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_WORLD_SIZE:
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to {_MAX_WORLD_SIZE}")
    return int(text)


def _run_plan(args: argparse.Namespace) -> None:
    config = load_config(args.config, _create_trainer_values(args.precision))
    print_notes(config)
    device = args.device or ("cpu" if config.device == "cpu" else "cuda")
    model, numel = _load_model_metadata(args.model, config)
    footprint = _native.compute_footprint(
        model, config, args.ranks, device == "cpu", args.host_memory, args.gpu_memory
    )
    if args.json:
        print(json.dumps({"parameters": numel, **footprint}, indent=2))
        return

    def print_row(title: str, key: str, extra_key: str = "") -> None:
        extra_bytes = footprint.get(extra_key)
        suffix = f"  (+{_native.format_bytes(extra_bytes)} to accumulate)" if extra_bytes else ""
        print(f"  {title:<22}{_native.format_bytes(footprint[key]):>11}{suffix}")

    if config.deepspeed:
        note = "" if config.given_optimizer_keys else ", with the Trainer's default optimizer"
        print(f"# The same as a native config{note}:\n{config.to_yaml()}")
    print(f"{numel:,} parameters, stage {config.stage}, {args.ranks} x {device}")
    print("\nEach rank holds, besides activations and the gradients in flight:")
    print_row(
        "on the device" if device == "cuda" else "as device (in RAM)",
        "device",
        "device_to_accumulate",
    )
    print_row("in pinned RAM", "ram", "ram_to_accumulate")
    print_row("on disk", "disk")
    print("\nEach rank moves, in a step of one backward:")
    print_row("over PCIe, up", "to_device")
    print_row("over PCIe, down", "from_device")
    print_row("from disk", "disk_read")
    print_row("to disk", "disk_written")
    print_row("to other ranks", "sent")
    written_bytes = footprint["disk_written"] * args.ranks
    print(f"\nSSD writes of all ranks: {written_bytes / 1e9:,.1f} GB a step", end="")
    print(f", so 1 PB every {10**15 // written_bytes:,} steps" if written_bytes else "")


def _create_trainer_values(precision: str) -> _native.TrainerValues:
    """Values for "auto", mostly the Hugging Face Trainer's. Only the precision changes a plan."""
    return _native.TrainerValues(
        precision=precision,
        max_grad_norm=1.0,
        lr=5e-5,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0.0,
        warmup_steps=0,
        total_steps=1000,
        binding=False,
    )


def _load_model_metadata(name: str, config: _native.Config) -> tuple[_native.Model, int]:
    """Returns the model's description and element count. Reads only its config.json."""
    import torch

    from shardline._parameters.layout import Layout
    from shardline.hf.pretrained import find_saved_class

    try:
        import transformers

        transformers.logging.set_verbosity_error()
        model_class, model_config = find_saved_class(name)
        from_config: Any = getattr(model_class, "from_config", None) or model_class._from_config
        with torch.device("meta"):
            model = from_config(model_config)
    except Exception as error:  # A model's code may raise any type for an invalid config.json.
        raise _native.UsageError(f"Cannot build the model {name!r}: {error}") from error
    layout = Layout(model, config, dict.fromkeys(map(id, model.parameters()), 0))
    return layout.to_native_model(), sum(weight.parameter.numel() for weight in layout.weights)


def _run_probe(args: argparse.Namespace) -> None:
    drive = _native.probe_drive(args.directory)
    print(f"I/O back end    {drive['io']}, {'direct' if drive['direct_io'] else 'buffered'}")
    print(f"free space      {_native.format_bytes(drive['free'])}")
    for title in ("read", "write", "mixed"):
        print(f"{title:<16}{drive[title] / 1e9:.2f} GB/s")
    step_seconds = _compute_step_disk_bytes(10**9) / drive["mixed"]
    print(f"A bf16 step would take about {step_seconds:.1f} s for each billion parameters.")
    for warning in drive["warnings"]:
        print(f"warning: {warning}")


def _compute_step_disk_bytes(numel: int) -> int:
    """Returns the disk traffic of one step of `numel` bf16 parameters with NVMe optimizer state."""
    parameter = _native.Parameter(
        "weight", [numel], _DTYPES["bf16"], 0, 0, False, _native.Spread.SHARED
    )
    config = load_config({"offload": {"optimizer": "nvme", "paths": ["."]}})
    footprint = _native.compute_footprint(_native.Model([parameter], ["model"]), config, 1, False)
    return footprint["disk_read"] + footprint["disk_written"]


def _run_inspect(args: argparse.Namespace) -> None:
    with show_progress("Verifying") as on_progress:
        manifest = json.loads(_native.inspect_checkpoint(args.checkpoint, on_progress))
    parameters, files = manifest["parameters"], manifest["files"]
    names = [entry["name"].encode("unicode_escape").decode() for entry in parameters]
    width = min(max(map(len, ["parameter", *names])), 80)
    print(f"{'parameter':<{width}}  dtype  updates  shape")
    for name, entry in zip(names, parameters, strict=True):
        updates = ",".join(map(str, entry["updates"]))
        print(f"{name:<{width}}  {entry['dtype']:<5}  {updates:>7}  {entry['shape']}")

    numel = sum(math.prod(entry["shape"]) for entry in parameters)
    size = _native.format_bytes(sum(entry["size"] for entry in files))
    print(f"\nformat version  {manifest['version']}")
    print(f"parameters      {numel:,}")
    print(f"steps           {manifest['steps']:,}, of which {manifest['updates']:,} were applied")
    print(f"ranks           {manifest['ranks']}, expert size {manifest['expert_size']}")
    if scale := manifest["loss_scale"]:
        print(f"loss scale      {scale['scale']:g}")
    print(f"files           {len(files)}, {size}; all checksums match")


def _run_export(args: argparse.Namespace) -> None:
    with show_progress("Exporting") as on_progress:
        _native.export_checkpoint(
            args.checkpoint, args.directory, _DTYPES.get(args.dtype), on_progress
        )


def _run_import(args: argparse.Namespace) -> None:
    from shardline._importer.conversion import import_checkpoint

    state = import_checkpoint(args.source, args.directory, args.model, args.frozen)
    numel = sum(math.prod(p.shape) for p in state.parameters)
    trained_numel = sum(math.prod(p.shape) for p in state.parameters if p.moments)
    print(f"parameters      {numel:,}, of which {trained_numel:,} have moments")
    print(f"steps           {state.step_count:,}, of which {state.update_count:,} were applied")
    if state.loss_scale:
        print(f"loss scale      {state.loss_scale.scale:g}")
    if state.omits_frozen:
        print("The source has no frozen parameters. If the model has any, they keep their values.")
