"""A tensor-parallel MLP that trains by autograd, checked against one process.

    distcomm run -n 2 examples/tensor_parallel_mlp.py

The first weight is cut by columns and the second by rows, so the hidden layer never leaves its rank.
The hidden size need not divide by the number of ranks.
"""

from collections.abc import Callable

import torch

import distcomm as dc

TOKENS, WIDTH, HIDDEN, STEPS = 16, 32, 101, 5


def train(weights: list[torch.Tensor], loss: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
    weights = [weight.clone().requires_grad_() for weight in weights]
    optimizer = torch.optim.SGD(weights, lr=1e-3)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(*weights).backward()
        optimizer.step()
    return [weight.detach() for weight in weights]


def main() -> None:
    torch.manual_seed(0)
    x, w1, w2 = (torch.randn(shape).double() for shape in [(TOKENS, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH)])
    expected = train([w1, w2], lambda w1, w2: ((x @ w1).relu() @ w2).square().mean())

    with dc.init() as world:

        def loss(columns: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            y = world.all_reduce((x @ columns).relu() @ rows)
            # Gradients are those of the sum of the ranks' losses, and every rank has the same loss here.
            return y.square().mean() / world.size

        columns, rows = train([world.shard(w1, axis=1), world.shard(w2, axis=0)], loss)
        torch.testing.assert_close([world.all_gather(columns, axis=1), world.all_gather(rows, axis=0)], expected)
        if world.rank == 0:
            print(f"the trained weights on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
