"""A ZeRO training loop: bfloat16 weights, float32 master shards, clipping, and overlapped gradients.

    distcomm run -n 2 examples/zero.py [--device cuda]

Every rank computes with the whole model in bfloat16 but keeps only its shard of the float32 weights
and of AdamW's state. PyTorch does the maths; torch.distributed is not involved.
"""

# mypy: disable-error-code="no-any-return, no-untyped-call"
import argparse
from collections.abc import Iterator

import torch
from torch import nn

import distcomm as dc

STEPS, BATCH, WIDTH, HIDDEN = 60, 96, 32, 128
RATE, MAX_NORM = 5e-3, 0.1


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH)
    )


def batches(device: torch.device) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Inputs, and what a fixed random layer makes of them. Every rank draws the same ones."""
    generator = torch.Generator().manual_seed(1)
    teacher = torch.randn(WIDTH, WIDTH, generator=generator) / WIDTH**0.5
    for _ in range(STEPS):
        inputs = torch.randn(BATCH, WIDTH, generator=generator)
        yield inputs.to(device, torch.bfloat16), torch.tanh(inputs @ teacher).to(device)


def loss_term(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """These rows' share of the whole batch's mean squared error."""
    return (model(inputs).float() - targets).square().sum() / (BATCH * WIDTH)


def trainable(model: nn.Module) -> dict[str, torch.Tensor]:
    """Detached views of the weights that learn, each once. Frozen weights and buffers are left to the model."""
    return {name: param.detach() for name, param in model.named_parameters() if param.requires_grad}


def clip(world: dc.Group, shards: list[torch.Tensor]) -> None:
    """Shards do not overlap, so the ranks' sums of squares add up to the whole gradient's."""
    norm = world.all_reduce(sum(shard.square().sum() for shard in shards)).sqrt()
    for shard in shards:
        shard *= (MAX_NORM / (norm + 1e-6)).clamp(max=1)


def train(world: dc.Group, device: torch.device) -> tuple[nn.Module, list[float]]:
    model = make_model().to(device)
    master = world.shard(trainable(model), axis=None)
    optimizer = torch.optim.AdamW(master.values(), lr=RATE)
    weights = trainable(model.bfloat16())

    # The buckets are small so that this small model has several.
    sync = dc.GradientSync(world, like=weights, op="sum", shard=True, dtype=torch.float32, bucket_size=2**14)
    for name, param in model.named_parameters():
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(lambda param, name=name: sync.push(name, param.grad))

    losses = []
    for batch in batches(device):
        loss = loss_term(model, *world.shard(batch))
        loss.backward()  # full buckets leave while this runs
        grads = sync.wait()
        model.zero_grad()
        clip(world, [grad for grad in grads.values() if grad is not None])
        for name, shard in master.items():
            shard.grad = grads[name]  # None if no rank used that weight, which AdamW then leaves alone
        optimizer.step()
        world.all_gather(master, axis=None, dtype=torch.bfloat16, out=weights)
        losses.append(world.all_reduce(loss.item()))
        if world.rank == 0 and (len(losses) == 1 or len(losses) % 10 == 0):
            print(f"step {len(losses):2}/{STEPS}  loss {losses[-1]:.4f}", flush=True)
    sync.close()
    return model, losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model with a mixed-precision ZeRO loop.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    with dc.init() as world:
        if args.device == "cuda":
            torch.cuda.set_device(world.local_rank % torch.cuda.device_count())
        train(world, torch.device(args.device))


if __name__ == "__main__":
    main()
