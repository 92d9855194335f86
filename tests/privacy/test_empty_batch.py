"""An empty batch has the type that `collate` gives, and nothing of any example."""

import dataclasses
import pickle
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from funcopt.privacy import PoissonSampler, clipped_grad

DATA = [{"x": torch.full((3,), 7.0 + i), "name": f"secret {i}", "id": 77 + i} for i in range(5)]
Pair = namedtuple("Pair", "x rest")


@dataclasses.dataclass
class Plain:
    x: object
    rest: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    rest: object


class Slotted:
    __slots__ = ("__hidden", "rest", "x")

    def __init__(self, x, rest):
        self.x, self.rest, self.__hidden = x, rest, x + 1


class Columns(Mapping):
    def __init__(self, **columns):
        self._columns = columns

    def __getitem__(self, key):
        return self._columns[key]

    def __iter__(self):
        return iter(self._columns)

    def __len__(self):
        return len(self._columns)


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def encoding(**fields):
    from transformers import BatchEncoding

    return BatchEncoding(fields)


def model_output(x, rest):
    from transformers.utils import ModelOutput

    return ModelOutput(x=x, rest=rest)


KINDS = [
    *(Plain, Frozen, Slotted, Pair, SimpleNamespace, dict, OrderedDict, UserDict, Columns, Dotted),
    *(encoding, model_output),
    lambda **fields: MappingProxyType(fields),
    lambda **fields: defaultdict(list, fields),
]


def field(batch, name):
    return batch[name] if isinstance(batch, Mapping) else getattr(batch, name)


def stacked(examples):
    return torch.stack([example["x"] for example in examples])


def empty(collate, data=DATA):
    return PoissonSampler.collate_fn(data, collate)([])


@pytest.mark.parametrize("kind", KINDS)
def test_the_type_is_kept_and_clipped_grad_takes_it(kind):
    def collate(examples):
        return kind(x=stacked(examples), rest=[Frozen(stacked(examples), None)])

    def loss(params, batch):
        return (params * field(batch, "x") + field(batch, "rest")[0].x).sum()

    batch, grad_fn = empty(collate), clipped_grad(loss, 100.0)
    assert type(batch) is type(collate(DATA))
    for x in (field(batch, "x"), field(batch, "rest")[0].x):
        assert x.shape == (0, 3) and x.untyped_storage().nbytes() == 0
    assert_close(grad_fn(torch.ones(3), batch)[0], torch.zeros(3))
    assert_close(grad_fn(torch.ones(3), collate(DATA))[0], stacked(DATA).sum(0))


def everything(examples):
    ids = [example["id"] for example in examples]
    return {
        "x": stacked(examples),
        "time_first": stacked(examples).T,
        "ragged": [example["x"] for example in examples],
        "array": np.array([ids, ids]).T,
        "names": tuple(example["name"] for example in examples),
        "ids": ids,
        "rows": examples,
        "by_name": {example["name"]: example["id"] for example in examples},
        "seen": set(ids),
        "count": len(examples),
        "largest": max(ids),
        "mean": stacked(examples).mean(),
        "text": " ".join(example["name"] for example in examples),
        "settings": (-100, "train", None, torch.float16),
    }


def test_columns_are_emptied_constants_kept_and_other_values_blanked():
    batch = empty(everything)
    assert b"secret" not in pickle.dumps(batch)
    assert_close(clipped_grad(lambda w, batch: w.sum())(torch.ones(2), batch)[0], torch.zeros(2))
    shapes = [tuple(batch.pop(name).shape) for name in ("x", "time_first", "array")]
    assert shapes == [(0, 3), (3, 0), (0, 2)]
    assert batch == {
        **{"ragged": [], "names": (), "ids": [], "rows": [], "by_name": {}, "seen": set()},
        **{"count": 0, "largest": 0, "mean": 0, "text": ""},
        "settings": (-100, "train", None, torch.float16),
    }


def test_one_example_cannot_vouch_for_a_constant():
    assert empty(everything, DATA[:1])["largest"] == 0


def test_a_fast_tokenizers_encodings_are_dropped():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BatchEncoding, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "secret": 1}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    batch = empty(lambda rows: tokenizer([row["name"] for row in rows], return_tensors="pt"))
    assert type(batch) is BatchEncoding and batch.to("cpu").input_ids.shape == (0, 2)
    assert batch.encodings == []


def test_a_number_in_a_batch_with_examples_is_refused():
    """It may have come from all of them, as a count does."""
    with pytest.raises(TypeError, match=r"batch\['rest'\] is a int.*capture"):
        clipped_grad(lambda w, batch: w.sum())(torch.ones(3), Plain(stacked(DATA), len(DATA)))
