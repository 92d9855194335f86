"""The lines of docs/frameworks.md, and what else frameworks ask of an optimizer."""

import copy
import functools
import importlib.util
import pickle
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gpt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import funcopt as fo
from funcopt.optim import MuonAdamW
from tests.support import optimizers, ranks

ROOT = Path(__file__).parents[2]
HIDDEN = {f"blocks.0.{name}.weight" for name in ("qkv", "out", "up", "down")}


def blocks(heading):
    section = (ROOT / "docs/frameworks.md").read_text().split(f"\n## {heading}\n")[1]
    return re.findall(r"```\w+\n(.*?)```", section.split("\n## ")[0], re.DOTALL)


def ran(heading, number=0, **names):
    names |= {"fo": fo, "torch": torch, "__name__": __name__}
    exec(blocks(heading)[number], names)
    return names


def small(width=8):
    torch.manual_seed(0)
    model = gpt.GPT(11, width, 1, context=6)
    model.head = nn.Linear(11, 11)
    return model.double()


def loss_at(model, step):
    ids = torch.randint(11, (4, 7), generator=torch.Generator().manual_seed(step))
    return gpt.loss_of(model.head(model(ids[:, :-1])), ids[:, 1:])


def train(model, optimizer, steps, after=lambda: None):
    for step in steps:
        model.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
        after()
    return model.state_dict()


def has_muon(state):
    return any("muon.0/mu" in key for key in state)


def under_muon(model, optimizer):
    return {name for name, p in model.named_parameters() if has_muon(optimizer.state.get(p, {}))}


def by_decay(model):
    """As the Trainer makes them, with an empty one as under LoRA."""
    params = list(model.parameters())
    return [{"params": [p for p in params if p.ndim == n]} for n in (3, 2, 1)]


def marked(model, **others):
    params = dict(model.named_parameters())
    return [
        {"params": [p for name, p in params.items() if name in HIDDEN], "use_muon": True},
        {"params": [p for k, p in params.items() if k not in HIDDEN], "use_muon": False, **others},
    ]


WAYS = {
    "keyword": lambda m: {"model": m},
    "names": lambda m: {"params": m.named_parameters()},
    "model": lambda m: {"params": m.parameters(), "model": m},
    "layout": lambda m: {"params": by_decay(m), "layout": fo.contrib.matrix_layout(m)},
    "marked": lambda m: {"params": marked(m), "fused": True, "foreach": False},
    "both": lambda m: {"params": marked(m), "model": m},
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_tell_the_matrices_takes_the_same_steps_and_resumes(way):
    options = {"lr": 0.02, "adamw_lr": 0.005, "backend": "torch"}
    model, twin, other = small(), small(), small()
    optimizer, fresh = (MuonAdamW(**WAYS[way](m), **options) for m in (model, other))
    assert under_muon(model, optimizer) == HIDDEN
    other.load_state_dict(train(model, optimizer, range(2)))
    fresh.load_state_dict(optimizers.reloaded(optimizer))
    copied = pickle.loads(pickled := pickle.dumps((model, optimizer)))
    assert b"funcopt._" not in pickled
    wanted = train(twin, MuonAdamW(twin, **options), range(3))
    for pair in ((model, optimizer), (other, fresh), copied):
        assert_close(train(*pair, [2]), wanted)
    assert "as written" not in optimizer.explain()


@pytest.mark.parametrize("way", ["layout", "marked"])
def test_groups_resume_from_a_distributed_checkpoint(way, tmp_path):
    model, other = small(), small()
    options = {"adamw_lr": 0.005, "backend": "torch"}
    optimizer, fresh = (MuonAdamW(**WAYS[way](m), **options) for m in (model, other))
    other.load_state_dict(train(model, optimizer, range(2)))
    optimizers.save(model, optimizer, tmp_path)
    fresh.load_distributed_checkpoint(tmp_path, "optimizer")
    assert_close(train(other, fresh, [2]), train(model, optimizer, [2]), rtol=0, atol=0)


@pytest.mark.full
@ranks.on(2)
def test_groups_of_shards():
    from torch.distributed.fsdp import fully_shard

    options = {"lr": 0.02, "adamw_lr": 0.005, "backend": "torch", "max_grad_norm": 1.0}
    wanted = train(twin := small(), MuonAdamW(twin, **options), range(2))
    for way in ("names", "layout", "marked"):
        model = small()
        fully_shard(model.blocks[0]), fully_shard(model.head), fully_shard(model)
        optimizer = MuonAdamW(**WAYS[way](model), **options)
        found = train(model, optimizer, range(2))
        assert_close({name: x.full_tensor() for name, x in found.items()}, wanted)


@ranks.on(2)
def test_a_deep_copy_has_the_same_process_group():
    options = {"group": torch.distributed.group.WORLD, "backend": "torch"}
    factory = functools.partial(fo.contrib.muon, group=options["group"])
    for make in (
        lambda m: MuonAdamW(m, **options),
        lambda m: fo.optim.Muon([m.head.weight], **options),
        lambda m: fo.Optimizer(m, factory, lr=0.1, backend="torch"),
    ):
        train(model := small(), optimizer := make(model), [0])
        copied = copy.deepcopy((model, optimizer))
        assert_close(train(*copied, [1]), train(model, optimizer, [1]), rtol=0, atol=0)


def test_adamws_rate_keeps_its_ratio_under_a_scheduler():
    found = []
    for make in (
        lambda m: MuonAdamW(m, 0.02, adamw_lr=0.005, adamw_eps=0.01, backend="torch"),
        lambda m: MuonAdamW(marked(m, lr=0.005, eps=0.01), 0.02, adamw_lr=1.0, backend="torch"),
        lambda m: MuonAdamW(marked(m, lr=0.005, eps=0.01), 0.02, backend="torch"),
        lambda m: MuonAdamW(
            [{"params": m.named_parameters(), "lr": 0.02, "adamw_lr": 0.005}],
            adamw_eps=0.01,
            backend="torch",
        ),
    ):
        optimizer = make(model := small())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        found.append(train(model, optimizer, range(3), scheduler.step))
        assert_close(found[-1], found[0])


def test_a_scheduler_that_sets_one_rate_for_all_groups_keeps_the_ratio_too():
    found = []
    for way in ("keyword", "marked"):
        optimizer = MuonAdamW(**WAYS[way](model := small()), adamw_lr=1e-4, backend="torch")
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        found.append(train(model, optimizer, range(2), scheduler.step))
    assert_close(*found)


@pytest.mark.parametrize(("key", "value"), [("use_muon", False), ("adamw_lr", 0.1)])
def test_what_is_read_once_cannot_be_assigned(key, value):
    optimizer = MuonAdamW(marked(model := small()), adamw_lr=1e-4, backend="torch")
    train(model, optimizer, [0])
    optimizer.param_groups[0][key] = value
    with pytest.raises(ValueError, match=f"Group 0 .* '{key}'"):
        optimizer.step()


def test_a_part_of_the_model_and_parameters_from_outside_it():
    model = small()
    outside = nn.ParameterDict({"a": torch.ones(2, 2), "b": torch.ones(2, 2)})
    groups = [
        {"params": [outside["a"]], "use_muon": False},
        {"params": [outside["b"], model.blocks[0].qkv.weight], "use_muon": True},
        {"params": model.blocks[0].up.parameters()},
    ]
    optimizer = MuonAdamW(groups, model=model, backend="torch")
    optimizer.add_param_group({"params": [model.head.weight, model.blocks[0].out.weight]})
    train(model, optimizer, [0])
    assert under_muon(model, optimizer) == HIDDEN - {"blocks.0.down.weight"}
    assert under_muon(outside, optimizer) == {"b"}


@pytest.mark.parametrize(
    ("name", "shape", "is_matrix"),
    [
        ("model.layers.0.self_attn.q_proj.lora_A.default.weight", (2, 4), True),
        ("_orig_mod.layers.3._checkpoint_wrapped_module.attention.wq.weight", (4, 4), True),
        ("layers.3.moe.experts.w1", (2, 4, 4), True),
        ("layer1.0.conv1.weight", (4, 4, 3, 3), True),
        ("tok_embeddings.weight", (4, 4), False),
        ("output.weight", (4, 4), False),
        ("transformer.wte.weight", (4, 4), False),
        ("value_embeds.0.weight", (4, 4), False),
        ("heads.0.dense.weight", (4, 4), False),
        ("block.0.layer.0.SelfAttention.relative_attention_bias.weight", (4, 4), False),
        ("0.weight", (4, 4), None),
        ("1.decoder.linear.weight", (4, 4), None),
        ("layers.0.mlp.lookup.weight", (4, 4), None),
    ],
)
def test_names_alone(name, shape, is_matrix):
    p = nn.Parameter(torch.ones(shape))
    if is_matrix is None:
        with pytest.raises(ValueError, match=f"'{name}' of group 0 .* `model=`"):
            MuonAdamW([(name, p)])
    else:
        assert has_muon(MuonAdamW([(name, p)]).state[p]) == is_matrix


@pytest.mark.parametrize(
    ("name", "role"), [("tokens.weight", "embedding"), ("head.weight", "head")]
)
def test_an_embedding_or_a_head_takes_muon_only_if_a_layout_says_so(name, role):
    p, layout = (model := small()).get_parameter(name), fo.contrib.matrix_layout(model)
    for item, make in (
        (p, lambda groups: MuonAdamW(groups, model=model)),
        (p, lambda groups: MuonAdamW(groups, layout=layout)),
        ((name, p), MuonAdamW),
        (("layers.0.up.weight", p), lambda groups: MuonAdamW(groups, model=model)),
        (p, lambda groups: fo.Optimizer(groups, fo.contrib.muon, lr=0.1, model=model)),
    ):
        with pytest.raises(ValueError, match=f"Group 0 .* the model's {role}.* use_muon=False"):
            make([{"params": [item], "use_muon": True}])
    groups, layout[name] = marked(model), fo.contrib.MatrixAxes()
    groups[0]["params"].append(p)
    groups[1]["params"] = [x for x in groups[1]["params"] if x is not p]
    assert under_muon(model, MuonAdamW(groups, layout=layout)) == HIDDEN | {name}


def test_the_model_knows_its_parameters_under_any_names():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
    for told in ({"model": model}, {"layout": fo.contrib.matrix_layout(model)}):
        # The head's own name for its weight is the model's for a hidden matrix.
        groups = [{"params": part.named_parameters()} for part in model]
        assert under_muon(model, MuonAdamW(groups, **told)) == {"0.weight"}
    assert not under_muon(model, MuonAdamW(model[1].named_parameters(), model=model))


def test_a_group_whose_layout_is_none_has_the_models():
    groups = [{"params": (model := small()).parameters(), "layout": None}]
    assert under_muon(model, MuonAdamW(groups, model=model)) == HIDDEN


def test_a_layer_that_the_layout_lacks_is_refused_when_it_is_added():
    optimizer = MuonAdamW(model := small())
    model.more = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="'more.weight' of group 1 .* not in the layout"):
        optimizer.add_param_group({"params": model.more.parameters()})
    assert len(optimizer.param_groups) == 1


def half_marked(model):
    return fo.Optimizer(marked(model, use_muon=None), fo.contrib.muon, lr=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: MuonAdamW(by_decay(m)[1:]), "parameter 0 of group 0 .* use_muon=True or False"),
        (lambda m: MuonAdamW(), "`params` is missing"),
        (lambda m: MuonAdamW([{"params": m.parameters(), "use_muon": True}]), "Group 0 .* shape"),
        (lambda m: MuonAdamW(marked(m, use_muon="no")), "Group 1 has use_muon='no'"),
        (lambda m: MuonAdamW(marked(m, amsgrad=True)), "Group 1 .* 'amsgrad'. The options are"),
        (lambda m: MuonAdamW(marked(m, beta2=0.9)), "Group 1 .* Write 'betas'"),
        (lambda m: MuonAdamW([{"params": [1], "use_muon": True}]), "only optimize Tensors"),
        (lambda m: MuonAdamW(m.named_parameters(), split={"*": 2}), "`model=`"),
        (lambda m: MuonAdamW(m, 0.0, adamw_lr=0.1), "ratio to `lr`, but `lr` is 0.0"),
        (lambda m: MuonAdamW(m, adamw_lr=-1.0), "`adamw_lr` is -1.0"),
        (lambda m: MuonAdamW(m).add_param_group({"params": [], "adamw_lr": 1}), "Group 1 .* built"),
        (lambda m: fo.optim.Muon([{"params": m.head.weight, "use_muon": False}]), "Use MuonAdamW"),
        (lambda m: fo.optim.Muon([{"params": [], "ns_dtype": torch.float16}]), "Pass it to Muon"),
        (lambda m: MuonAdamW(marked(m, split={})), "Group 1 has its own `split`"),
        (lambda m: MuonAdamW(small().parameters(), model=m), "of group 0 .* not in the layout"),
        (lambda m: MuonAdamW([*m.named_parameters(), *small().named_parameters()]), "ModuleDict"),
        (lambda m: MuonAdamW(marked(m, use_moun=False)), "Group 1 .* Write 'use_muon'"),
        (lambda m: MuonAdamW(marked(m, state_bit=8)), "Group 1 .* Write 'state_bits'"),
        (lambda m: MuonAdamW(marked(m, adamw_betas=(0.8, 0.9))), "Group 1 .* 'adamw_betas'"),
        (lambda m: MuonAdamW(marked(m, muon_lr=0.1)), "Group 1 .* 'muon_lr'. The options are"),
        (lambda m: fo.Optimizer(m, fo.sgd(1.0), model_or_named_params=m), "Keep `params`"),
        (half_marked, "Group 1 has no `use_muon`"),
        (lambda m: fo.Optimizer(m), "`tx` are needed"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(small())


def test_a_factory_keeps_a_frameworks_own_keys():
    own = {"lr_mult": 0.5, "wd_mult": 0.0, "is_last_layer": True}
    optimizer = fo.Optimizer(params=[{"params": small().parameters(), **own}], tx=fo.lion, lr=0.1)
    assert own.items() <= optimizer.state_dict()["param_groups"][0].items()


@pytest.mark.parametrize("key", ["params", "model", "model_or_named_params"])
def test_each_name_for_the_first_argument(key):
    optimizer = fo.Optimizer(**{key: (model := small())}, tx=fo.sgd(0.1))
    assert optimizer.param_groups[0]["param_names"] == list(dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("name", "key", "remedy"),
    [
        ("AdamW", "weight_decy", "Write 'weight_decay'"),
        ("SGD", "learning_rate", "Write 'lr'"),
        ("AdamW", "momentum", "has it: Muon, MuonAdamW, RMSprop, SGD"),
        ("Muon", "adamw_lr", "has it: MuonAdamW"),
        ("MuonAdamW", "amsgrad", "has it: Adam, AdamW"),
        ("MuonAdamW", "use_muon", "into each group"),
        ("MuonAdamW", "adam_lr", "Write 'adamw_lr'"),
        ("Adagrad", "colour", "The options are lr, lr_decay, "),
    ],
)
def test_a_keyword_that_a_class_lacks_gets_a_remedy(name, key, remedy):
    cls = getattr(fo.optim, name)
    for made in (cls, type("Own", (cls,), {})):
        with pytest.raises(TypeError, match=f"{name}.* keyword argument '{key}'.* {remedy}"):
            made(small().parameters(), **{key: 1})


@pytest.mark.parametrize("name", ["AdamW", "MuonAdamW"])
def test_a_scalers_overflow_is_counted_as_a_skip(name):
    model, scaler = small().float(), torch.amp.GradScaler("cpu")
    params = model if name == "MuonAdamW" else model.parameters()
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "backend": "torch"}
    optimizer, before = getattr(fo.optim, name)(params, **options), copy.deepcopy(model)
    for gain in (torch.inf, 1.0):
        assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        model.zero_grad()
        scaler.scale(loss_at(model, 0) * gain).backward()
        scaler.step(optimizer), scaler.update()
    loss_at(before, 0).backward()
    assert_close(optimizer.grad_norm, fo.tree.norm([p.grad for p in before.parameters()]))
    assert optimizer.skipped_steps == 1 and not torch.equal(model.head.bias, before.head.bias)


def test_a_group_that_is_listed_twice_is_saved_as_torch_saves_it():
    found = [module.Adagrad(small().parameters()) for module in (fo.optim, torch.optim)]
    for optimizer in found:
        optimizer.param_groups.extend(optimizer.param_groups)
    ours, theirs = (x.state_dict() for x in found)
    assert ours["param_groups"] == theirs["param_groups"]
    assert_close(ours["state"], theirs["state"])


@pytest.mark.parametrize("name", ["muon", "normuon", "soap", "shampoo"])
def test_a_factory_takes_a_layout_or_marks_on_parameters_with_no_names(name):
    make, key = getattr(fo.contrib, name), "muon_weight_dimension_numbers"
    found = []
    for way in ("model", "layout", "marked"):
        model = small()
        layout = {key if name == "muon" else "layout": fo.contrib.matrix_layout(model)}
        params = {"model": model, "layout": by_decay(model), "marked": marked(model)}[way]
        optimizer = fo.Optimizer(
            params, make, lr=0.01, fused=False, **{} if way == "marked" else layout
        )
        found.append(train(model, optimizer, range(2)))
        assert_close(found[-1], found[0])


def test_torchs_submodules():
    from funcopt.optim.lr_scheduler import LambdaLR

    assert LambdaLR is torch.optim.lr_scheduler.LambdaLR


# The page.


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes))


def trainer_of(number, folder):
    from transformers import Trainer, TrainingArguments

    settings = {"output_dir": folder, "max_steps": 4, "save_steps": 2, "use_cpu": True}
    names = {"Trainer": Trainer, "TrainingArguments": TrainingArguments, "model": llama()}
    names["rows"] = [{"input_ids": row, "labels": row} for row in torch.randint(20, (32, 8))]
    names["settings"] = settings | {"report_to": "none", "disable_tqdm": True}
    return ran("Hugging Face's Trainer", number, **names)["trainer"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.full(number=1)
def test_trainer(number, tmp_path):
    first, second = (trainer_of(number, tmp_path) for _ in range(2))
    first.train(), second.train(str(tmp_path / "checkpoint-2"))
    assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.model.lm_head.weight, llama().lm_head.weight)
    if number == 0:
        optimizer = first.optimizer.optimizer
        wanted = {name for name in first.model.state_dict() if "_proj" in name}
        assert under_muon(first.model, optimizer) == wanted
        assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0]


@pytest.mark.slow
def test_timm(monkeypatch):
    if (
        importlib.util.find_spec("torchvision") is None
    ):  # it pins torch, and serves only timm's data
        for name in ("", ".ops.misc", ".datasets", ".transforms", ".transforms.functional"):
            monkeypatch.setitem(sys.modules, f"torchvision{name}", mock.MagicMock())
    timm = pytest.importorskip("timm")
    pytest.importorskip("timm.scheduler")
    model = timm.create_model("test_vit", img_size=16, embed_dim=8, depth=1, num_classes=3)
    optimizer = ran("timm", model=model)["optimizer"]
    wanted = {k for k, p in model.named_parameters() if k.startswith("blocks") and p.ndim == 2}
    assert under_muon(model, optimizer) == wanted | {"patch_embed.proj.weight"}
    scheduler = timm.scheduler.CosineLRScheduler(optimizer, 10)
    scheduler.step(0)
    assert min(group["lr"] for group in optimizer.param_groups) < 2e-3
    before = copy.deepcopy(model)
    model(torch.randn(2, 3, 16, 16)).square().sum().backward()
    optimizer.step()
    assert not any(map(torch.equal, model.parameters(), before.parameters()))
    optimizer = timm.optim.create_optimizer_v2(
        model, "muonadamw", model=model, fallback_list=["patch_embed.*"]
    )
    assert under_muon(model, optimizer) == wanted


def lightning_module():
    import lightning

    class YourLightningModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small()

        def training_step(self, batch):
            return loss_at(self.net, int(batch))

    return YourLightningModule


@pytest.mark.slow
def test_lightning_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = ran("LightningCLI", YourLightningModule=lightning_module())["cli"]
    cli.trainer.fit_loop.max_epochs = 1
    cli.trainer.fit(cli.model, torch.utils.data.DataLoader(range(3)))
    (optimizer,) = cli.trainer.optimizers
    assert under_muon(cli.model.net, optimizer) == HIDDEN
    twin = small()
    wanted = train(twin, MuonAdamW(twin, adamw_lr=3e-4, backend="torch"), range(3))
    assert_close(cli.model.net.state_dict(), wanted)


@pytest.mark.slow
@pytest.mark.full
def test_lightning_cli_finds_torchs_classes_by_their_short_names_and_ours_by_path():
    script = """if True:
        import funcopt, torch
        from lightning.pytorch.cli import LightningCLI
        from lightning.pytorch.demos.boring_classes import BoringModel

        def kind(name):
            cli = LightningCLI(BoringModel, args=[f"--optimizer={name}"], run=False)
            return type(cli.model.configure_optimizers())

        assert kind("AdamW") is torch.optim.AdamW
        for name in ("AdamW", "NAdam", "RAdam", "Adamax", "Adadelta"):
            assert kind(f"funcopt.optim.{name}") is getattr(funcopt.optim, name)
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.slow
def test_hydra():
    import hydra
    from omegaconf import OmegaConf

    cfg, model = OmegaConf.create(blocks("Hydra")[0]), small()
    found = ran("Hydra", 1, hydra=hydra, cfg=cfg, model=model)
    assert under_muon(model, found["optimizer"]) == HIDDEN
    made = [found["optimizer"], found["other"]]
    for name in ("AdamW", "NAdam", "RAdam", "Adamax"):
        own = OmegaConf.create({"_target_": f"funcopt.optim.{name}", "betas": [0.9, 0.95]})
        made.append(hydra.utils.instantiate(own, params=model.parameters(), backend="torch"))
    groups = [{"params": list(model.named_parameters()), "betas": [0.9, 0.95]}]
    for name in ("AdamW", "MuonAdamW"):  # Hydra makes its own containers of these
        own = {"_target_": f"funcopt.optim.{name}", "backend": "torch"}
        made.append(hydra.utils.instantiate(own, params=groups))
    for optimizer in made:
        before = model.head.weight.clone()
        assert not torch.equal(train(model, optimizer, [0])["head.weight"], before)
        assert list(optimizers.reloaded(optimizer)["param_groups"][0]["betas"]) == [0.9, 0.95]


@pytest.mark.slow
def test_groups_of_your_own():
    model, losses = small(64), []

    def loss_of(batch):
        losses.append(loss_at(model, batch))
        return losses[-1]

    optimizer = ran("Groups of your own", model=model, batches=[0] * 8, loss_of=loss_of)[
        "optimizer"
    ]
    assert under_muon(model, optimizer) == HIDDEN and losses[-1] < losses[0]
    assert 1 in {x.element_size() for x in optimizer.state[model.blocks[0].up.weight].values()}
    assert "Traced 1 time" in optimizer.explain() and "as written" not in optimizer.explain()


@pytest.mark.full
def test_skipping_saves_a_gpt_from_spikes():
    from textfile import read_text

    corpus, steps, spikes = gpt.Corpus(read_text(None)[:200_000]), 600, range(50, 600, 100)

    def run(gain, **options):
        torch.manual_seed(0)
        model = gpt.GPT(len(corpus.characters), 32, 2, context=32)
        optimizer = fo.optim.AdamW(model.parameters(), 3e-3, **options)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for step, (inputs, targets) in zip(range(steps), gpt.batches(corpus.train, 16, 32)):
            (gpt.loss_of(model(inputs), targets) * (gain if step in spikes else 1)).backward()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        return gpt.held_out_loss(model, corpus), int(optimizer.skipped_steps)

    clean, hit, saved = run(1)[0], run(1000)[0], run(1000, skip_spikes=6.0)
    assert hit > 1.05 * clean and abs(saved[0] / clean - 1) < 0.01
    assert len(spikes) <= saved[1] < len(spikes) + 0.01 * (steps - len(spikes))


def test_a_run_that_had_its_head_under_muon_resumes_so():
    def build():
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9), nn.LayerNorm(9))

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([1, 2])).pow(3).sum().backward()
        optimizer.step()

    old, new = build(), build()
    layout = fo.contrib.matrix_layout(old)
    layout["2.weight"] = fo.contrib.MatrixAxes()
    saving, loading = fo.optim.MuonAdamW(old, layout=layout), fo.optim.MuonAdamW(new)
    step(old, saving)
    damaged = copy.deepcopy(saving.state_dict())
    del damaged["state"][0]["adam/scale_by_adam.0/mu/*"]
    with pytest.raises(ValueError, match="lacks"):
        loading.load_state_dict(damaged)
    step(new, loading)
    assert loading.param_groups[0]["layout"]["2.weight"] is None
    new.load_state_dict(old.state_dict())
    loading.load_state_dict(copy.deepcopy(saving.state_dict()))
    step(old, saving)
    step(new, loading)
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
