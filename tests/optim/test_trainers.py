"""Each trainer takes the same path with `fo.Optimizer` as with `torch.optim.AdamW`."""

import pytest
import torch
from torch.utils.data import DataLoader

import funcopt as fo
from tests.optim.models import adamw, assert_same_weights, loss_at, mlp

RATE = 0.01


def ours(model):
    return fo.Optimizer(model, adamw(RATE))


def theirs(model):
    return torch.optim.AdamW(model.parameters(), RATE)


def run_trainer(make, folder, resume=None, scheduler=lambda optimizer: None, **settings):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    model = GPT2LMHeadModel(config).double()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (24, 8))]
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=3,
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        use_cpu=True,
        **settings,
    )
    optimizer = make(model)
    trainer = Trainer(
        model, arguments, train_dataset=rows, optimizers=(optimizer, scheduler(optimizer))
    )
    trainer.train(resume)
    return model, [log["learning_rate"] for log in trainer.state.log_history if "loss" in log]


@pytest.fixture(scope="module")
def under_torch(tmp_path_factory):
    return run_trainer(theirs, tmp_path_factory.mktemp("torch"), warmup_steps=2)


def test_hugging_face_trainer_schedules_clips_saves_and_resumes(under_torch, tmp_path):
    model, rates = run_trainer(ours, tmp_path, warmup_steps=2)
    assert_same_weights(model, under_torch[0], 1e-7)  # its loss is float32
    assert rates == under_torch[1]
    resumed, _ = run_trainer(ours, tmp_path, str(tmp_path / "checkpoint-3"), warmup_steps=2)
    assert_same_weights(resumed, model, 0)


def whole_chain(model):
    up, down = fo.linear_schedule(0.0, RATE, 2), fo.linear_schedule(RATE, 0.0, 4)
    rate = fo.join_schedules([up, down], [2])
    return fo.Optimizer(model, fo.chain(fo.clip_by_global_norm(1.0, eps=1e-6), adamw(rate)))


def test_hugging_face_trainer_hands_both_jobs_to_the_chain(under_torch, tmp_path):
    def mirror(optimizer):
        return torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)

    model, rates = run_trainer(whole_chain, tmp_path, scheduler=mirror, max_grad_norm=0)
    assert_same_weights(model, under_torch[0], 1e-7)
    assert rates[1:] == pytest.approx(under_torch[1][:-1])
    checkpoint = str(tmp_path / "checkpoint-3")
    resumed, _ = run_trainer(whole_chain, tmp_path, checkpoint, mirror, max_grad_norm=0)
    assert_same_weights(resumed, model, 0)
    model, _ = run_trainer(whole_chain, tmp_path, max_grad_norm=0, lr_scheduler_type="constant")
    assert_same_weights(model, under_torch[0], 1e-7)


def test_hugging_face_trainers_own_scheduler_may_not_fight_the_chains(tmp_path):
    with pytest.raises(RuntimeError, match="lr_scheduler_type='constant'"):
        run_trainer(whole_chain, tmp_path)


def run_accelerate(make, folder, steps, resume=False):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    optimizer = make(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if resume:
        accelerator.load_state(folder)
    for step in steps:
        with accelerator.accumulate(model):
            accelerator.backward(loss_at(model, step))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)
    return model


def test_accelerate(tmp_path):
    run_accelerate(ours, tmp_path, range(4))
    model = run_accelerate(ours, tmp_path, range(4, 8), resume=True)
    assert_same_weights(model, run_accelerate(theirs, tmp_path, range(8)))


def test_accelerate_with_the_chain_accumulating():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1, bias=False)
    optimizer = fo.Optimizer(model, fo.accumulate(fo.sgd(1.0), 2), fused=False)
    model, optimizer = accelerator.prepare(model, optimizer)
    start = model.weight.item()
    for inputs in (torch.full((1, 1), 4.0), torch.zeros(3, 1)):
        accelerator.backward(model(inputs).mean())
        optimizer.optimizer.step(count=len(inputs))
        optimizer.zero_grad()
    assert model.weight.item() == pytest.approx(start - 1)


def run_lightning(make, folder, epochs, resume=None):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mlp()

        def training_step(self, step):
            return loss_at(self.model, int(step))

        def configure_optimizers(self):
            optimizer = make(self)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="64-true",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        callbacks=[lightning.pytorch.callbacks.LearningRateMonitor(log_momentum=True)],
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task := Task(), DataLoader(range(4)), ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")
    return task


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
def test_lightning(tmp_path):
    run_lightning(ours, tmp_path, 1)
    model = run_lightning(ours, tmp_path, 3, tmp_path / "last.ckpt")
    assert_same_weights(model, run_lightning(theirs, tmp_path, 3))
