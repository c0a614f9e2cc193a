"""Tiny models of different architectures, each with its loss function and block class names."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import nn

from support import transformers_models
from support.models import VOCABULARY_SIZE, compute_language_loss, compute_net_loss

_TOKENS = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_IMAGES = {"image_size": 8, "patch_size": 4}
_IMAGE_TOKEN = 2


class Architecture(NamedTuple):
    create_model: Callable
    compute_loss: Callable
    block_class_names: tuple[str, ...]


def create_vit():
    config = transformers.ViTConfig(**_LAYERS, **_IMAGES, num_labels=VOCABULARY_SIZE)
    return transformers.ViTForImageClassification(config)


def create_resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 2], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, num_labels=VOCABULARY_SIZE)
    return transformers.ResNetForImageClassification(config)


def compute_image_loss(model, batch, image_size=8):
    return model(
        pixel_values=batch.create_values(2, 3, image_size, image_size),
        labels=batch.create_tokens()[:, 0],
    ).loss


def create_whisper():
    stack_options = {
        f"{stack}_{key}": value
        for stack in ("encoder", "decoder")
        for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
    }
    sizes = {"d_model": 16, "num_mel_bins": 5, "max_source_positions": 4, "max_target_positions": 8}
    config = transformers.WhisperConfig(
        **stack_options, **sizes, **_TOKENS, decoder_start_token_id=1
    )
    return transformers.WhisperForConditionalGeneration(config)


def compute_speech_loss(model, batch):
    return model(input_features=batch.create_values(2, 5, 8), labels=batch.create_tokens()).loss


def create_llava():
    """It uses the vision tower's penultimate layer, so the last layer gets no gradient."""
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_LAYERS, **_IMAGES),
        text_config=transformers.LlamaConfig(**_LAYERS, **_TOKENS),
        image_token_index=_IMAGE_TOKEN,
        image_seq_length=4,
    )
    return transformers.LlavaForConditionalGeneration(config)


def compute_caption_loss(model, batch):
    tokens = torch.cat([torch.full((2, 4), _IMAGE_TOKEN), batch.create_tokens()], dim=1)
    return model(input_ids=tokens, pixel_values=batch.create_values(2, 3, 8, 8), labels=tokens).loss


def create_mamba():
    sizes = {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2}
    return transformers.MambaForCausalLM(transformers.MambaConfig(**sizes, **_TOKENS))


class LstmModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY_SIZE, 12)
        self.layers = nn.ModuleList(
            nn.LSTM(12, 6, num_layers=2, bidirectional=True, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(12, VOCABULARY_SIZE)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            layer.flatten_parameters()
            x, _ = layer(x)
        return self.head(x)


class EncoderModel(nn.Module):
    """Attention reads out_proj's weight directly, and the encoder reads its first layer's."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY_SIZE, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(16))
        self.head = nn.Linear(16, VOCABULARY_SIZE)

    def forward(self, tokens):
        padding = torch.arange(tokens.shape[1]) >= torch.tensor([[6], [4]])
        return self.head(self.encoder(self.embed(tokens), src_key_padding_mask=padding))


ARCHITECTURES = {
    "gpt2": Architecture(transformers_models.create_gpt2, compute_language_loss, ("GPT2Block",)),
    "llama": Architecture(
        transformers_models.create_llama, compute_language_loss, ("LlamaDecoderLayer",)
    ),
    "t5": Architecture(transformers_models.create_t5, compute_language_loss, ("T5Block",)),
    "bert": Architecture(transformers_models.create_bert, compute_language_loss, ("BertLayer",)),
    "vit": Architecture(create_vit, compute_image_loss, ("ViTLayer",)),
    "whisper": Architecture(
        create_whisper, compute_speech_loss, ("WhisperEncoderLayer", "WhisperDecoderLayer")
    ),
    "resnet": Architecture(
        create_resnet,
        lambda model, batch: compute_image_loss(model, batch, image_size=32),
        ("ResNetStage",),
    ),
    "mixtral": Architecture(
        transformers_models.create_mixtral, compute_language_loss, ("MixtralDecoderLayer",)
    ),
    "llava": Architecture(
        create_llava, compute_caption_loss, ("CLIPEncoderLayer", "LlamaDecoderLayer")
    ),
    "mamba": Architecture(create_mamba, compute_language_loss, ("MambaBlock",)),
    "lstm": Architecture(LstmModel, compute_net_loss, ("LSTM",)),
    "encoder": Architecture(EncoderModel, compute_net_loss, ("TransformerEncoderLayer",)),
}


def get_blocks(model, architecture):
    return [
        module
        for module in model.modules()
        if type(module).__name__ in architecture.block_class_names
    ]
