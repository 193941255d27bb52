"""Prepares the tables of a run for reading unpaired feedback."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.progress import log
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.planning import ReadPlan
from prefsmith.data.rating_scan import (
    RatingsByColumn,
    collect_ratings,
    count_single_responses,
    resolve_scales,
)
from prefsmith.data.schemas.ratings import (
    SCALE_USAGE,
    THUMBS_SCALE,
    UNSCANNED_COLUMN,
    NumericRating,
    Rating,
    RatingScale,
    is_undirected_column,
    parse_scale,
)

_PASS_OR_FAIL = {NumericRating(0), NumericRating(1), "true", "false"}
# The part of a shard's name that varies: an index, a date or a hash.
_SHARD_ID = re.compile(r"[0-9a-f]{8,}|\d+")
# With this many ratings, a table's highest rating is taken for the maximum of its scale.
_MIN_CONCLUSIVE_COUNT = 30


def apply_rating_scales(
    plans: Sequence[ReadPlan], settings: ReadSettings, keep_unpaired: bool, keep_unrated: bool
) -> list[ReadPlan]:
    """Return `plans` with rating scales that are inferred from all rows, not from a sample.

    Raises:
        PrefsmithError: `keep_unpaired` is set, and a table's feedback has an ambiguous scale.
    """
    indices_by_columns = defaultdict(list)
    for index, plan in enumerate(plans):
        indices_by_columns[frozenset(plan.parser.default_columns)].append(index)
    updated_plans = list(plans)
    for indices in indices_by_columns.values():
        group = [plans[index] for index in indices]
        is_only_input = len(group) == len(plans)
        if any(_needs_scale(plan, settings, keep_unpaired) for plan in group):
            scales_by_table = _scan_scales(group, settings, is_only_input)
        else:  # The scores only have to order the responses to a prompt.
            scale = RatingScale(description="the scale of its score is unknown" if keep_unpaired else "")
            scales_by_table = [dict.fromkeys(plan.sample_ratings, scale) for plan in group]
            if keep_unpaired and any(map(_has_bounded_sample, group)):
                scales_by_table = [
                    {column: replace(scale, pair_bounds=scanned.bounds) for column, scanned in scales.items()}
                    for scales in _scan_scales(group, settings, is_only_input)
                ]
        for index, plan, scales in zip(indices, group, scales_by_table, strict=True):
            if keep_unpaired:
                _check_ambiguous_scales(plan, scales, settings)
            has_known_scales = bool(scales) and all(scale.bounds for scale in scales.values())
            if keep_unpaired and not plan.needs_grouping:
                scales[UNSCANNED_COLUMN] = (
                    parse_scale(settings.rating_scale) if settings.rating_scale else THUMBS_SCALE
                )
            parser = replace(
                plan.parser,
                scales=scales,
                keep_unpaired=keep_unpaired,
                keep_unrated=keep_unrated,
                _schema_cache={},
            )
            # Without grouping, the rows keep their order.
            needs_grouping = plan.needs_grouping and not (settings.pairing == "none" and has_known_scales)
            updated_plans[index] = replace(plan, parser=parser, needs_grouping=needs_grouping)
    return updated_plans


def _has_bounded_sample(plan: ReadPlan) -> bool:
    return any(
        ratings and plan.parser.scales[column].bounds for column, ratings in plan.sample_ratings.items()
    )


def _check_ambiguous_scales(plan: ReadPlan, scales: dict[str, RatingScale], settings: ReadSettings) -> None:
    """Raise if most rows of `plan` need a scale that is ambiguous, and warn if only some do."""
    for column, scale in scales.items():
        if scale.bounds or scale.is_undirected or not (ratings := plan.sample_ratings.get(column)):
            continue
        single_count = other_count = 0
        if plan.needs_grouping:
            rows = (row for _, row in plan.table.iter_rows())
            single_count, other_count = count_single_responses(plan.parser, rows, column)
        # Unlike a model's rewards, the levels of a Likert scale say whether a response is good.
        is_likert = all(isinstance(rating, str) or rating.value % 1 == 0 for rating in ratings)
        needs_scale = single_count > other_count or (settings.pairing == "none" and is_likert)
        message = f"{plan.table.name}: {scale.description}. Give {SCALE_USAGE}."
        if needs_scale and settings.min_usable:
            raise PrefsmithError(f"{message} To use only the pairs of the responses, give --min-usable 0.")
        if single_count:
            log.warning("%s Without it, %s single responses are dropped.", message, f"{single_count:,}")


def _scan_scales(
    plans: Sequence[ReadPlan], settings: ReadSettings, is_only_input: bool
) -> list[dict[str, RatingScale]]:
    """Return the scales of each of `plans`, which have the same columns and may be shards of one data set."""
    ratings_by_table = [
        collect_ratings(plan.parser, (row for _, row in plan.table.iter_rows())) for plan in plans
    ]
    all_ratings: RatingsByColumn = defaultdict(Counter)
    for column, ratings in chain.from_iterable(map(dict.items, ratings_by_table)):
        all_ratings[column].update(ratings)
    shared_scales = resolve_scales(all_ratings, settings.rating_scale, is_only_input)
    patterns = [_SHARD_ID.sub("0", plan.table.name) for plan in plans]
    pattern_counts = Counter(patterns)
    scales_by_table = []
    for pattern, ratings_by_column in zip(patterns, ratings_by_table, strict=True):
        scales = resolve_scales(ratings_by_column, settings.rating_scale, len(plans) == 1 and is_only_input)
        is_shard = pattern_counts[pattern] > 1
        scales_by_table.append(
            {
                column: _select_scale(
                    scale, shared_scales[column], ratings_by_column[column], column, is_shard
                )
                for column, scale in scales.items()
            }
        )
    return scales_by_table


def _select_scale(
    scale: RatingScale, shared_scale: RatingScale, ratings: Counter[Rating], column: str, is_shard: bool
) -> RatingScale:
    """Return a table's own `scale`, the `shared_scale` of all tables, or an ambiguous scale if they conflict.

    `is_shard` is whether the table's name differs from another's only in digits.
    """
    if scale.is_explicit or shared_scale.is_explicit or scale.is_undirected:
        return scale
    number_count = sum(count for rating, count in ratings.items() if isinstance(rating, NumericRating))
    is_covered = scale.is_covered_by(ratings)
    if scale.bounds == shared_scale.bounds or (scale.bounds, shared_scale.bounds) == ((1, 10), (0, 10)):
        return scale if (is_covered and not is_shard) or not scale.bounds else shared_scale
    is_conclusive = is_covered or (bool(scale.bounds) and number_count >= _MIN_CONCLUSIVE_COUNT)
    if not is_conclusive and (is_shard or not number_count):
        return shared_scale
    if not scale.bounds or (is_conclusive and not is_shard):
        return scale
    description = f"'{column}' suggests the scale {scale.description} here, and another one in other files"
    if scale.is_reversed:
        return RatingScale(description=f"{description}. Give {SCALE_USAGE}", is_undirected=True)
    return replace(scale, bounds=None, description=description)


def _needs_scale(plan: ReadPlan, settings: ReadSettings, keep_unpaired: bool) -> bool:
    for column, ratings in plan.sample_ratings.items():
        has_words = any(isinstance(rating, str) for rating in ratings.keys() - _PASS_OR_FAIL)
        sample_scale = plan.parser.scales[column]
        has_numbers = any(isinstance(rating, NumericRating) for rating in ratings)
        # In a list, equal scores are ties unless they are a verifier's.
        is_feedback = plan.needs_grouping or (
            ratings and (settings.pairing == "none" or ratings.keys() <= _PASS_OR_FAIL)
        )
        if (
            settings.rating_scale
            or has_words
            or sample_scale.is_reversed
            or sample_scale.is_undirected
            or (has_numbers and is_undirected_column(column))
            or (keep_unpaired and is_feedback)
        ):
            return True
    return False
