"""shardline.from_pretrained matches transformers' model, without materializing it in full."""

import json

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from shardline import UsageError
from support.models import Batch, clone_weights, compute_language_loss
from support.processes import run_python
from support.reference import assert_bitwise_equal, train
from support.transformers_models import (
    create_gpt2,
    create_llama,
    create_mixtral,
    create_t5,
    create_untied_llama,
)

parametrize_stages = pytest.mark.parametrize("stage", [2, 3])


def save_model(rank, model_factory, edit=None, **options):
    """`edit` modifies the dict of tensors in the saved file."""
    directory = rank.directory / "checkpoint"
    model = model_factory()
    with torch.no_grad():
        for parameter in model.parameters():  # So that no initializer reproduces the values.
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    model.save_pretrained(directory, **options)  # Only rank 0 writes.
    if edit and rank.index == 0:
        file = directory / "model.safetensors"
        tensors = {key: t.clone() for key, t in safetensors.torch.load_file(file).items()}
        edit(tensors)
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
    dist.barrier()
    return directory


def load_model(rank, directory, stage, sections=None, **options):
    offload = {"parameters": "nvme"} if stage == 3 else {}
    sections = {"offload": offload, "reducer": {"bucket_size": "16KiB"}, **(sections or {})}
    return rank.from_pretrained(directory, rank.create_config(stage, "nvme", **sections), **options)


def get_tied_names(model):
    first_names = {}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first_names.setdefault(id(parameter), name) for name, parameter in named}


def assert_same_model(model, plain_model):
    assert (type(model), model.training) == (type(plain_model), plain_model.training)
    assert get_tied_names(model) == get_tied_names(plain_model)
    assert_bitwise_equal(clone_weights(model), clone_weights(plain_model))
    assert_bitwise_equal(dict(model.named_buffers()), dict(plain_model.named_buffers()))
    inputs = {"input_ids": Batch().create_tokens()}
    if plain_model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = Batch().create_tokens()
    with torch.no_grad():
        assert_bitwise_equal(model(**inputs).logits, plain_model(**inputs).logits)


def store_both_tied_keys(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


def store_different_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * 2


def store_only_head(tensors):
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


CHECKPOINTS = {
    "gpt2": (create_gpt2, {}),
    "tied": (create_llama, {}),
    "shards": (create_untied_llama, {"max_shard_size": "4KB"}),
    "experts": (create_mixtral, {}),
    "t5": (create_t5, {}),
    "both tied keys": (create_llama, {"edit": store_both_tied_keys}),
    "tied keys that differ": (create_llama, {"edit": store_different_head}),
    "the other tied key": (create_llama, {"edit": store_only_head}),
}


@pytest.mark.ranks(1, 2)
@parametrize_stages
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_loads_and_trains_like_plain_model(rank, name, stage):
    model_factory, options = CHECKPOINTS[name]
    directory = save_model(rank, model_factory, **options)
    model, engine = load_model(rank, directory, stage)
    plain_model = type(model).from_pretrained(directory)
    assert_same_model(model, plain_model)
    reference_engine = rank.create_engine(plain_model, stage, reducer={"bucket_size": "16KiB"})
    norms = train(model, engine, rank, 1, loss_fn=compute_language_loss)
    assert norms == train(plain_model, reference_engine, rank, 1, loss_fn=compute_language_loss)
    assert_bitwise_equal(clone_weights(model), clone_weights(plain_model))


@pytest.mark.ranks(1, 2)
@parametrize_stages
def test_new_head_is_identical_on_all_ranks(rank, stage):
    directory = save_model(rank, create_llama)
    options = {"num_labels": 3}
    classifier = transformers.AutoModelForSequenceClassification
    torch.manual_seed(rank.index)
    model, _ = load_model(rank, directory, stage, model_class=classifier, **options)
    rank.assert_equal_across_ranks(clone_weights(model))
    assert 0.01 < model.score.weight.detach().std() < 0.04
    plain_model = classifier.from_pretrained(directory, **options)
    plain_model.score.load_state_dict(model.score.state_dict())
    assert_same_model(model, plain_model)


@pytest.mark.ranks(1, 2)
@parametrize_stages
@pytest.mark.parametrize("option_name", ["dtype", "precision"])
def test_loads_in_different_dtype(rank, option_name, stage):
    directory = save_model(rank, create_mixtral)
    options = (
        {"dtype": torch.bfloat16} if option_name == "dtype" else {"sections": {"precision": "bf16"}}
    )
    model, engine = load_model(rank, directory, stage, **options)
    assert_same_model(model, type(model).from_pretrained(directory, dtype=torch.bfloat16))
    plain_model = type(model).from_pretrained(directory, dtype=options.get("dtype"))
    reference_engine = rank.create_engine(plain_model, stage, precision="bf16")
    for name, _ in plain_model.named_parameters():
        assert_bitwise_equal(engine.full_state(name), reference_engine.full_state(name))


def add_lora(model):
    torch.manual_seed(1)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora)


@pytest.mark.ranks(1, 2)
@parametrize_stages
def test_prepare_adds_lora_with_param_groups(rank, stage):
    def create_groups(model):
        named = dict(model.named_parameters())
        return [
            {"params": [p for name, p in named.items() if "lora_A" in name], "lr": 0.0},
            {"params": [p for name, p in named.items() if "lora_B" in name]},
        ]

    directory = save_model(rank, create_llama)
    model, engine = load_model(rank, directory, stage, prepare=add_lora, param_groups=create_groups)
    plain_model = add_lora(transformers.AutoModelForCausalLM.from_pretrained(directory))
    assert_same_model(model, plain_model)
    train(model, engine, rank, 1, loss_fn=compute_language_loss)
    before = clone_weights(plain_model)
    for name, values in clone_weights(model).items():
        assert torch.equal(values, before[name]) != ("lora_B" in name), name


def rescale_norm(model):
    model.model.norm.weight.data = model.model.norm.weight * 2
    return model


def rescale_norm_in_place(model):
    model.model.norm.weight.data.fill_(2)
    return model


def add_dora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "cpu"}, "device_map cannot be used"),
        ({"quantization_config": {}}, "quantization_config cannot be used"),
        ({"tp_plan": "auto"}, "tp_plan cannot be used"),
        ({"disable_mmap": True}, "disable_mmap cannot be used"),
        ({"output_loading_info": True}, "output_loading_info cannot be used"),
        ({"prepare": print}, "prepare must return the model"),
        ({"prepare": rescale_norm}, "prepare made 'model.norm.weight' from weights that are not"),
        ({"prepare": rescale_norm_in_place}, "prepare made 'model.norm.weight'"),
        ({"prepare": add_dora}, "prepare made '.*lora_magnitude_vector"),
    ],
)
def test_rejected_options_leave_transformers_unpatched(rank, options, message):
    directory = save_model(rank, create_llama)
    with pytest.raises(UsageError, match=message):
        load_model(rank, directory, 3, **options)
    plain_model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    assert all(parameter.isfinite().all() for parameter in plain_model.parameters())


def test_rejects_quantized_checkpoint(rank):
    file = save_model(rank, create_llama) / "config.json"
    quantization = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    saved = json.loads(file.read_text())
    file.write_text(json.dumps({**saved, "quantization_config": quantization}))
    with pytest.raises(UsageError, match="quantized checkpoint"):
        load_model(rank, file.parent, 3)


def test_peak_rss_stays_far_below_model_size(rank):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=32, vocab_size=512)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.to_empty(device="cpu").save_pretrained(rank.directory)
    size = sum(parameter.nbytes for parameter in model.parameters())
    del model
    result = run_python("-m", "support.measure_load_memory", rank.directory, rank.swap_directory)
    (rank.directory / "model.safetensors").unlink()
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < size / 3
