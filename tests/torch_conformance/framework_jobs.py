"""Training with frameworks that know nothing of distcomm. Each rank prints one line of JSON with what it found."""

import json
import os
import runpy
import sys

import torch
import torch.distributed as dist

ON_CPU = not torch.cuda.is_available()


def report(**results):
    place = {"backend": dist.get_backend(), "ranks": dist.get_world_size()}
    os.write(1, f"\nREPORT {json.dumps(place | results)}\n".encode())


def share_one_gpu():
    """Accelerate takes a rank's local number for that of its GPU, in DDP's arguments and in barriers."""
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    barrier = dist.barrier
    dist.barrier = lambda *given, device_ids=None, **options: barrier(*given, **options)


def trainer(backend=None):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (38, 16))]
    options = {"max_steps": 6, "logging_steps": 1, "save_steps": 3, "per_device_train_batch_size": 4}
    options["ddp_backend"] = backend
    arguments = TrainingArguments("trained", use_cpu=ON_CPU, report_to=[], disable_tqdm=True, **options)
    run = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:13])
    run.train()
    losses = [entry["loss"] for entry in run.state.log_history if "loss" in entry]
    evaluated, saved = run.evaluate()["eval_loss"], sorted(os.listdir("trained"))
    report(losses=losses, evaluated=evaluated, saved=saved, device=model.device.type)


def accelerate():
    from accelerate import PartialState

    state = PartialState(cpu=ON_CPU)  # Otherwise each script takes itself for the only process.
    destroy, dist.destroy_process_group = dist.destroy_process_group, lambda *_: None
    passed = []
    for name in ("test_ops", "test_sync", "test_script"):
        runpy.run_module(f"accelerate.test_utils.scripts.{name}", run_name="__main__")
        passed.append(name)
    report(passed=passed, device=state.device.type)
    destroy()


def lightning(backend=None):
    if backend == "distcomm":
        import distcomm.torch  # noqa: F401
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    lightning.seed_everything(0)
    model, rows = Model(), torch.utils.data.DataLoader(torch.randn(48, 4), batch_size=4)
    saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", monitor="loss")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    strategy = DDPStrategy(process_group_backend=backend)
    run = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, callbacks=saving, **quiet)
    run.fit(model, rows, rows)
    saved = torch.load(saving.best_model_path)["state_dict"]["layer.weight"].tolist()
    report(loss=run.callback_metrics["loss"].item(), weights=model.layer.weight.tolist(), saved=saved)


def plain(backend):
    import distcomm.torch  # noqa: F401

    dist.init_process_group(backend)
    dist.all_reduce(total := torch.ones(1))
    report(total=total.item())


if __name__ == "__main__":
    if not ON_CPU:
        share_one_gpu()
    globals()[sys.argv[1]](*sys.argv[2:])
