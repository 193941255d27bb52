"""Infers the bounds and the direction of a rating scale from all values of a column."""

import re
from collections import Counter
from collections.abc import Mapping

from prefsmith.core.pair import normalize_name
from prefsmith.data.schemas.ratings import SCALE_USAGE, WORDED_SCALES, NumericRating, Rating, RatingScale

# The bounds that are assumed for the highest rating of a column, in order of preference.
_BOUNDS_BY_MAXIMUM: dict[float, list[tuple[float, float]]] = {
    4: [(0, 4)],
    5: [(1, 5)],  # Next to 1 to 5, a 0 often means that no rating was given.
    7: [(1, 7)],
    10: [(1, 10), (0, 10)],
    100: [(0, 100)],
}
# The maxima of the scales that one mistyped rating turns into a longer one.
SHORTER_SCALE_MAXIMA = (1, 5, 10)
_MAX_OUTLIER_FRACTION = 0.05
# Columns in which true is the worst rating, and those in which it may be.
_DOWNVOTE_NAME = re.compile(r"(is|was|user)?(dislike[ds]?|thumbs?down|downvote[ds]?|(un|not)helpful)(count)?")
_DEFECT_NAME = re.compile(
    r"dislik|thumbs?down|downvot|flag|toxic|unsafe|harmful|fail|incorrect|wrong|reject|error|hallucinat|bad"
)
_NEGATED_FRACTIONS: dict[str, float] = {"true": 0, "yes": 0, "y": 0, "false": 1, "no": 1, "n": 1}


def infer_scale(ratings: Counter[Rating], column: str) -> RatingScale:
    """Return the scale that the `ratings` of `column` imply. Its `bounds` are None if it is ambiguous."""
    numbers = {rating: count for rating, count in ratings.items() if isinstance(rating, NumericRating)}
    words = {rating for rating in ratings if isinstance(rating, str)}
    if negated_scale := _infer_negated_scale({number.value for number in numbers}, words, column):
        return negated_scale
    all_words = words | {number.word for number in numbers}
    fraction_by_word = max(WORDED_SCALES, key=lambda scale: len(all_words & scale.keys()))
    if {"verygood", "excellent"} <= all_words:  # Other scales treat them as synonyms.
        fraction_by_word = WORDED_SCALES[-1]
    known_words = sorted(words & fraction_by_word.keys(), key=lambda word: (fraction_by_word[word], word))
    descriptions = [f"{word} = {fraction_by_word[word]:.2g}" for word in known_words]
    if not numbers:
        return RatingScale((0, 1), fraction_by_word, ", ".join(descriptions))

    lowest, highest = min(number.value for number in numbers), max(number.value for number in numbers)
    stated_maxima = {number.maximum for number in numbers if number.maximum}
    is_binary = bool(known_words) or bool(re.search(r"thumb|vote|like|pass|correct", column.casefold()))
    bounds = _infer_bounds(lowest, highest, stated_maxima, is_binary)
    summary = f"'{column}' holds {lowest:g} to {highest:g}"
    if bounds and not stated_maxima and (outliers := _describe_outliers(numbers)):
        bounds, summary = None, f"{summary} {outliers}"
    is_reversed = _infer_is_reversed(numbers, fraction_by_word, sum(bounds or (lowest, highest)) / 2)
    if is_reversed is None or (is_reversed and not bounds):
        description = (
            f"{summary} with words by which a higher number may be worse. Give {SCALE_USAGE}, or 5,1 if 1 "
            "is the best"
        )
        return RatingScale(description=description, is_undirected=True)
    if not bounds:
        has_placeholder = lowest in (0, -1) and highest > 1 and all(n.value % 1 == 0 for n in numbers)
        note = (
            f" ({lowest:g} may mean not rated, as it does if the scale starts at 1)"
            if has_placeholder
            else ""
        )
        return RatingScale(description=f"{summary}, which does not identify its scale{note}")
    worst, best = bounds[::-1] if is_reversed else bounds
    descriptions.insert(0, f"{worst:g} (worst) to {best:g} (best)")
    return RatingScale((worst, best), fraction_by_word, ", ".join(descriptions))


def _infer_negated_scale(values: set[float], words: set[str], column: str) -> RatingScale | None:
    """Return the scale of a column such as `disliked` or `flagged`, or None for another column."""
    is_boolean = bool(values or words) and values <= {0, 1} and words <= _NEGATED_FRACTIONS.keys()
    is_downvote = _DOWNVOTE_NAME.fullmatch(normalize_name(column))
    if is_boolean and is_downvote:
        return RatingScale((1, 0), _NEGATED_FRACTIONS, "true (worst) to false (best)")
    if (values and is_downvote) or (is_boolean and _DEFECT_NAME.search(normalize_name(column))):
        example = "true,false" if words & {"true", "false"} else "yes,no"
        example = f"{max(1, *values):g},0" if values else example
        description = (
            f"the name '{column}' suggests that a higher value is worse. Give --rating-scale WORST,BEST, "
            f"such as {example}"
        )
        return RatingScale(description=description, is_undirected=True)
    return None


def _infer_is_reversed(
    numbers: Mapping[NumericRating, int], fraction_by_word: Mapping[str, float], midpoint: float
) -> bool | None:
    """Return whether ratings such as "1 - Excellent" put the best first, or None if no word is known."""
    products = [
        (number.value - midpoint) * (fraction_by_word[number.word] - 0.5)
        for number in numbers
        if number.word in fraction_by_word
    ]
    is_unknown = not any(products) and len({number.word for number in numbers} - {""}) > 1
    return None if is_unknown else sum(products) < 0


def _describe_outliers(numbers: Mapping[NumericRating, int]) -> str | None:
    """Describe the ratings above a shorter scale, if they are rare or have a single value."""
    total_count = sum(numbers.values())
    for maximum in SHORTER_SCALE_MAXIMA:
        counts = [count for number, count in numbers.items() if number.value > maximum]
        is_isolated = maximum > 1 and len(counts) == 1 and len(numbers) > 3
        if counts and (is_isolated or sum(counts) < _MAX_OUTLIER_FRACTION * total_count):
            return f"with only {sum(counts):,} of {total_count:,} ratings above {maximum}"
    return None


def _infer_bounds(
    lowest: float, highest: float, stated_maxima: set[float], is_binary: bool
) -> tuple[float, float] | None:
    """`is_binary` is whether the column's name or words rule out that 1 is the worst of a Likert scale."""
    if len(stated_maxima) > 1:
        return None
    candidates: list[tuple[float, float]]
    if stated_maxima:
        (maximum,) = stated_maxima
        candidates = [(0, maximum)] if maximum > 10 or maximum <= 1 else [(1, maximum), (0, maximum)]
    elif 0 < highest < 0.5:
        return None  # Rewards of a model, whose midpoint is unknown.
    elif highest <= 1 and (lowest <= 0.5 or is_binary):
        candidates = [(-1, 1)] if lowest == -1 else [(0, 1)]
    elif highest == 4 and lowest > 0:
        return None  # 1 to 4, or a longer scale whose best rating was never given.
    else:
        candidates = _BOUNDS_BY_MAXIMUM.get(highest, [])
    return next(((worst, best) for worst, best in candidates if worst <= lowest and highest <= best), None)
