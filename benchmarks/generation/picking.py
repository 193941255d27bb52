"""Measure accuracy against the number of labels, for pairs that are selected from lists of responses.

The recorded scores are the annotator, and a tie costs a label. Each rule starts from the same round 0 sample.
Accuracy is a linear head's, on every pair without a tie of held-out prompts. Its penalty is the mode of
`curate`'s prior. The rules were chosen on the first half of the prompts, which --development uses alone.
"""

import argparse
import random
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

import prefsmith
from benchmarks.common import FEATURE_CACHE, print_table
from benchmarks.generation.data import DATASET_NAMES, SMALL_MODEL, read_recorded_responses
from prefsmith.core.pair import Pair
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.labelling.acquisition import select_informative_pairs
from prefsmith.curation.labelling.queue_order import order_for_seed_sample, shuffle_by_hash
from prefsmith.curation.labelling.response_lists import ResponseCounts, SelectionQuota
from prefsmith.curation.trainers import HeadTrainer
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.examples import tokenize_pairs
from prefsmith.training.linear_head import fit_head
from prefsmith.workspace.label_store import LabelStore
from prefsmith.workspace.votes import TIE, Label

LABEL_COUNTS = (50, 100, 200, 400)
RULES = ("random", "best against worst", "informative, as for pairs", "informative")
FOLD_COUNT, BOOTSTRAP_COUNT = 5, 2000


class ListSimulation:
    """All pairs of one data set's lists, with their features and recorded labels."""

    def __init__(self, pool_directory, name, model_loader):
        self.responses_by_prompt = read_recorded_responses(pool_directory, name)
        pairs, sign_by_id = [], {}
        for index, (prompt, responses) in enumerate(self.responses_by_prompt.items()):
            for first, second in combinations(responses, 2):
                sides = ([{"role": "assistant", "content": response.text}] for response in (first, second))
                pairs.append(Pair([{"role": "user", "content": prompt}], *sides, list_id=str(index)))
                sign_by_id[pairs[-1].id] = np.sign(first.score - second.score)
        examples = tokenize_pairs(pairs, model_loader.renderer)
        trainer = HeadTrainer(model_loader, CurateSettings(tune="head"), FEATURE_CACHE)
        self.filter_features = trainer.get_filter_features(examples)
        self.exit_features = trainer.get_exit_features(examples)[:, -1]
        self.examples = [
            example.with_label(replace(example.pair, status="unlabelled")) for example in examples
        ]
        self.pairs = [example.pair for example in self.examples]
        self.index_by_id = {pair.id: index for index, pair in enumerate(self.pairs)}
        self.prompt_indices = np.array([int(pair.list_id) for pair in self.pairs])
        self.signs = torch.tensor([sign_by_id[pair.id] for pair in self.pairs], dtype=torch.float32)

    def split_prompts(self, seed, is_development):
        """Return the indices of the pool's prompts and of the test prompts."""
        prompt_count = len(self.responses_by_prompt)
        half = prompt_count // 2
        if is_development:
            test_indices = random.Random(seed).sample(range(half), half * 3 // 10)
        else:
            test_indices = random.Random(seed).sample(range(half, prompt_count), half * 3 // 4)
        return np.setdiff1d(range(half if is_development else prompt_count), test_indices), test_indices

    def remove_ties(self, indices):
        return indices[self.signs.numpy()[indices] != 0]

    def fit_weights(self, features, labelled):
        labelled = self.remove_ties(labelled)
        targets = torch.tensor([[0.0, 1.0]]).expand(len(labelled), 2)
        penalty = features.shape[1] / len(labelled)
        oriented = features[labelled] * self.signs[labelled, None]
        return fit_head(oriented, targets, torch.ones(len(labelled)), penalty, None)

    def count_correct(self, labelled, test_prompts):
        """Return the numbers of correct pairs and of test pairs, for each prompt: [2, prompts]."""
        test = self.remove_ties(np.flatnonzero(np.isin(self.prompt_indices, test_prompts)))
        differences = self.exit_features[test] @ self.fit_weights(self.exit_features, labelled)
        is_correct = (differences * self.signs[test] > 0).numpy()
        prompt_count = len(self.responses_by_prompt)
        return [
            np.bincount(self.prompt_indices[test], weights, prompt_count) for weights in (is_correct, None)
        ]

    def predict_out_of_fold(self, labelled):
        folds, differences = self.prompt_indices % FOLD_COUNT, torch.empty(len(self.pairs))
        for fold in range(FOLD_COUNT):
            weights = self.fit_weights(self.filter_features, labelled[folds[labelled] != fold])
            differences[folds == fold] = (self.filter_features @ weights)[folds == fold]
        return differences.numpy()

    def select_indices(self, rule, labelled, candidates, count):
        """Return `count` of `candidates`, which are in random order."""
        if rule == "random":
            return candidates[:count]
        differences = self.predict_out_of_fold(labelled)
        if rule == "best against worst":
            by_gap = candidates[np.argsort(-np.abs(differences[candidates]))]
            prompts = self.prompt_indices[by_gap]
            return by_gap[np.sort(np.unique(prompts, return_index=True)[1])][:count]
        gold, quota = self.remove_ties(labelled), None
        if rule == "informative":
            counts = ResponseCounts.from_pairs(self.pairs[index] for index in labelled)
            candidates = np.array([index for index in candidates if counts.is_selectable(self.pairs[index])])
            quota = SelectionQuota.from_pairs([self.pairs[index] for index in (*gold, *candidates)], counts)
        rows = np.r_[gold, candidates]
        features = self.filter_features[rows].numpy()
        features[: len(gold)] *= self.signs[gold, None].numpy()
        label_weights = (np.arange(len(rows)) < len(gold)).astype(float)
        return rows[select_informative_pairs(features, differences[rows], label_weights, count, quota)]

    def measure_learning_curve(self, rule, seed, is_development):
        """Return `count_correct` at each label count, and the fraction of ties after round 0."""
        pool_prompts, test_prompts = self.split_prompts(seed, is_development)
        pool = [self.examples[index] for index in np.flatnonzero(np.isin(self.prompt_indices, pool_prompts))]
        labelled, candidates = (
            np.array([self.index_by_id[example.pair.id] for example in examples])
            for examples in (
                order_for_seed_sample(pool, [], seed)[: LABEL_COUNTS[0]],
                shuffle_by_hash(pool, "candidate", seed),
            )
        )
        curve = [self.count_correct(labelled, test_prompts)]
        for label_count in (*LABEL_COUNTS[1:], *[2 * LABEL_COUNTS[-1]] * (rule == "random")):
            candidates = candidates[~np.isin(candidates, labelled)]
            selected = self.select_indices(rule, labelled, candidates, label_count - len(labelled))
            labelled = np.r_[labelled, selected]
            curve.append(self.count_correct(labelled, test_prompts))
        return curve, float((self.signs[labelled[LABEL_COUNTS[0] :]] == 0).float().mean())

    def run_curate(self, is_development):
        """Answer the queues of `curate` for seed 0, and return a table row for each round."""
        pool_prompts, test_prompts = self.split_prompts(0, is_development)
        lists = list(self.responses_by_prompt.items())
        rows = [
            {"prompt": lists[index][0], "responses": [{"content": entry.text} for entry in lists[index][1]]}
            for index in pool_prompts
        ]
        # Without --test, a quarter of round 0 would become the test split. This pair is never scored.
        test = [replace(self.pairs[np.flatnonzero(self.prompt_indices == test_prompts[0])[0]], status=None)]
        labelled, table_rows = np.empty(0, int), []
        with tempfile.TemporaryDirectory() as directory:
            workspace = Path(directory) / "workspace"
            for label_count in LABEL_COUNTS:
                settings = {"tune": "head", "cache": FEATURE_CACHE, "queue_size": label_count - len(labelled)}
                prefsmith.curate(rows, SMALL_MODEL, workspace, test=test, **settings)
                with LabelStore.open(workspace) as store:
                    queued = [self.index_by_id[pair_id] for pair_id in store.list_pending_ids()]
                    store.record_labels(map(self.build_label, queued))
                labelled = np.r_[labelled, queued]
                correct_counts, test_counts = self.count_correct(labelled, test_prompts)
                table_rows.append(
                    [
                        len(labelled),
                        f"{100 * correct_counts.sum() / test_counts.sum():.1f}",
                        f"{100 * (self.signs[queued] == 0).float().mean():.0f}",
                        max(Counter(self.prompt_indices[queued]).values()),
                    ]
                )
        return table_rows

    def build_label(self, index):
        pair, sign = self.pairs[index], int(self.signs[index])
        return Label(
            pair.id, pair.hashes[1 if sign > 0 else 2] if sign else TIE, "gold", "recorded", "informative"
        )


def compute_accuracies(counts):
    """Return the accuracies of `counts` [seeds, 2, prompts], first as they are and then bootstrapped.

    Both seeds and prompts are resampled, and identically in every call, so that differences are paired.
    """
    rng = np.random.default_rng(0)
    seed_weights, prompt_weights = (
        np.vstack([np.ones(size), rng.multinomial(size, np.full(size, 1 / size), BOOTSTRAP_COUNT)])
        for size in (counts.shape[0], counts.shape[2])
    )
    correct, total = (((seed_weights @ counts[:, part]) * prompt_weights).sum(1) for part in (0, 1))
    return 100 * correct / total


def format_difference(differences):
    low, high = np.percentile(differences[1:], [2.5, 97.5])
    return f"{differences[0]:+.1f} ({low:+.1f} to {high:+.1f})"


def print_results(simulation, options):
    accuracies, table_rows = {}, []
    for rule in RULES:
        runs = (
            simulation.measure_learning_curve(rule, seed, options.development)
            for seed in range(options.seeds)
        )
        curves, tie_fractions = zip(*runs, strict=True)
        accuracies[rule] = np.array(list(map(compute_accuracies, np.array(curves).swapaxes(0, 1))))
        cells = [f"{accuracy:.1f}" for accuracy in accuracies[rule][:, 0]]
        rule_accuracies = accuracies[rule][1 : len(LABEL_COUNTS)]
        gains = [
            format_difference((rule_accuracies - baseline).mean(0))
            for baseline in (accuracies["random"][1:-1], accuracies["random"][2:])
        ]
        padding = [""] * (rule != "random")
        table_rows.append([rule, *cells, *padding, f"{100 * np.mean(tie_fractions):.0f}", *gains])
    header = ["Rule", *LABEL_COUNTS, 2 * LABEL_COUNTS[-1], "Ties (%)"]
    print_table([*header, "Against random", "Against random with twice the labels"], table_rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool_directory", type=Path)
    parser.add_argument("--data", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--development", action="store_true", help="use only the first half of the prompts")
    parser.add_argument("--curate", action="store_true", help="also run seed 0 through `curate` itself")
    options = parser.parse_args()
    model_loader = PretrainedModelLoader(SMALL_MODEL, CurateSettings(tune="head"))
    for name in options.data:
        simulation = ListSimulation(options.pool_directory, name, model_loader)
        print(f"{name}; {options.seeds} seeds; differences are means over {LABEL_COUNTS[1:]} labels\n")
        if options.seeds:
            print_results(simulation, options)
        if options.curate:
            header = ["Labels", "Accuracy", "Ties (%)", "Most pairs of one prompt"]
            print_table(header, simulation.run_curate(options.development))


if __name__ == "__main__":
    main()
