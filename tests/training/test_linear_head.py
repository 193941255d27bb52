"""Fitting linear heads and selecting their hyperparameters."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from prefsmith.training import feature_store
from prefsmith.training.feature_store import StoredFeatures
from prefsmith.training.linear_head import LinearProblem, ValidationSplit, fit_head, select_hyperparameters


def generate_feature_differences(pair_count, feature_count, seed=0):
    """Return correlated feature differences of very different scales, labelled by a Bradley-Terry model."""
    generator = torch.Generator().manual_seed(seed)
    latents = torch.randn(pair_count, feature_count, generator=generator)
    first_wins = torch.rand(pair_count, generator=generator) < (2 * latents[:, 0]).sigmoid()
    return (
        (latents + latents[:, 1:2])
        * torch.linspace(1, 5, feature_count)
        * torch.where(first_wins, 1, -1)[:, None]
    )


def test_batched_heads_each_match_scipy_optimum():
    feature_differences = generate_feature_differences(300, 12)
    margins = torch.linspace(0, 1, 300)
    weights = torch.rand(300, 3, generator=torch.Generator().manual_seed(1))
    penalties = torch.tensor([10, 0.1, 0.001])
    targets = torch.stack([margins, torch.full([300], 0.9)], dim=1)
    heads = LinearProblem(feature_differences, targets).fit_heads(weights, penalties)
    feature_scales = feature_differences.square().mean(0).sqrt().double().numpy()
    for head, weight, penalty in zip(heads.T, weights.T.double().numpy(), penalties.tolist(), strict=True):

        def compute_loss(coefficients, weight=weight, penalty=penalty):
            logits = feature_differences.numpy() / feature_scales @ coefficients - margins.numpy()
            losses = 0.9 * np.logaddexp(0, -logits) + 0.1 * np.logaddexp(0, logits)
            return np.average(losses, weights=weight) + penalty * coefficients @ coefficients / 2

        assert head.numpy() * feature_scales == pytest.approx(
            minimize(compute_loss, np.zeros(12)).x, abs=0.01
        )


def test_informative_view_is_selected_and_calibrated_to_log_odds():
    signal = generate_feature_differences(3000, 12)
    noise = torch.randn(3000, 12, generator=torch.Generator().manual_seed(2))
    validation_mask = torch.arange(3000) >= 1500
    trial = ValidationSplit((~validation_mask).float(), validation_mask)
    targets = torch.tensor([[0.0, 1.0]] * 3000)
    choice = select_hyperparameters([noise, signal], targets, [[trial]])
    head = LinearProblem(signal, targets).fit_heads(trial.weights[:, None], torch.tensor([choice.penalty]))
    reward_differences = choice.scale * generate_feature_differences(5000, 12, seed=3) @ head
    assert choice.view_index == 1
    accuracy = float((reward_differences > 0).float().mean())
    assert reward_differences.abs().sigmoid().mean() == pytest.approx(accuracy, abs=0.025)


@pytest.mark.parametrize(("pair_count", "has_prior"), [(300, False), (300, True), (10, False)])
def test_fit_on_stored_features_equals_fit_in_memory(tmp_path, monkeypatch, pair_count, has_prior):
    monkeypatch.setattr(feature_store, "_CHUNK_ROW_COUNT", 7)
    features = generate_feature_differences(pair_count, 12)
    generator = torch.Generator().manual_seed(1)
    targets = torch.rand(pair_count, 2, generator=generator) / 2 + torch.tensor([0, 0.5])
    validation_mask = torch.arange(pair_count) % 3 == 0
    weights = torch.rand(pair_count, generator=generator) * ~validation_mask
    prior = 0.1 * torch.randn(12, generator=generator) if has_prior else None

    def select_and_fit(view):
        selected = select_hyperparameters(
            [view], targets, [[ValidationSplit(weights, validation_mask)]], prior
        )
        return selected.penalty, selected.scale * fit_head(view, targets, weights, selected.penalty, prior)

    with StoredFeatures.from_batches(features.split(50), tmp_path) as stored:
        penalty, head = select_and_fit(stored)
    expected_penalty, expected_head = select_and_fit(features)
    assert penalty == expected_penalty
    torch.testing.assert_close(head, expected_head, atol=2e-3 * float(expected_head.abs().max()), rtol=0)
