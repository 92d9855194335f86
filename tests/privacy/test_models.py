"""Norms and clipped sums equal a per-example loop's, on unmodified models in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from tests.support.privacy import (
    MODES,
    SMALL,
    check,
    next_token_loss,
    output_loss,
    randn,
    tokens,
    trainable,
)


def test_mlp():
    model = nn.Sequential(nn.Linear(6, 9), nn.ReLU(inplace=True), nn.Linear(9, 3)).double()

    def loss(params, batch):
        return F.cross_entropy(functional_call(model, params, batch["x"]), batch["y"])

    told = check(loss, trainable(model), {"x": randn(7, 6), "y": torch.arange(7) % 3}, MODES)
    assert "0.weight: ghost (linear)" in told["auto"] and "0.bias: per example" in told["auto"]
    assert "0.weight: per example" in told["vmap"] and "0.weight: loop" in told["loop"]


def test_cnn_with_group_norm():
    model = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(64, 3)),
    ).double()
    told = check(output_loss(model), trainable(model), randn(5, 2, 8, 8))
    assert "0.weight: per example (convolution)" in told["auto"]
    assert "4.weight: ghost (convolution)" in told["auto"]
    assert "0.weight: ghost (convolution)" in told["ghost"]


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(2, 3, 3, stride=2, padding=2, dilation=2), (2, 9)),
    "conv-same-even": (lambda: nn.Conv2d(2, 3, (2, 4), padding="same", dilation=(3, 1)), (2, 5, 6)),
    "conv-valid": (lambda: nn.Conv2d(2, 3, 2, (2, 3), padding="valid", bias=False), (2, 7, 6)),
    "conv-reflect": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 4, 4)),
    "conv-grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (4, 5, 5)),
    "conv-one-position": (lambda: nn.Conv2d(2, 3, 3), (2, 3, 3)),
    "conv-unbatched": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(2, 3, 2)), (2, 4, 4)),
    "conv-frames": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(2, 3, 2)), (3, 2, 4, 4)),
    "conv3d": (lambda: nn.Conv3d(2, 3, (1, 2, 3), padding=(0, 1, 2)), (2, 3, 3, 4)),
    "conv-transposed": (lambda: nn.ConvTranspose2d(2, 3, 3, stride=2), (2, 3, 3)),
    "weight-norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (2, 4)),
    "norms": (lambda: nn.Sequential(nn.LayerNorm(4), nn.PReLU(3), nn.RMSNorm(4)), (3, 4)),
    "instance-norm": (lambda: nn.InstanceNorm1d(3, affine=True), (3, 4)),
    "batch-norm-eval": (lambda: nn.BatchNorm1d(3).eval(), (3, 4)),
    "lstm": (lambda: nn.LSTM(4, 12, batch_first=True), (3, 4)),
    "lstm-deep": (lambda: nn.LSTM(4, 5, 2, True, True, bidirectional=True, proj_size=3), (3, 4)),
    "gru": (lambda: nn.GRU(4, 5, 2, bias=False, bidirectional=True), (3, 4)),
    "rnn-tanh": (lambda: nn.RNN(4, 5, batch_first=True), (3, 4)),
    "rnn-relu": (lambda: nn.RNN(4, 5, nonlinearity="relu", batch_first=True), (3, 4)),
    "lstm-cell": (lambda: nn.LSTMCell(4, 5), (4,)),
    "gru-cell": (lambda: nn.GRUCell(4, 5, bias=False), (4,)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:There is a performance drop")
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    build, shape = LAYERS[name]
    model = build().double()
    check(output_loss(model), trainable(model), randn(4, *shape))


def test_lstm_weights_are_ghosts():
    model = nn.LSTM(8, 12, batch_first=True).double()
    told = check(output_loss(model), trainable(model), randn(4, 3, 8), ["auto"])
    assert "weight_hh_l0: ghost (linear, used 3 times)" in told["auto"]


@pytest.mark.parametrize("training", [True, False])
def test_transformer_encoder_layer(training):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    layer.double().train(training)
    padding = torch.arange(5) >= torch.tensor([5, 3, 4, 2])[:, None]
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)

    def loss(params, batch):
        return functional_call(layer, params, (batch[0], causal, batch[1])).sin().sum()

    told = check(loss, trainable(layer), (randn(4, 5, 16), padding))
    assert "in_proj_weight: ghost" in told["auto"] and "out_proj.weight: ghost" in told["auto"]


def test_transformer_decoder_layer():
    layer = nn.TransformerDecoderLayer(8, 2, 12, dropout=0, batch_first=True).double()
    check(output_loss(layer), trainable(layer), (randn(3, 4, 8), randn(3, 5, 8)))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gpt2_with_tied_weights(attention, padded):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(**SMALL, n_positions=8, attn_implementation=attention)
    model = GPT2LMHeadModel(config).double().eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    told = check(next_token_loss(model), trainable(model), tokens(padded))
    assert "wte.weight: ghost (embedding and linear, used 2 times)" in told["auto"]
    assert "c_attn.weight: ghost (linear)" in told["auto"]


@pytest.mark.parametrize("padded", [False, True])
def test_llama(padded):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SMALL, intermediate_size=40, num_key_value_heads=2, pad_token_id=7)
    model = LlamaForCausalLM(config).double()
    told = check(next_token_loss(model), trainable(model), tokens(padded))
    assert "q_proj.weight: ghost (linear)" in told["auto"]


def test_bert_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    base = BertForSequenceClassification(BertConfig(**SMALL, intermediate_size=40))
    lora = LoraConfig(task_type="SEQ_CLS", r=4, init_lora_weights=False)
    model = get_peft_model(base, lora).double().eval()
    batch = {**tokens(padded=True), "labels": torch.tensor([0, 1, 1, 0])}

    def loss(params, example):
        return functional_call(model, params, (), example).loss

    told = check(loss, trainable(model), batch)
    assert "lora_A.default.weight: ghost (linear)" in told["ghost"]

    model.train()  # Dropout comes before the model's check of its attention mask.
    from funcopt.privacy import clipped_grad

    grad_fn = clipped_grad(loss)
    grad_fn(trainable(model), batch)
    assert "passes: 2." in grad_fn.explain()
