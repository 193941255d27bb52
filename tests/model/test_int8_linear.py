"""`Int8Linear` approximates `nn.Linear`, also for outliers and for sums that could saturate."""

import pytest
import torch
from torch import nn

from prefsmith.model.int8_linear import InputQuantizer, Int8Linear


def quantize_layers(linears, sample):
    layers = list(map(Int8Linear, linears))
    quantizer = InputQuantizer(layers, sample.mean(0), sample.var(0))
    for layer in layers:
        layer.quantize_weight(quantizer)
    return layers


@torch.no_grad()
def compute_row_errors(layer, linear, states):
    expected = linear(states)
    return (layer(states) - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize(("in_features", "out_features"), [(256, 96), (72, 33), (10, 64)])
def test_each_token_is_accurate_whatever_its_size_and_batch(in_features, out_features):
    torch.manual_seed(0)
    linear = nn.Linear(in_features, out_features)
    (layer,) = quantize_layers([linear], torch.randn(400, in_features))
    states = torch.randn(3, 7, in_features) * torch.logspace(-1, 5, 7)[:, None]
    states[0, 0] = 0
    assert compute_row_errors(layer, linear, states).max() < 0.025
    torch.testing.assert_close(layer(states[1, 2:3]), layer(states)[1, 2:3])


@pytest.mark.parametrize("outlier", ["scale", "offset", "spike"])
def test_outlier_channels_do_not_cost_the_other_channels_their_resolution(outlier):
    torch.manual_seed(0)
    linear = nn.Linear(256, 64, bias=False)
    linear.weight.data[:, 5] /= 100
    sample, states = torch.randn(2, 400, 256)
    for rows in (sample, states):
        rows[:, 5] = {"scale": 100 * rows[:, 5], "offset": 100 + rows[:, 5], "spike": rows[:, 5]}[outlier]
    if outlier == "spike":  # In a channel that is ordinary in the sample.
        states[:, 9] = 30
    (layer,) = quantize_layers([linear], sample)
    assert compute_row_errors(layer, linear, states).mean() < 0.014


@pytest.mark.parametrize("token_count", [1, 5, 300])
def test_largest_products_do_not_saturate(token_count):
    # The rotation turns the first channel of a block into 16 equal values, which are all quantized to 127.
    linear = nn.Linear(64, 48, bias=False)
    linear.weight.data[:] = states = (torch.arange(64) % 16 == 0).float()
    (layer,) = quantize_layers([linear], torch.cat([torch.eye(64), -torch.eye(64)]))
    assert compute_row_errors(layer, linear, states.repeat(token_count, 1)).max() < 0.01


def test_shared_input_is_quantized_once_and_never_reused_later(monkeypatch):
    torch.manual_seed(0)
    linears = [nn.Linear(32, 32) for _ in range(3)]
    layers = quantize_layers(linears, torch.randn(100, 32))
    compute_integers, calls = InputQuantizer._compute_integers, []
    monkeypatch.setattr(
        InputQuantizer, "_compute_integers", lambda *args: calls.append(1) or compute_integers(*args)
    )
    states = torch.empty(4, 32)
    for pass_count in (1, 2):
        states.normal_()
        for layer, linear in zip(layers, linears, strict=True):
            assert compute_row_errors(layer, linear, states).max() < 0.03
        assert len(calls) == pass_count


def test_input_that_is_not_finite_gives_an_output_that_is_not_finite():
    (layer,) = quantize_layers([nn.Linear(32, 8)], torch.randn(100, 32))
    states = torch.ones(3, 32)
    states[:2, 0] = torch.tensor([torch.nan, torch.inf])
    assert layer(states).isfinite().any(1).tolist() == [False, False, True]
