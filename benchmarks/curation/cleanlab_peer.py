"""cleanlab as a peer for the decisions. It needs `pip install cleanlab`."""

import numpy as np
from scipy.special import expit

from prefsmith.core.logistic_regression import fit_logistic_regression
from prefsmith.curation.decisions.policy import DROP, FLIP, KEEP


def predict_log_odds(run, row_indices):
    """Return cross-fitted log-odds of a head on the pool and gold, combined on gold with any scores."""
    gold = run.splits.gold
    pool = list(run.inputs.example_loader.load_examples(row_indices, run.splits.folds).values())
    examples = [*pool, *gold]
    folds = np.array([example.fold for example in examples])
    reward_differences = np.empty(len(examples))
    for fold in np.unique(folds):
        reward_differences[folds == fold] = run.context.trainers.heads.predict_for_round(
            [example for example in pool if example.fold != fold],
            [example for example in gold if example.fold != fold],
            [example for example in examples if example.fold == fold],
        )
    score_differences = [
        np.r_[scorer.score_pool(row_indices), scorer.score_gold(gold, *run.splits.get_pool_copies(gold))]
        for scorer in run.inputs.external_scorers
    ]
    features = np.column_stack([reward_differences, *score_differences])
    return features[: len(pool)] @ fit_logistic_regression(features[len(pool) :], features.shape[1])


def rank_with_cleanlab(run):
    """Return codes that flip the labels that cleanlab flags, and the decided rows from worst to best."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    is_decided = run.result.decisions.is_decided
    row_indices = np.flatnonzero(is_decided)
    log_odds = predict_log_odds(run, row_indices)
    # cleanlab needs two classes, so the responses are put in a random order.
    labels = np.random.default_rng(0).integers(2, size=len(row_indices))
    second_probabilities = expit(np.where(labels == 1, log_odds, -log_odds))
    probabilities = np.column_stack([1 - second_probabilities, second_probabilities])
    codes = np.full(len(is_decided), DROP)
    codes[row_indices] = np.where(find_label_issues(labels, probabilities, n_jobs=1), FLIP, KEEP)
    return codes, row_indices[np.argsort(get_label_quality_scores(labels, probabilities))]
