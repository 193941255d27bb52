"""Labels pairs with a verifier. A pair is decided if one response is correct and the other is incorrect."""

from collections.abc import Sequence
from typing import Any

from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Pair, get_message_text, normalize_name
from prefsmith.verifiers.outcomes import ABSTENTION_REASONS, Abstention, Outcome, VerifierInput
from prefsmith.verifiers.verifier import Verifier

DECIDED_OUTCOMES = ("chosen", "rejected")  # The correct response.
# Workspaces cache indices into this tuple, so add new entries only at the end.
PAIR_OUTCOMES = (*DECIDED_OUTCOMES, "both_correct", "both_incorrect", *ABSTENTION_REASONS)


def get_row_columns(pair: Pair) -> dict[str, Any]:
    """Return the input row's columns without those of one response, which would reveal the pair's label."""
    columns = {
        name: value
        for name, value in pair.meta.items()
        if not any(side in normalize_name(name) for side in DECIDED_OUTCOMES)
    }
    return {"source": pair.source} | columns


def verify_pairs(verifier: Verifier, pairs: Sequence[Pair]) -> list[int]:
    """Return each pair's index in `PAIR_OUTCOMES`. A response that several pairs share is checked once."""
    items: dict[str, VerifierInput] = {}
    keys = []
    for pair in pairs:
        row = get_row_columns(pair)
        reference, row_text = verifier.get_reference(row), to_canonical_json(row)
        for side, response_hash in zip(DECIDED_OUTCOMES, pair.hashes[1:], strict=True):
            messages, details = getattr(pair, side), pair.meta.get(side)
            is_cut_off = isinstance(details, dict) and bool(details.get("cut_off"))
            keys.append(hash_texts([pair.hashes[0], response_hash, row_text, str(is_cut_off)]))
            text = get_message_text(messages[-1]) if messages else ""
            items[keys[-1]] = VerifierInput(text, reference, pair.prompt, row, is_cut_off)
    outcomes = dict(zip(items, verifier.compute_outcomes(list(items.values())), strict=True))
    return [
        PAIR_OUTCOMES.index(_combine_outcomes(outcomes[chosen_key], outcomes[rejected_key]))
        for chosen_key, rejected_key in zip(keys[::2], keys[1::2], strict=True)
    ]


def _combine_outcomes(chosen: Outcome, rejected: Outcome) -> str:
    if reasons := [outcome.reason for outcome in (chosen, rejected) if isinstance(outcome, Abstention)]:
        return min(reasons, key=ABSTENTION_REASONS.index)
    if chosen == rejected:
        return "both_correct" if chosen else "both_incorrect"
    return "chosen" if chosen else "rejected"
