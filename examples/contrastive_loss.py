"""A contrastive loss over all ranks' embeddings, checked against one process.

    distcomm run -n 2 examples/contrastive_loss.py

Each rank scores its own images against every rank's texts. The gather carries gradients back to the rank that made each
text's embedding, and the ranks' batches may differ in size.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

import distcomm as dc

PAIRS, FEATURES, WIDTH, TEMPERATURE = 23, 12, 8, 0.1


def loss(images: Tensor, all_texts: Tensor, labels: Tensor) -> Tensor:
    scores = functional.normalize(images) @ functional.normalize(all_texts).T / TEMPERATURE
    return functional.cross_entropy(scores, labels, reduction="sum") / PAIRS


def main() -> None:
    torch.manual_seed(0)
    encoders = nn.ModuleList(nn.Linear(FEATURES, WIDTH) for _ in range(2)).double()
    (embed_image, embed_text), params = encoders, list(encoders.parameters())
    images, texts, labels = *torch.randn(2, PAIRS, FEATURES).double(), torch.arange(PAIRS)
    expected = torch.autograd.grad(loss(embed_image(images), embed_text(texts), labels), params)

    with dc.init() as world:
        images, texts, labels = world.shard([images, texts, labels])
        own_loss = loss(embed_image(images), world.all_gather(embed_text(texts)), labels)
        torch.testing.assert_close(world.all_reduce(torch.autograd.grad(own_loss, params)), expected)
        if world.rank == 0:
            print(f"the gradients on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
