"""Each trainer takes the same path with `fo.Optimizer` as with `torch.optim.AdamW`."""

import pytest
import torch
from torch.utils.data import DataLoader

import funcopt as fo
from tests.support.models import adamw, assert_same_weights, loss_at, mlp

pytestmark = pytest.mark.slow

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
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0  # evaluating draws a seed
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
    if isinstance(make, tuple):  # a class and its arguments, for the groups that the Trainer makes
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, bias="all", fan_in_fan_out=True)).double()
        given = {"optimizer_cls_and_kwargs": (make[0], dict(make[1]))}
    else:
        optimizer = make(model)
        given = {"optimizers": (optimizer, scheduler(optimizer))}
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2], **given)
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


def drop_in(model):
    return fo.optim.AdamW(model.parameters(), RATE)


def from_factory(model):
    return fo.Optimizer(model, fo.adamw, lr=RATE, weight_decay=0.01)


def test_hugging_face_trainer_resumes_from_torchs_checkpoint(tmp_path):
    twin, _ = run_trainer(theirs, tmp_path)
    assert_same_weights(
        run_trainer(drop_in, tmp_path, str(tmp_path / "checkpoint-3"))[0], twin, 1e-7
    )


def test_hugging_face_trainer_builds_the_optimizer_for_lora(tmp_path):
    def run(cls, resume=None, **options):
        return run_trainer((cls, {"lr": RATE} | options), tmp_path, resume, weight_decay=0.1)[0]

    twin, halfway = run(torch.optim.AdamW), str(tmp_path / "checkpoint-3")
    assert_same_weights(run(fo.optim.AdamW, halfway), twin, 1e-7)
    for resume in (None, halfway):
        assert_same_weights(run(fo.Optimizer, resume, tx=fo.adamw), twin, 1e-7)


def test_hugging_face_trainer_evaluates_and_saves_the_average(tmp_path):
    def make(model):
        made.append(fo.Optimizer(model, fo.contrib.schedule_free_adamw(RATE)))
        return made[-1]

    made, settings = [], {"lr_scheduler_type": "constant"}
    model, _ = run_trainer(make, tmp_path, **settings)
    average = fo.contrib.schedule_free_eval_params(
        made[0].chain_state, dict(model.named_parameters())
    )
    settings |= {"eval_strategy": "steps", "eval_steps": 3}
    for resume in (None, str(tmp_path / "checkpoint-3")):
        model, _ = run_trainer(make, tmp_path, resume, **settings)
        torch.testing.assert_close(dict(model.named_parameters()), average, rtol=0, atol=0)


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


PAIRS = [(ours, ours), (theirs, drop_in), (drop_in, theirs), (from_factory, from_factory)]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_accelerate(tmp_path, first, second):
    run_accelerate(first, tmp_path, range(4))
    model = run_accelerate(second, tmp_path, range(4, 8), resume=True)
    assert_same_weights(model, run_accelerate(theirs, tmp_path, range(8)))


def test_accelerate_with_the_chain_accumulating():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1, bias=False)
    optimizer = fo.Optimizer(model, fo.accumulate(fo.sgd(1.0), 2), fused=False)
    model, optimizer = accelerator.prepare(model, optimizer)
    start = model.weight.item()
    for inputs in (torch.full((1, 1), 4.0), torch.zeros(3, 1)):
        accelerator.backward(model(inputs).mean())
        optimizer.optimizer.feed(count=len(inputs))
        optimizer.step()
        optimizer.zero_grad()
    assert model.weight.item() == pytest.approx(start - 1)
    inner = optimizer.optimizer
    inner.chain_state = fo.tree.set(inner.chain_state, schedule_count=7)
    assert optimizer.state[model.weight]["scale_by_schedule.0/schedule_count"] == 7


def run_lightning(make, folder, epochs, resume=None, precision="64-true"):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mlp(torch.float64 if precision == "64-true" else torch.float32)

        def training_step(self, step):
            return loss_at(self.model, int(step))

        def configure_optimizers(self):
            optimizer = make(self)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    trainer = lightning.Trainer(
        accelerator="cpu",
        **{"precision" if isinstance(precision, str) else "plugins": precision},
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        callbacks=[lightning.pytorch.callbacks.LearningRateMonitor(None, True, True)],
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task := Task(), DataLoader(range(4)), ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")
    return task, trainer.callback_metrics


LIGHTNINGS_WARNINGS = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")


@LIGHTNINGS_WARNINGS
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_lightning(tmp_path, first, second):
    run_lightning(first, tmp_path, 1)
    model, logged = run_lightning(second, tmp_path, 3, tmp_path / "last.ckpt")
    assert_same_weights(model, run_lightning(theirs, tmp_path, 3)[0])
    logged = {key.rpartition("-")[2]: float(value) for key, value in logged.items()}
    assert (logged["momentum"], logged["weight_decay"]) == pytest.approx((0.9, 0.01))


@LIGHTNINGS_WARNINGS
def test_lightning_clips_under_a_grad_scaler(tmp_path):
    from lightning.pytorch.plugins import MixedPrecision

    def run(make):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**17))
        return run_lightning(make, tmp_path, 3, precision=plugin)[0]

    assert_same_weights(run(drop_in), run(theirs), 1e-4)


@LIGHTNINGS_WARNINGS
@pytest.mark.parametrize("make", [drop_in, from_factory])
def test_lightnings_callback_adds_a_group(make):
    import lightning

    rates = []

    class Task(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.make, (self.backbone, _, self.head) = make, mlp()

        def training_step(self, step):
            rates.append([group["lr"] for group in self.optimizers().param_groups])
            return loss_at(torch.nn.Sequential(self.backbone, self.head), int(step))

        def configure_optimizers(self):
            return self.make(self.head)

    tasks = Task(make), Task(theirs)
    for task in tasks:
        lightning.Trainer(
            accelerator="cpu",
            precision="64-true",
            max_epochs=4,
            callbacks=[lightning.pytorch.callbacks.BackboneFinetuning(1)],
            barebones=True,
        ).fit(task, DataLoader(range(1)))
    assert rates[:4] == [[0.01], [0.01, 0.001], [0.01, 0.002], [0.01, 0.004]]
    assert_same_weights(*tasks)
