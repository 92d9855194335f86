"""`roles` and `matrix_layout` on real models, wrapped and not."""

import copy
import fnmatch
import functools
import pickle
import warnings

import gpt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import funcopt as fo
from funcopt.contrib import MatrixAxes, matrix_layout, soap

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8, **SIZES}
GPT2 = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "pad_token_id": 0}
LINEAR, CONV1D, FILTERS = MatrixAxes(), MatrixAxes(0, 1), MatrixAxes((1, 2, 3), 0)
STACKED, STACKED_INPUTS_FIRST = MatrixAxes(2, 1), MatrixAxes(1, 2)
DECODER = {"*embed_tokens*": "embedding", "lm_head.weight": "head"}
VIT = {"*cls_token": "embedding", "*position_embeddings": "embedding", "classifier.*": "head"}

# The class, its configuration, and by the first pattern that fits, what each weight of two or more
# axes is. The default is a matrix of `nn.Linear`.
MODELS = {
    "GPT2LMHeadModel": (GPT2, {"*.w[tp]e.*": "embedding", "*": CONV1D}),
    "GPT2Model": (GPT2, {"w[tp]e.*": "embedding", "*": CONV1D}),
    "LlamaForCausalLM": (SIZES, DECODER),
    "LlamaModel": (SIZES, DECODER),
    "BertForPreTraining": (SIZES, {"*.embeddings.*": "embedding", "*seq_relationship*": "head"}),
    "BertForSequenceClassification": (SIZES, {"*.embeddings.*": "embedding", "classif*": "head"}),
    "BertModel": (SIZES, {"embeddings.*": "embedding"}),
    "MixtralForCausalLM": (EXPERTS, {**DECODER, "*.experts.*": STACKED}),
    "GptOssForCausalLM": (
        EXPERTS,
        {**DECODER, "*bias": "vector", "*.experts.*": STACKED_INPUTS_FIRST},
    ),
    "Llama4ForCausalLM": (
        {**EXPERTS, "intermediate_size_mlp": 20},
        {**DECODER, "*.experts.*": STACKED_INPUTS_FIRST},
    ),
    "ViTForImageClassification": (
        {**SIZES, "image_size": 8, "patch_size": 4},
        {**VIT, "*patch_embeddings*": FILTERS},
    ),
    "ResNetForImageClassification": (
        {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
        {"classifier.*": "head", "*": FILTERS},
    ),
}


def pretrained_kind(name):
    cls = getattr(pytest.importorskip("transformers"), name)
    torch.manual_seed(0)
    return cls(cls.config_class(**MODELS.get(name, (GPT2,))[0]))


def check(model, wanted):
    roles, layout = fo.roles(model), matrix_layout(model)
    assert list(roles) == list(layout) == [name for name, _ in model.named_parameters()]
    for name, p in model.named_parameters():
        fits = [x for pattern, x in wanted.items() if fnmatch.fnmatchcase(name, pattern)]
        kind = "vector" if p.ndim < 2 else [*fits, LINEAR][0]
        assert (roles[name], layout[name]) == (
            (kind, None) if isinstance(kind, str) else ("matrix", kind)
        ), name


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_hugging_faces_models(name):
    model = pretrained_kind(name)
    check(model, MODELS[name][1])
    params = dict(model.named_parameters())
    tx = fo.contrib.normuon(0.1, matrix_layout(model))
    with torch.no_grad():
        updates, _ = tx.update(fo.tree.map(torch.randn_like, params), tx.init(params), params)
    for key in [key for key, role in fo.roles(model).items() if role == "matrix"]:
        assert updates[key].square().mean().sqrt().item() == pytest.approx(0.02, rel=1e-3)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "GPT2ForSequenceClassification"])
def test_adapters_have_the_roles_of_their_layers(name):
    peft = pytest.importorskip("peft")
    is_tied = name == "GPT2LMHeadModel"
    config = peft.LoraConfig(
        r=2,
        task_type="CAUSAL_LM" if is_tied else "SEQ_CLS",
        target_modules=["c_attn", "wte", *["lm_head"] * is_tied],
    )
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(pretrained_kind(name), config)
    wanted = {"*.w[tp]e.*": "embedding", "*.lm_head.*": "head", "*.score.*": "head"}
    check(model, {**wanted, "*.lora_*": LINEAR, "*": CONV1D})
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    factors = fo.tree.get(soap(0.1, matrix_layout(model)).init(trained), "factors")
    assert sum(isinstance(x, list) for x in factors.values()) == 4


def named(**modules):
    return nn.ModuleDict(modules)


def test_torchs_own_layers():
    check(gpt.GPT(11, 8, 2), {"tokens.*": "embedding", "positions.*": "embedding"})
    check(nn.TransformerEncoderLayer(8, 2, 12), {})
    check(nn.Sequential(nn.Linear(3, 1), nn.ReLU(), nn.Linear(1, 2)), {"2.*": "head"})
    check(named(head=nn.Linear(4, 2), fc=nn.Linear(3, 4), rnn=nn.GRU(4, 4)), {"head.*": "head"})
    classifier = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    check(
        named(classifier=classifier, norm=nn.LayerNorm((2, 3))), {"*.1.*": "head", "n*": "vector"}
    )
    check(named(body=nn.Conv2d(3, 4, 1), head=nn.Conv2d(4, 2, 1)), {"head.*": "head", "*": FILTERS})
    check(named(output=nn.Linear(4, 9), norm=nn.LayerNorm(4)), {"output.*": "head"})
    check(named(pre_classifier=nn.Linear(4, 4), classifier=nn.Linear(4, 2)), {"class*": "head"})
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2))
    wanted = {"up.*": MatrixAxes((0, 2, 3), 1), "*0": "vector", "*1": MatrixAxes((1, 2), 0)}
    check(named(up=nn.ConvTranspose2d(3, 4, 2), normed=normed), wanted)
    bare = {"pos_embed": (1, 5, 4), "gamma": (1, 4, 1, 1), "w1": (3, 6, 4)}
    own = nn.Module()
    for name, shape in bare.items():
        own.register_parameter(name, nn.Parameter(torch.ones(shape)))
    check(own, {"pos_embed": "embedding", "gamma": "vector", "w1": STACKED})


def test_a_head_that_comes_before_its_embedding_is_an_embedding():
    model = named(head=nn.Linear(4, 9, bias=False), tokens=nn.Embedding(9, 4))
    model.tokens.weight = model.head.weight
    assert fo.roles(model) == {"head.weight": "embedding"}


def test_gpt2s_transposed_matrices_step_as_linear_ones_would():
    model = pretrained_kind("GPT2LMHeadModel").double()
    layout = matrix_layout(model, split={"*.c_attn.weight": 3})
    params = dict(model.named_parameters())
    grads = fo.tree.map(torch.randn_like, params)

    def update(numbers, params, grads):
        tx = fo.contrib.muon(1.0, muon_weight_dimension_numbers=numbers)
        return tx.update(grads, tx.init(params), params)[0]

    found = update(layout, params, grads)
    for name, blocks in (("mlp.c_fc", 1), ("mlp.c_proj", 1), ("attn.c_attn", 3)):
        parts = list(grads[key := f"transformer.h.1.{name}.weight"].T.chunk(blocks))
        assert_close(found[key], torch.cat(update(None, parts, parts)).T)


@pytest.mark.slow
def test_a_layout_fits_the_model_once_it_is_wrapped_and_the_reverse():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = gpt.GPT(11, 8, 2)
    inner = copy.deepcopy(model)
    inner.blocks[1] = checkpoint_wrapper(inner.blocks[1])
    wrapped, split = torch.compile(nn.DataParallel(inner)), {"blocks.?.qkv.weight": 3}
    assert list(fo.roles(wrapped).values()) == list(fo.roles(model).values())
    found = []
    for source, target in ((model, model), (model, wrapped), (wrapped, model)):
        tx = pickle.loads(pickle.dumps(fo.contrib.normuon(0.1, matrix_layout(source, split=split))))
        params = dict(target.named_parameters())
        found.append(list(tx.update(params, tx.init(params), params)[0].values()))
    assert_close(found[1:], [found[0]] * 2)


def test_roles_label_a_partition_and_a_layout_passes_through_masks_and_groups():
    model = gpt.GPT(11, 8, 1)
    params, layout = dict(model.named_parameters()), matrix_layout(model)
    stages = dict.fromkeys(["embedding", "vector"], fo.adam(0.1)) | {"matrix": soap(0.1, layout)}
    assert fo.tree.get(fo.partition(stages, fo.roles(model)).init(params), "bases")
    pairs = list(params.items())
    optimizer = fo.Optimizer(
        [{"params": pairs[:7]}, {"params": pairs[7:]}], soap, lr=0.1, layout=layout, fused=False
    )
    has_bases = [any("bases" in key for key in optimizer.state[p]) for p in params.values()]
    assert has_bases == [axes is not None for axes in layout.values()]


@pytest.mark.full
@pytest.mark.slow
def test_a_compiled_step_takes_a_layout():
    model = nn.Sequential(nn.Conv1d(2, 4, 2), nn.Linear(3, 4, bias=False), nn.Linear(4, 2))
    tx = fo.contrib.normuon(0.1, matrix_layout(model, split={"1.weight": 2}), ns_steps=1)
    params = {name: p.detach() for name, p in model.named_parameters()}
    step = functools.partial(fo.step, tx, params, params, tx.init(params))
    assert_close(torch.compile(lambda: step(), fullgraph=True, backend="eager")(), step())


def test_a_layout_with_no_matrix_fits_a_wrapped_model():
    model = nn.Linear(2, 2)
    assert not fo.tree.size(fo.tree.get(init(matrix_layout(model), torch.compile(model)), "bases"))


def mistyped(layout):
    layout["blocks.0.up.wieght"] = None
    return layout


def init(layout, model):
    return soap(0.1, layout).init(dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: matrix_layout(m, split={"*.qkv.weight": 5}), "'blocks.0.qkv.weight'.*5 blocks"),
        (lambda m: matrix_layout(m, split={"*.out.*": (1, 3)}), "out.weight'.*8 of its inputs"),
        (lambda m: matrix_layout(m, split={"*.up.*": 0}), "'blocks.0.up.weight'.*at least 1"),
        (lambda m: matrix_layout(m, split={"qkv": 3}), "'qkv' in `split` matches no.*qkv.weight"),
        (lambda m: matrix_layout(m, split={"tokens.*": 2}), "matches no hidden matrix"),
        (lambda m: matrix_layout(m, split=3), "Pass a dict"),
        (lambda m: init(mistyped(matrix_layout(m)), m), "'blocks.0.up.wieght', which its model"),
        (lambda m: fo.roles(m.parameters()), "Pass the torch.nn.Module"),
        (lambda m: fo.roles(nn.LazyLinear(2)), "'weight' has no shape yet"),
        (lambda m: init(matrix_layout(m), gpt.GPT(11, 12, 2)), r"down.weight'\] has shape.*made"),
        (lambda m: init(matrix_layout(m), gpt.GPT(11, 8, 3)), r"'blocks.2.*not in the layout"),
        (lambda m: init(matrix_layout(m), gpt.GPT(11, 8, 1)), "has 'blocks.1.qkv.weight', but"),
        (
            lambda m: fo.Optimizer(
                gpt.GPT(11, 8, 2).parameters(), soap, lr=0.1, layout=matrix_layout(m)
            ),
            "with their names",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(gpt.GPT(11, 8, 2))


def test_each_of_a_list_of_heads_is_one():
    model = nn.ModuleDict(
        {"lm_heads": nn.ModuleList([nn.Linear(4, 9, bias=False) for _ in range(3)])}
    )
    assert set(fo.roles(model).values()) == {"head"}


def test_a_head_that_is_neither_named_nor_last_is_known_by_the_vocabulary():
    layers = {"proj_out": nn.Linear(4, 9), "table": nn.Embedding(9, 4), "mix": nn.Linear(4, 4)}
    found = fo.roles(nn.ModuleDict(layers | {"norm": nn.LayerNorm(4)}))
    assert (found["proj_out.weight"], found["mix.weight"]) == ("head", "matrix")
