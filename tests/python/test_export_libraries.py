"""Reloaded exports of diffusers and sentence-transformers models reproduce the live outputs."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers

from support.exports import export_with_engine_and_cli
from support.reference import assert_bitwise_equal, train
from support.trainers import create_tokenizer
from support.transformers_models import create_bert

pytest.importorskip("diffusers")
pytest.importorskip("sentence_transformers")

from diffusers import UNet2DModel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("stage", [2, 3])]


def test_diffusers_export_reloads_with_same_outputs(rank, stage):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    model = UNet2DModel(4, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
    images = torch.randn(1, 3, 4, 4)
    engine = rank.create_engine(model, stage)
    train(model, engine, rank, loss_fn=lambda *_: model(images, 1).sample.square().mean())
    directory = export_with_engine_and_cli(rank, engine, "fp32")
    assert "dtype" not in json.loads((directory / "config.json").read_text())
    reloaded, report = UNet2DModel.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        torch.testing.assert_close(reloaded(images, 1).sample, model.eval()(images, 1).sample)


def test_sentence_transformers_export_reloads_with_same_outputs(rank, stage):
    base_directory = rank.directory / "base"
    encoder = transformers.BertModel(create_bert().config)
    if rank.index == 0:
        encoder.save_pretrained(base_directory)
        create_tokenizer().save_pretrained(base_directory)
    dist.barrier()
    layers = [modules.Transformer(str(base_directory)), modules.Pooling(16), modules.Dense(16, 8)]
    model = SentenceTransformer(modules=[*layers, modules.Normalize()], device="cpu")
    features = model.preprocess(["3 4 5", "6 7"])

    def embed(encoder_model):
        return encoder_model(dict(features))["sentence_embedding"]

    engine = rank.create_engine(model, stage)
    train(model, engine, rank, loss_fn=lambda *_: embed(model).sum())
    directory = export_with_engine_and_cli(rank, engine)
    assert (directory / "2_Dense/model.safetensors").is_file()
    reloaded = SentenceTransformer(str(directory), device="cpu")
    with torch.no_grad():
        assert_bitwise_equal(embed(reloaded.eval()), embed(model.eval()))
