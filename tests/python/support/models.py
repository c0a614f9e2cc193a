"""Small models, their data and their loss functions. A loss function takes (model, Batch)."""

from typing import NamedTuple

import torch
from torch import nn

WIDTH = 13
VOCABULARY_SIZE = 37


class Batch(NamedTuple):
    """Identifies one micro-batch of one rank, and generates deterministic data unique to it."""

    rank: int = 0
    micro_batch_index: int = 0

    def _create_generator(self):
        return torch.Generator().manual_seed(1000 * self.micro_batch_index + self.rank)

    def create_tokens(self):
        return torch.randint(3, VOCABULARY_SIZE, (2, 6), generator=self._create_generator())

    def create_values(self, *shape):
        return torch.randn(shape, generator=self._create_generator())


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up = nn.Linear(width, 2 * width + 3)
        self.down = nn.Linear(2 * width + 3, width)

    def forward(self, x):
        hidden = torch.tanh(self.up(x.to(self.up.weight.dtype)))
        return x + self.down(hidden.to(self.down.weight.dtype)).to(x.dtype)


class Net(nn.Module):
    """A root unit and three blocks, of odd sizes. `block_order` lists the block indices to run."""

    def __init__(self, block_factory=Block, width=WIDTH, vocabulary_size=VOCABULARY_SIZE):
        super().__init__()
        self.embed = nn.Embedding(vocabulary_size, width)
        self.blocks = nn.ModuleList(block_factory(width) for _ in range(3))
        self.head = nn.Linear(width, VOCABULARY_SIZE)

    def forward(self, tokens, block_order=(0, 1, 2), call_block=nn.Module.__call__):
        x = self.embed(tokens)
        for index in block_order:
            x = call_block(self.blocks[index], x)
        return self.head(x)


class Vectors(nn.Module):
    """Its output is linear in its parameters, so `slope` is the gradient of each element."""

    def __init__(self, *sizes):
        super().__init__()
        self.vectors = nn.ParameterList(torch.randn(size) for size in sizes)

    def forward(self, slope):
        return (torch.cat(list(self.vectors)).float() * slope).sum()


def compute_net_loss(model, batch, **options):
    tokens = batch.create_tokens()
    logits = model(tokens, **options).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten())


def compute_language_loss(model, batch):
    return model(input_ids=batch.create_tokens(), labels=batch.create_tokens()).loss


def clone_weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
