"""A mixture of experts that trains by autograd, checked against one process.

    distcomm run -n 2 examples/mixture_of_experts.py

Each rank holds some of the tokens and some of the experts. Sorted by expert, a rank's tokens are a
Ragged with one sequence per expert. Its lengths travel with it: no padding, no capacity limit, and
no separate exchange of counts.
"""

# mypy: disable-error-code="no-any-return"
import torch
from torch import Tensor

import distcomm as dc

TOKENS, WIDTH, EXPERTS, STEPS, RATE = 100, 16, 8, 3, 0.01


def experts_here(tokens: Tensor, choice: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("ti,tio->to", tokens, weights[choice]).tanh()


def experts_on_ranks(world: dc.Group, tokens: Tensor, choice: Tensor, weights: Tensor) -> Tensor:
    """Takes this rank's tokens and its experts' weights; returns the outputs for those tokens."""
    order = choice.argsort(stable=True)
    by_expert = dc.Ragged.from_lengths(tokens[order], choice.bincount(minlength=EXPERTS))

    # Dispatch. From each rank arrives one sequence per local expert; join them expert by expert.
    arrivals = dc.split(world.all_to_all(by_expert), world.size)
    inbox = dc.sequence_concat(arrivals)

    outputs = dc.concat([(inbox[e] @ weight).tanh() for e, weight in enumerate(weights)])

    # Combine: the same steps, backwards.
    replies = dc.sequence_split(dc.Ragged(outputs, inbox.offsets), like=arrivals)
    return world.all_to_all(dc.concat(replies)).values[order.argsort()]


def train(tokens: Tensor, router: Tensor, weights: Tensor, world: dc.Group | None) -> list[Tensor]:
    router, weights = router.clone().requires_grad_(), weights.clone().requires_grad_()
    optimizer = torch.optim.SGD([router, weights], lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        gate, choice = (tokens @ router).softmax(dim=1).max(dim=1)
        outputs = experts_on_ranks(world, tokens, choice, weights) if world else experts_here(tokens, choice, weights)
        (gate[:, None] * outputs - tokens).square().sum().backward()
        if world:  # Every rank has its own copy of the router.
            world.all_reduce(router.grad, out=router.grad)
        optimizer.step()
    return [router.detach(), weights.detach()]


def main() -> None:
    torch.manual_seed(0)
    shapes = [(TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, WIDTH)]
    tokens, router, weights = (torch.randn(shape).double() for shape in shapes)
    with dc.init() as world:
        if world.size > EXPERTS:
            raise SystemExit(f"every rank needs an expert: use at most {EXPERTS} ranks")
        own_router, own_experts = train(world.shard(tokens), router, world.shard(weights), world)
        torch.testing.assert_close([own_router, world.all_gather(own_experts)], train(tokens, router, weights, None))
        if world.rank == 0:
            print(f"the trained experts on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
