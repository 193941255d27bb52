"""Checks that a model can learn from the unpaired rows of a run."""

from collections.abc import Callable, Sequence

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.training import LossSettings
from prefsmith.data.dropped import Dropped
from prefsmith.training.example_store import StoredExamples
from prefsmith.training.examples import Example


def drop_single_class(examples: StoredExamples, on_drop: Callable[[Dropped], None]) -> StoredExamples:
    """Return only the pairs of `examples` if all unpaired rows have one rating, which teaches no order.

    Raises:
        PrefsmithError: That is so, and `examples` has no pair.
    """
    unpaired_examples = examples.select_rows(examples.unpaired_mask)
    rating = _find_only_rating(unpaired_examples)
    if rating is None:
        return examples
    detail = f"all {len(unpaired_examples):,} usable unpaired rows have the rating {rating:g}"
    if examples.unpaired_mask.all():
        raise PrefsmithError(
            f"Cannot train on one class: {detail}, on a scale from 0 (bad) to 1 (good). Add rows with "
            "another rating, or preference pairs."
        )
    for example in unpaired_examples:
        on_drop(example.row.to_dropped("single_class", detail))
    return examples.select_rows(~examples.unpaired_mask)


def check_unpaired_training_set(examples: StoredExamples, settings: LossSettings) -> None:
    """Raise if the training split `examples` has no pair, and one class or a setting that needs pairs."""
    if not examples.unpaired_mask.all():
        return
    if settings.loss != "bradley-terry" or settings.centring:
        raise PrefsmithError(
            "--loss and --centring apply only to pairs, and all training rows are unpaired. Omit them."
        )
    if (rating := _find_only_rating(examples)) is not None:
        raise PrefsmithError(
            f"All {len(examples):,} training rows have the rating {rating:g}, because the few other rows are "
            "in the validation set. Add rows with another rating, or use --validation-share 0."
        )


def _find_only_rating(unpaired_examples: Sequence[Example]) -> float | None:
    """Return the rating that all rows with a nonzero weight share, if there is one."""
    pairs = (example.pair for example in unpaired_examples)
    ratings = (pair.soft_label for pair in pairs if pair.weight != 0)
    first_rating = next(ratings, None)
    return first_rating if all(rating == first_rating for rating in ratings) else None
