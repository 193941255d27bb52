"""Agreement of the built-in verifiers with the recorded correctness of real responses.

    python -m benchmarks.verifiers.agreement DATA_DIRECTORY

The data sets have no reference column, so each reference is taken from the responses recorded as correct.
A variant "unmarked" deletes each response's answer line, so that the answer has to be found in prose. Its
labels are approximate, since the prose can lack the answer or differ from it.
"""

import argparse
import json
import random
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.common import print_table
from prefsmith.core.settings.verifiers import VerifierSettings
from prefsmith.verifiers.outcomes import Abstention, VerifierInput
from prefsmith.verifiers.verifier import Verifier


def build_case(prompt, response, reference, is_correct):
    return VerifierInput(response, reference, [{"role": "user", "content": prompt}]), is_correct


def iter_zeroeval_cases(path):
    labels_by_prompt = defaultdict(dict)
    for row in pq.read_table(path).to_pylist():
        labels_by_prompt[row["prompt"]] |= {row["chosen"]: True, row["rejected"]: False}
    for prompt, labels in labels_by_prompt.items():
        answers = Counter(text.rpartition("Answer:")[2].strip() for text in labels if labels[text])
        reference = answers.most_common(1)[0][0]
        yield from (build_case(prompt, text, reference, label) for text, label in labels.items())


def iter_judgebench_cases(directory):
    for name in ("gpt", "claude"):
        for row in map(json.loads, (directory / f"{name}.jsonl").read_text().splitlines()):
            winner, loser = (row[f"response_{letter}"] for letter in row["label"].split(">"))
            if "five times" in row["question"] and (letters := re.findall(r"([A-J])\1{4}", winner)):
                yield build_case(row["question"], winner, letters[-1], True)
                yield build_case(row["question"], loser, letters[-1], False)


def iter_math_prm_cases(path):
    """The reference is the whole solution that a person wrote, so only the incorrect response is a case."""
    for row in pq.read_table(path, filters=[("subset", "=", "math-prm")]).to_pylist():
        yield build_case(row["prompt"], row["rejected"], row["chosen"], False)


def remove_answer_lines(cases, pattern):
    return [(replace(item, response=re.sub(pattern, "", item.response)), label) for item, label in cases]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--responses", type=int, default=2000, help="Maximum sample size per data set.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--examples", type=int, default=0, help="Number of disagreements to print.")
    arguments = parser.parse_args()

    def sample_cases(cases):
        cases = list(cases)
        return random.Random(arguments.seed).sample(cases, min(len(cases), arguments.responses))

    tasks = {}
    for name in ("zeroeval-gsm", "zeroeval-math-l5"):
        cases = sample_cases(iter_zeroeval_cases(arguments.data / f"pools/{name}.parquet"))
        tasks[name] = "math", cases
        tasks[f"{name}, unmarked"] = "math", remove_answer_lines(cases, r"\s*Answer:.*\Z")
    tasks["math-prm"] = (
        "math",
        sample_cases(iter_math_prm_cases(arguments.data / "benchmarks/rewardbench/filtered.parquet")),
    )
    cases = sample_cases(iter_judgebench_cases(arguments.data / "benchmarks/judgebench"))
    tasks["judgebench"] = "choice", cases
    tasks["judgebench, unmarked"] = (
        "choice",
        remove_answer_lines(cases, r"(?m)^.*:\s*\W*([A-J])\1{4}.*|([A-J])\2{4}"),
    )

    rows = []
    for name, (verifier_name, cases) in tasks.items():
        with Verifier(VerifierSettings(verifier=verifier_name), max_workers=1) as verifier:
            outcomes = verifier.compute_outcomes([item for item, _ in cases])
        decided = [
            (*case, outcome)
            for case, outcome in zip(cases, outcomes, strict=True)
            if not isinstance(outcome, Abstention)
        ]
        errors = [(item, label) for item, label, outcome in decided if outcome != label]
        rejected_count = sum(label for _, label in errors)
        rates = f"{1 - len(decided) / len(cases):.1%}", f"{1 - len(errors) / len(decided):.1%}"
        rows.append([name, verifier_name, len(cases), *rates, len(errors) - rejected_count, rejected_count])
        for item, label in errors[: arguments.examples]:
            print(f"{name}, recorded {label}, {item.reference[-40:]!r}: {item.response[-90:]!r}")
    print_table(["Data", "Verifier", "Responses", "Abstained", "Agreement", "Accepted", "Rejected"], rows)


if __name__ == "__main__":
    main()
