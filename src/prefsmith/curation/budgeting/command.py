"""`budget`: evaluate or invert the paper's cost formula, B = cH * gold + cL1 * silver + cL2 * stage 2."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.settings.decisions import BudgetSettings
from prefsmith.curation.budgeting.curves import LearningCurve
from prefsmith.data.results import Result
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.run_state import read_run_state

# The pairs that the paper's retrieval selects per gold pair, with a model whose accuracy is two thirds.
_SILVER_PER_GOLD_PAIR = 5
# The paper curated 26 million of 40 million pairs.
_DEFAULT_YIELD = 0.65


@dataclass(frozen=True)
class Stage:
    """The pair count of one labelling stage, its price per pair and its total cost."""

    pairs: int
    price: float
    cost: float


@dataclass(frozen=True)
class Budget(Result):
    """A labelling plan. `stages` and `cost` exclude the labels that the workspace already has."""

    stages: dict[str, Stage]
    cost: float
    curated_pairs: int
    # Additional gold labels. None without a target, or if the learning curve does not reach the target.
    gold_for_target: int | None
    # The pool size from which a million more pairs gain less than `stop_below` accuracy points.
    stop_at_pairs: int | None
    notes: list[str]


def budget(workspace: StrPath | None = None, **settings: Any) -> Budget:
    """Compute the cost of given pair counts, or allocate a `total` to gold, silver and stage 2, in order.

    Args:
        workspace: A `curate` workspace, whose learning curves, pool size and yield inform the plan.
        **settings: Fields of `prefsmith.settings.BudgetSettings`.

    Returns:
        The pair count and cost of each stage, the expected number of curated pairs, and advice in `notes`.

    Raises:
        PrefsmithError: There is no total, pair count or workspace; `target` is given without a learning
            curve; or `total` does not cover the required gold and silver pairs.
    """
    options = BudgetSettings.from_values(settings)
    given_counts = options.gold_pairs, options.silver_pairs, options.pool_pairs
    state: dict[str, Any] = {}
    results: dict[str, Any] = {}
    notes: list[str] = []
    gold_for_target = stop_at_pairs = None
    if workspace:
        state, results = read_run_state(Workspace.open_existing(Path(workspace).expanduser()).path)
        gold_for_target = _estimate_gold_for_target(state, results, options, notes)
        stop_at_pairs = _find_stopping_point(results, options, notes)
    elif options.target:
        raise PrefsmithError("--target needs a workspace's learning curve. Name the workspace.")
    elif not options.total and all(count is None for count in given_counts):
        raise PrefsmithError(
            "Give --total to allocate a budget; --gold-pairs, --silver-pairs or --pool-pairs to compute "
            "a cost; or a workspace."
        )

    requested_gold_count = gold_for_target if options.gold_pairs is None else options.gold_pairs
    if options.total:
        gold_count, silver_count, stage_two_count = _allocate_budget(
            options, options.total, requested_gold_count, state.get("pool_pairs"), notes
        )
    else:
        gold_count = requested_gold_count or 0
        silver_count = options.silver_pairs or 0
        stage_two_count = options.pool_pairs or 0
    stages = {
        "gold": _build_stage(gold_count, options.gold_price),
        "silver": _build_stage(silver_count, options.silver_price),
        "stage 2": _build_stage(stage_two_count, options.pool_price),
    }
    cost = round(sum(stage.cost for stage in stages.values()), 2)
    curation_yield = _compute_yield(results["findings"]["sources"].values()) if results else _DEFAULT_YIELD
    curated_count = gold_count + round(curation_yield * (silver_count + stage_two_count))
    return Budget(stages if cost else {}, cost, curated_count, gold_for_target, stop_at_pairs, notes)


def _build_stage(pair_count: int, price: float) -> Stage:
    return Stage(pair_count, price, round(pair_count * price, 2))


def _compute_yield(source_stats: Collection[dict[str, Any]]) -> float:
    """Return the fraction of decided pairs that were kept or flipped. Excluded pairs cost nothing."""
    decided_count = sum(stats["pairs"] for stats in source_stats)
    if not decided_count:
        return _DEFAULT_YIELD
    return sum(stats["kept"] + stats["flipped"] for stats in source_stats) / decided_count


def _count_affordable_pairs(amount: float, price: float) -> int:
    return max(0, math.floor(round(amount / price, 6)))


def _allocate_budget(
    options: BudgetSettings, total: float, gold_count: int | None, pool_size: int | None, notes: list[str]
) -> tuple[int, int, int]:
    """Return the gold, silver and stage 2 pair counts. A `gold_count` of None is derived from `total`."""
    silver_count = options.silver_pairs
    fixed_cost = (gold_count or 0) * options.gold_price + (silver_count or 0) * options.silver_price
    if fixed_cost > total + 1e-9:
        raise PrefsmithError(
            f"The required gold and silver pairs cost {fixed_cost:,.2f}, but --total is {total:,.2f}. "
            "Raise --total, or request fewer pairs."
        )
    # Each pair goes through one stage, so a workspace's pool size limits the sum of all three.
    capacity = math.inf if pool_size is None or options.pool_pairs is not None else pool_size
    if gold_count is None:
        gold_budget = min(options.gold_share * total, total - fixed_cost)
        gold_count = int(min(capacity, _count_affordable_pairs(gold_budget, options.gold_price)))
    unspent = total - gold_count * options.gold_price
    if silver_count is None:
        max_silver_count = min(max(0, capacity - gold_count), _SILVER_PER_GOLD_PAIR * gold_count)
        silver_count = int(min(max_silver_count, _count_affordable_pairs(unspent, options.silver_price)))
    unspent -= silver_count * options.silver_price
    remaining_capacity = max(0, capacity - gold_count - silver_count)
    max_stage_two_count = remaining_capacity if options.pool_pairs is None else options.pool_pairs
    stage_two_count = int(min(max_stage_two_count, _count_affordable_pairs(unspent, options.pool_price)))
    unspent -= stage_two_count * options.pool_price
    if unspent >= options.gold_price:
        notes.append(
            f"The pool is exhausted with {unspent:,.2f} unspent. A larger pool or --gold-share would use it."
        )
    return gold_count, silver_count, stage_two_count


def _estimate_gold_for_target(
    state: dict[str, Any], results: dict[str, Any], options: BudgetSettings, notes: list[str]
) -> int | None:
    """Return the number of additional gold pairs that `options.target` needs, and explain it in `notes`."""
    curve = LearningCurve.from_points(state.get("gold_curve", ()))
    if not curve:
        if options.target:
            raise PrefsmithError(
                "This workspace has no learning curve yet. Add gold pairs, and run `prefsmith curate`."
            )
        return None
    gold_count = results["gold_pairs"] if results and state.get("finished") else state["gold_pairs"]
    notes.append(
        f"A linear head trained on the {gold_count:,} gold pairs has about "
        f"{curve.predict_accuracy(gold_count):.1f}% accuracy on similar pairs, "
        f"and each doubling has added {curve.slope * math.log(2):.1f} points."
    )
    if not options.target:
        return None
    required_count = curve.estimate_pair_count(options.target)
    if required_count is None:
        notes.append(
            f"On this curve, {curve.max_pair_count:,} gold pairs would not reach {options.target:g}%. "
            "Try a stronger model."
        )
        return None
    additional_count = max(0, required_count - gold_count)
    if additional_count:
        notes.append(f"{options.target:g}% needs at least {additional_count:,} more gold pairs.")
    else:
        notes.append(f"{options.target:g}% needs no more gold pairs.")
    return additional_count


def _find_stopping_point(results: dict[str, Any], options: BudgetSettings, notes: list[str]) -> int | None:
    """Return the pool size at which to stop according to the ablations, and explain it in `notes`."""
    points = (results.get("ablations") or {}).get("by_share", {}).get("curated", ())
    curve = LearningCurve.from_points([(point["pairs"], point["accuracy"]["value"]) for point in points])
    if not curve:
        notes.append("To estimate the pool size at which to stop, run `prefsmith curate` with --ablate.")
        return None
    pair_count = curve.find_stopping_point(options.stop_below)
    if pair_count is None:
        notes.append(
            f"Go on: up to {curve.max_measured_count:,.0f} pool pairs, the curve shows no stopping point."
        )
    elif pair_count > curve.max_measured_count:
        notes.append(
            f"Stop at about {pair_count:,} pool pairs, or sooner: "
            f"from there a million more gain less than {options.stop_below:g} points."
        )
    else:
        notes.append(f"Stop: a million more pool pairs would gain less than {options.stop_below:g} points.")
    return pair_count
