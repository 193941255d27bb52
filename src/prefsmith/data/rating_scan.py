"""Counts the ratings of a table's rows, and determines their scales."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np

from prefsmith.data.cells import RowError
from prefsmith.data.schemas.detection import TableParser
from prefsmith.data.schemas.listwise import ListwiseSchema
from prefsmith.data.schemas.pointwise import PointwiseSchema
from prefsmith.data.schemas.ratings import Rating, RatingScale, parse_rating, parse_scale
from prefsmith.data.schemas.scale_inference import SHORTER_SCALE_MAXIMA, infer_scale

RatingsByColumn = dict[str, Counter[Rating]]

# Bounds memory for continuous scores and free text. A scale depends only on the extremes and a few words.
_MAX_DISTINCT_RATINGS = 1000


def collect_ratings(parser: TableParser, rows: Iterable[Any]) -> RatingsByColumn:
    """Count the ratings in each rating column of `rows`."""
    ratings_by_column: RatingsByColumn = defaultdict(Counter)
    for row in rows:
        if not isinstance(row, dict):
            continue
        columns, schema = parser.get_schema(row)
        if isinstance(schema, ListwiseSchema) and schema.rating_column:
            ratings = ratings_by_column[schema.rating_column]
            with suppress(RowError):  # Reported when the row is parsed.
                ratings.update(
                    filter(None, map(parse_rating, schema.list_ratings(columns.extract_cells(row))))
                )
            if len(ratings) > _MAX_DISTINCT_RATINGS:
                ratings_by_column[schema.rating_column] = _select_decisive_ratings(ratings)
    return ratings_by_column


def _select_decisive_ratings(ratings: Counter[Rating]) -> Counter[Rating]:
    """Return a few of `ratings` from which `infer_scale` gives the same scale."""
    numbers = sorted((rating for rating in ratings if not isinstance(rating, str)), key=lambda n: n.value)
    stated_maxima = list({number.maximum: number for number in numbers}.values())[:3]
    known_words = ratings.keys() & infer_scale(ratings, "").fraction_by_word.keys()
    selection: Counter[Rating] = Counter([*stated_maxima, *known_words])
    # The extremes between two maxima take the counts of the numbers between them.
    for _, group in groupby(numbers, lambda number: bisect_left(SHORTER_SCALE_MAXIMA, number.value)):
        interval = list(group)
        selection[interval[0]] = 1
        selection[interval[-1]] = max(1, sum(ratings[number] for number in interval) - 1)
    return selection


def count_single_responses(parser: TableParser, rows: Iterable[Any], column: str) -> tuple[int, int]:
    """Return the counts of the rows that are rated in `column` and share no prompt, and of other rows."""
    prompt_hashes = array("q")
    other_count = 0
    for row in rows:
        if not isinstance(row, dict):
            continue
        columns, schema = parser.get_schema(row)
        if not isinstance(schema, PointwiseSchema) or schema.rating_column != column:
            other_count += schema is not None
            continue
        with suppress(RowError):  # Reported when the row is parsed.
            cells = columns.extract_cells(row)
            if parse_rating(cells.get(column)):
                prompt_hashes.append(hash(schema.compute_group_key(cells)))
    single_count = int((np.unique_counts(np.asarray(prompt_hashes)).counts == 1).sum())
    return single_count, len(prompt_hashes) - single_count + other_count


def resolve_scales(
    ratings_by_column: RatingsByColumn, levels: Sequence[str] | None, is_only_input: bool
) -> dict[str, RatingScale]:
    """Return the scale of each column: the user's `levels` if they apply to it, or else the inferred one.

    `levels` do not apply to unambiguous ratings of the other type, words or numbers. Unless
    `is_only_input`, they also do not apply to unambiguous ratings outside their range.
    """
    scales = {column: infer_scale(ratings, column) for column, ratings in ratings_by_column.items()}
    if not levels:
        return scales
    explicit_scale = parse_scale(levels)
    is_worded = isinstance(parse_rating(levels[0]), str)
    lowest, highest = sorted(explicit_scale.bounds or ())
    for column, ratings in ratings_by_column.items():
        numbers = [rating.value for rating in ratings if not isinstance(rating, str)]
        if is_worded:
            is_applicable = not ratings.keys().isdisjoint(explicit_scale.fraction_by_word)
        else:
            is_in_range = all(lowest <= number <= highest for number in numbers)
            is_applicable = bool(numbers) and (is_only_input or is_in_range or not scales[column].bounds)
        if is_applicable:
            scales[column] = explicit_scale
    return scales
