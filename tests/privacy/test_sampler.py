import pickle

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from funcopt.privacy import PoissonSampler


def test_each_example_is_an_independent_coin():
    steps, rate = 4000, 0.25
    present = torch.zeros(steps, 12)
    for row, batch in zip(present, PoissonSampler(12, rate, steps, key=0), strict=True):
        assert len(set(batch)) == len(batch)
        row[batch] = 1
    assert (present.mean(0) - rate).abs().max() < 0.03
    beside_the_last_step = torch.cat([present[1:], present[:-1]], 1)
    assert (beside_the_last_step.T.corrcoef() - torch.eye(24)).abs().max() < 0.07
    assert present.sum(1).var().item() == pytest.approx(12 * rate * (1 - rate), rel=0.1)


def test_length_and_a_rate_of_one():
    assert len(PoissonSampler(1000, 0.01)) == len(list(PoissonSampler(1000, 0.01))) == 100
    assert list(PoissonSampler(["a", "b", "c"], 1.0)) == [[0, 1, 2]]


def test_no_batch_repeats_across_passes_samplers_or_a_resume():
    sampler = PoissonSampler(200, 0.5, 3, key=1)
    first, second = list(sampler), list(sampler)
    assert len({tuple(batch) for batch in first + second}) == 6
    assert list(PoissonSampler(200, 0.5, 4, key=1, start=2)) == (first + second)[2:]
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)
    unkeyed = []
    for _ in range(2):
        torch.manual_seed(0)
        unkeyed.append(list(PoissonSampler(200, 0.5)))
    assert unkeyed[0] != unkeyed[1]


def test_a_data_loader_gives_empty_batches_their_shape():
    data = [{"x": torch.ones(2, 3), "y": i, "name": f"row {i}"} for i in range(4)]
    sampler = PoissonSampler(data, 0.2, 20, key=0)
    collate = pickle.loads(pickle.dumps(sampler.collate_fn(data)))
    batches = list(DataLoader(data, batch_sampler=sampler, collate_fn=collate))
    assert [b["y"].tolist() for b in batches] == list(PoissonSampler(4, 0.2, 20, key=0))
    empty = next(b for b in batches if not len(b["y"]))
    assert (empty["x"].shape, empty["y"].dtype, empty["name"]) == ((0, 2, 3), torch.long, [])


def test_a_tensor_dataset_needs_no_collation():
    data, sampler = TensorDataset(torch.ones(4, 3)), PoissonSampler(4, 0.2, 20, key=0)
    shapes = {x.shape for (x,) in DataLoader(data, sampler=sampler, batch_size=None)}
    assert {(0, 3), (1, 3)} <= shapes
