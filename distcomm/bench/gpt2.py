"""The model of the training cases. Importing this needs PyTorch."""

import torch
from torch import nn
from torch.nn import functional

from distcomm.bench.workloads import CONTEXT, VOCABULARY, WIDTH

HEADS = 12


class Gpt2(nn.Module):
    """GPT-2's architecture, without dropout, so that every step has the same gradients."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(WIDTH)
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)  # the default gives subnormal probabilities, which are slow

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        length = tokens.shape[1] - 1
        hidden = self.words(tokens[:, :-1]) + self.positions(torch.arange(length, device=tokens.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = functional.linear(self.norm(hidden), self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
