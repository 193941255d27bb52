"""Stops a run that can use only a small fraction of its input."""

from collections.abc import Mapping

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.dropped import LABELLING_ADVICE, Dropped

# Rows with other reasons, such as duplicates and ties, are filtered out on purpose.
_UNUSABLE_REASONS = {
    *("broken_row", "unknown_columns", "bad_message", "bad_number", "bad_label", "too_many_responses"),
    *("empty_prompt", "empty_response", "no_response", "unknown_role", "identical_responses"),
    *("unpaired", "unrated", "unlabelled", "cut_off", "not_in_format", "ungraded"),
    *("not_text", "too_long", "template_refused", "single_class"),
}


class MostlyUnusableError(PrefsmithError):
    """The usable fraction of the input rows is below `min_usable`."""


def check_usable_fraction(
    used_count: int,
    drop_counts: Mapping[str, int],
    settings: ReadSettings,
    first_rows: Mapping[str, Dropped] | None = None,
) -> None:
    """Raise `MostlyUnusableError` if less than `settings.min_usable` of the rows are usable.

    Duplicates, ties and other filtered rows count as usable. Nothing is raised if no row is usable, since
    each command has its own error for that.

    Args:
        used_count: The number of rows that the run uses.
        drop_counts: The number of other rows by reason, such as `DroppedLog.counts`.
        first_rows: The first dropped row of each reason, such as `DroppedLog.first_rows`.
    """
    unusable_counts = {reason: count for reason, count in drop_counts.items() if reason in _UNUSABLE_REASONS}
    total_count = used_count + sum(drop_counts.values())
    usable_count = total_count - sum(unusable_counts.values())
    if not 0 < usable_count < settings.min_usable * total_count:
        return
    reasons = sorted(unusable_counts, key=unusable_counts.__getitem__, reverse=True)
    summary = ", ".join(f"{unusable_counts[reason]:,} {reason}" for reason in reasons)
    example = f" {first_rows[reasons[0]]}" if first_rows and reasons[0] in first_rows else ""
    if reasons[0] == "unpaired" and "rating" not in example.partition(", row ")[2]:
        example += " `train`, `score`, `eval` and `clean --format trl` or `kto` take single rated responses."
    elif reasons[0] == "unlabelled":
        example += LABELLING_ADVICE
    raise MostlyUnusableError(
        f"Only {usable_count:,} of {total_count:,} rows are usable ({summary}).{example} "
        "To continue with the usable rows, give --min-usable 0."
    )
