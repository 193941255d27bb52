"""The counts of a job's --verifier, which `state.json` stores."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VerifierSummary:
    """Counts of distinct pool pairs, including those that the test split or a human label removes."""

    name: str
    labelled: int  # Pairs with one correct and one incorrect response.
    overruled: int  # Of those, the pairs whose pool label prefers the incorrect response.
    undecided: dict[str, int]  # By reason: "both_correct", "both_incorrect", or that of an abstention.
    # Without human gold, a sample of its labels selects the models' settings. This is the sample's size.
    sample_pairs: int
    labels_test_split: bool

    def list_sentences(self) -> list[str]:
        name = self.name.rpartition("/")[2]
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.undecided.items())
        sentences = [
            f"The verifier {name} labelled {self.labelled:,} pairs, {self.overruled:,} of them against the "
            f"pool's label. Left undecided: {reasons or 'none'}."
        ]
        if self.sample_pairs:
            sentences.append(
                f"Without human gold, a sample of {self.sample_pairs:,} verifier labels selects the models' "
                "settings."
            )
        if self.labels_test_split:
            sentences.append(
                "The test split has verifier labels, so its accuracy measures only how often a correct "
                "response outranks an incorrect one."
            )
        return sentences
