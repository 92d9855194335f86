"""A small character-level GPT and its batches, which the examples share."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    """Maps token ids (batch, length) to logits. The output layer is the token embedding."""

    def __init__(
        self, tokens: int, width: int = 128, layers: int = 4, heads: int = 4, context: int = 64
    ):
        super().__init__()
        self.context = context
        self.tokens, self.positions = nn.Embedding(tokens, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return F.linear(self.norm(x), self.tokens.weight)


def loss_of(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """Cross-entropy in nats a character, in at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction=reduction)


class Corpus:
    """A text as character ids, of which the last tenth is held out."""

    def __init__(self, text: str):
        self.characters = sorted(set(text))
        index = {character: i for i, character in enumerate(self.characters)}
        ids = torch.tensor([index[character] for character in text])
        self.train, self.held_out = ids.tensor_split([len(ids) - len(ids) // 10])

    @staticmethod
    def min_chars(context: int) -> int:
        """The shortest text whose held-out part fills one window."""
        return 10 * (context + 1)

    def decode(self, ids: Tensor) -> str:
        return "".join(self.characters[i] for i in ids.tolist())


def batches(ids: Tensor, size: int, context: int, seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless seeded `(inputs, targets)`, each of shape (size, context)."""
    generator = torch.Generator().manual_seed(seed)
    windows = ids.unfold(0, context + 1, 1)
    while True:
        rows = windows[torch.randint(len(windows), (size,), generator=generator)]
        yield rows[:, :-1], rows[:, 1:]


@torch.no_grad()
def held_out_loss(model: GPT, corpus: Corpus, limit: int = 256) -> float:
    """The mean loss on up to `limit` windows, spread evenly over the held-out text."""
    stride = max(model.context, len(corpus.held_out) // limit)
    rows = corpus.held_out.unfold(0, model.context + 1, stride)[:limit]
    rows = rows.to(model.tokens.weight.device)
    return loss_of(model(rows[:, :-1]), rows[:, 1:]).item()


@torch.no_grad()
def sample(model: GPT, corpus: Corpus, length: int = 300, temperature: float = 0.7) -> str:
    """Text that the model writes, going on from the start of the held-out text."""
    generator = torch.Generator().manual_seed(0)
    ids = corpus.held_out[: model.context]
    for _ in range(length):
        logits = model(ids[None, -model.context :].to(model.tokens.weight.device))[0, -1]
        odds = (logits.float().cpu() / temperature).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(odds, 1, generator=generator)])
    return corpus.decode(ids[-length:])
