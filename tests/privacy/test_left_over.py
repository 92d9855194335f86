"""What one pass stores of an example reaches no other, and what others store is left alone."""

import argparse
import collections
import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from funcopt.privacy import _reach, clipped_grad
from tests.support.privacy import MODES, Layer, Untouched, output_loss, refused, rows, trainable

pytestmark = pytest.mark.filterwarnings("ignore")
every_mode = pytest.mark.parametrize("mode", MODES)
auto_and_loop = pytest.mark.parametrize("mode", ["auto", "loop"])

HOLDERS = {
    "namespace": argparse.Namespace,
    "user-dict": collections.UserDict,
    "function": lambda: lambda: None,
    "tensor": lambda: torch.zeros(1),
    "distribution": lambda: torch.distributions.Normal(0.0, 1.0),
}


def first_mean(holder, read=torch.mul):
    def loss(params, x):
        if not hasattr(holder, "first"):
            holder.first = x.mean()
        return read(params * x, holder.first).sum()

    return loss


@every_mode
@pytest.mark.parametrize("read", [torch.mul, torch.maximum])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_later_pass_may_not_read_it(holder, read, mode):
    grad_fn = clipped_grad(first_mean(HOLDERS[holder](), read), mode=mode, microbatch_size=2)
    with pytest.raises(ValueError, match="the examples share"):
        grad_fn(torch.ones(4), rows())


@every_mode
@pytest.mark.parametrize("holder", HOLDERS)
def test_nor_may_a_later_call(holder, mode):
    loss = first_mean(HOLDERS[holder]())
    clipped_grad(loss, mode=mode)(torch.ones(4), rows(1))
    with pytest.raises(ValueError, match="the examples share"):
        clipped_grad(loss, mode=mode)(torch.ones(4), rows(1))


def first(name, value):
    def act(m, x):
        if getattr(m, name) is None:
            setattr(m, name, value(x))
        return getattr(m, name)

    return act


@every_mode
@pytest.mark.parametrize("name", ["slot", "unsaved"])
def test_a_module_keeps_none_of_it(name, mode):
    model = Layer(first(name, torch.clone))
    model.unsaved = None
    refused(model, rows(), f"{name}.*the examples share", mode=mode, microbatch_size=2)
    with Untouched(model):
        clipped_grad(output_loss(model), mode=mode)(trainable(model), rows(1))


SIZES = {
    "number": lambda x: (x > 5).sum().item(),
    "mask": lambda x: len(x[x > 5]),
    "nonzero": lambda x: len(torch.where(x > 5)[0]),
    "slice": lambda x: len(torch.ones(4)[: (x > 5).sum()]),
    "arange": lambda x: len(torch.arange((x > 5).sum())),
    "repeat": lambda x: len(torch.ones(1).repeat((x > 5).sum())),
}


@auto_and_loop
@pytest.mark.parametrize("size", SIZES)
def test_a_cache_of_a_size_that_an_example_sets(size, mode):
    x = rows()
    x[0] *= 10
    model = Layer(first("unsaved", lambda x: torch.tensor(float(SIZES[size](x)))))
    model.unsaved = None
    refused(model, x, "unsaved", mode=mode)
    model.act = first("unsaved", lambda x: torch.ones(4) * SIZES[size](x))
    grad_fn = clipped_grad(output_loss(model), mode=mode)
    with Untouched(model):
        assert_close(*(grad_fn(trainable(model), part)[1].norms[-2:] for part in (x, x[1:])))


@pytest.mark.slow
@auto_and_loop
def test_a_captured_prefix_cache(mode):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)).eval()
    ids = torch.randint(8, (3, 4))
    with torch.no_grad():
        cache = model(ids[:1, :2], use_cache=True).past_key_values

    def loss(params, x):
        return functional_call(model, params, x, {"labels": x, "past_key_values": cache}).loss

    with pytest.raises(ValueError, match="cache.*the examples share"):
        clipped_grad(loss, mode=mode)(trainable(model), ids)
    assert cache.get_seq_length() == 2


class Trainer:
    def __init__(self, then, data=()):
        self.model, self.then, self.data = nn.Linear(4, 1), then, data
        self.queue, self.stop, self.staging = collections.deque(), False, torch.zeros(3)

    def meanwhile(self):
        pass

    def loss(self, params, x):
        self.last = y = functional_call(self.model, params, x.float()).sum()
        self.meanwhile()
        return self.then(y, x)


ENDINGS = {
    "regroups": lambda y, x: y if x.all() else -y,
    "falls-back": lambda y, x: y * y.item(),
    "raises": lambda y, x: {}["key"],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_what_a_signal_handler_or_a_thread_does_is_kept(ending):
    trainer, item = Trainer(ENDINGS[ending]), []
    trainer.staging.numpy()

    def prefetch():
        item.append(torch.ones(3))
        trainer.queue.append(item[0])
        trainer.staging.add_(1)

    def once():
        yield pool.submit(prefetch).result(), signal.raise_signal(signal.SIGINT)

    events = once()
    trainer.meanwhile = lambda: next(events, None)
    grad_fn, x = clipped_grad(trainer.loss), torch.ones(3, 4).long().triu()
    before = signal.signal(signal.SIGINT, lambda *_: setattr(trainer, "stop", True))
    try:
        outcome = pytest.raises(KeyError) if ending == "raises" else contextlib.nullcontext()
        with ThreadPoolExecutor(1) as pool, outcome:
            grad_fn(trainable(trainer.model), x)
    finally:
        signal.signal(signal.SIGINT, before)
    assert trainer.stop and trainer.staging.all()
    assert len(trainer.queue) == 1 and trainer.queue[0] is item[0]
    assert hasattr(trainer, "last") == (ending != "raises")


@pytest.mark.parametrize("size", [20, 60, 1000])
def test_little_of_a_captured_data_set_is_looked_at(size, monkeypatch):
    data = [{"ids": list(range(size)), "x": torch.ones(1)} for _ in range(size)]
    entries, read = [], _reach._Sequence.read
    monkeypatch.setattr(
        _reach._Sequence, "read", lambda table: entries.append(len(table.holder)) or read(table)
    )
    grad_fn = clipped_grad(lambda params, x: (params * x).sum() * len(data), mode="loop")
    grad_fn(torch.ones(4), rows(32))
    assert sum(entries) <= 500


@every_mode
def test_a_loss_that_stores_its_result_draws_no_more(mode):
    def run(log):
        generator = torch.Generator().manual_seed(0)

        def loss(params, x):
            y = (params * x * torch.rand(4, generator=generator)).sum()
            return y if log is None else log.append(y.detach()) or y

        clipped_grad(loss, mode=mode)(torch.ones(4), rows())
        return generator.get_state()

    assert_close(run([]), run(None))
