"""Fine-tune DistilGPT-2 with DDP or FSDP2. Needs PyTorch and transformers, and downloads the model.

    distcomm run -n 2 examples/finetune_gpt2.py [--parallel fsdp] [--backend gloo] [--device cuda]

This is an ordinary PyTorch script: distcomm appears only in the import and in init_process_group.
Dropout is off and the batches are fixed, so all backends print the same losses within rounding.
"""

# mypy: disable-error-code="no-any-return"
import argparse
import gc
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import distcomm.torch  # noqa: F401  (registers the backend)

MODEL = "distilbert/distilgpt2"
LENGTH, ROWS_PER_RANK, RATE = 32, 2, 1e-4


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune DistilGPT-2 on a text file.")
    parser.add_argument("--backend", choices=["distcomm", "gloo", "nccl"], default="distcomm")
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"), help="a UTF-8 file")
    return parser.parse_args()


def token_rows(path: Path) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(MODEL)(path.read_text(encoding="utf-8"), verbose=False).input_ids
    if len(tokens) < LENGTH:
        raise SystemExit(f"{path} has {len(tokens)} tokens; at least {LENGTH} are needed")
    return torch.tensor(tokens).unfold(0, LENGTH, LENGTH)


def parallel_model(parallel: str, device: str) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).to(device).eval()  # eval: no dropout
    if parallel == "ddp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(args: argparse.Namespace) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    if args.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())

    rows = token_rows(args.text).to(args.device)
    model = parallel_model(args.parallel, args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    for step in range(args.steps):
        first = (step * size + rank) * ROWS_PER_RANK
        batch = rows[torch.arange(first, first + ROWS_PER_RANK) % len(rows)]
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step + 1:2}/{args.steps}  loss {total.item() / size:.5f}", flush=True)


def main() -> None:
    args = parse_args()
    dist.init_process_group(args.backend, init_method="distcomm://")
    train(args)
    gc.collect()  # gloo can deadlock if a DDP model outlives its process group, and is then the one to free it
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
