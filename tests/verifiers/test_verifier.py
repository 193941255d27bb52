"""User functions, abstentions and worker processes."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from prefsmith import PrefsmithError
from prefsmith.core.settings.verifiers import VerifierSettings
from prefsmith.verifiers.functions import load_check
from prefsmith.verifiers.outcomes import VerifierInput
from prefsmith.verifiers.references import IndexBaseDetector
from prefsmith.verifiers.verifier import Verifier

CHECKS = """
import os, re

def verify(response, reference):
    print("not on standard output")
    match response:
        case "hang": re.match("(a+)+$", "a" * 99 + "b")  # C code that holds the GIL.
        case "crash": os._exit(3)
        case "raise": raise KeyError(response)
        case "score": return 0.5
        case "skip": return None
    return response == reference

async def has_topic(text, *, row, prompt):
    return row["topic"] in text and prompt[0]["content"] == "Why?"

def needs_more(response, reference, tolerance): ...
"""


def open_verifier(verifier, **settings):
    return Verifier(VerifierSettings.from_values({"verifier": verifier, **settings}), max_workers=1)


@pytest.fixture
def checks_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "checks.py").write_text(CHECKS)
    return path


def test_failures_are_counted_abstentions_in_a_thread(checks_path, capfd):
    responses = ["hang", "yes", "crash", "no", "raise", "score", "skip", "yes"]
    items = [VerifierInput(response, "yes") for response in responses] + [
        VerifierInput("yes", "yes", (), {}, True)
    ]
    earlier_processes = set(psutil.Process().children())
    with open_verifier(checks_path, verifier_timeout=0.5) as verifier, ThreadPoolExecutor(1) as executor:
        results = executor.submit(verifier.verify_responses, items).result()
    assert results == [None, True, None, False, None, None, None, True, None]
    assert verifier.abstention_counts == {"timeout": 1, "error": 3, "declined": 1, "cut_off": 1}
    assert set(psutil.Process().children()) <= earlier_processes and not capfd.readouterr().out


def test_function_gets_the_arguments_that_it_names(checks_path):
    prompt = [{"role": "user", "content": "Why?"}]
    with open_verifier("checks:has_topic") as verifier:
        verifier.check_references([{"topic": "tea"}])
        items = [
            VerifierInput(text, None, prompt, {"topic": "tea"}) for text in ("tea", "<think>tea</think>")
        ]
        assert verifier.verify_responses(items) == [True, False]


def test_callable_that_nearly_always_fails_stops_early():
    parent_pid = os.getpid()
    verifier = open_verifier(lambda response, reference: os.getpid() != parent_pid and 1 / 0)
    with pytest.raises(PrefsmithError, match=r"failed on 11 of 11 .*ZeroDivisionError"), verifier:
        verifier.verify_responses([VerifierInput("a", index) for index in range(500)])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maths", "give exact, choice, math"),
        ("checks.py:absent", "absent"),
        ("checks:needs_more", "tolerance"),
    ],
)
def test_invalid_verifier_is_named(checks_path, name, message):
    with pytest.raises(PrefsmithError, match=message):
        open_verifier(name)


def test_reference_column_is_found_or_reported():
    with open_verifier("exact") as verifier:
        rows = [{"Ground Truth": 0, "answer": 1}, {"reward_model": {"ground_truth": "2"}}, {"answer": " "}]
        assert list(map(verifier.get_reference, rows)) == [0, "2", None]
        with pytest.raises(PrefsmithError, match=r"'truth'.*--reference NAME"):
            verifier.check_references([{"truth": 1}])
        with pytest.raises(PrefsmithError, match="--reference reference_response"):
            verifier.check_references([{"reference_response": "Answer: 3", "label": False}])
        agreeing_rows = [
            {"answer": 1000, "solution": "It is \\boxed{1,000}."},
            {"answer": 2, "solution": "Add one to the other one."},
        ]
        verifier.check_references(agreeing_rows)
        with pytest.raises(PrefsmithError, match="--reference reference or --reference answer"):
            verifier.check_references([*agreeing_rows, {"reference": "Chapter 3", "answer": 2}])


def test_log_names_the_column_and_warns_if_no_response_is_correct(caplog):
    row = {"reference": "Chapter 3", "Answer": 2}
    with caplog.at_level(logging.INFO, "prefsmith"), open_verifier("exact", reference="answer") as verifier:
        verifier.check_references([row])
        assert verifier.verify_responses([VerifierInput("3", verifier.get_reference(row))]) == [False]
    assert "from `Answer`" in caplog.text and "no correct response" in caplog.text


def test_options_can_be_numbered_from_one():
    rows = [{"options": ["Shark", "Whale", "Eel"], "answer": number} for number in (1, 2, 3)]
    with open_verifier("choice") as verifier:
        verifier.check_references(rows)
        items = [VerifierInput("Answer: Whale", row["answer"], row=row) for row in rows]
        assert verifier.verify_responses(items) == [False, True, False]


@pytest.mark.parametrize(
    ("options", "references", "expected"),
    [
        ("xyz", [1, 0, 99, "B"], 0),
        ("246", [2, 6], None),
        ("123", [1, 3], 1),
        ("xyz", [1, 2], "can be indices from 0 or indices from 1"),
        ("321", [1, 3], "can be indices from 1 or the options' texts"),
        ("xyz", [0, 3], "not consistently"),
    ],
)
def test_index_base_is_decided_from_all_rows(options, references, expected):
    detector = IndexBaseDetector()
    for reference in references:
        detector.add_row(reference, {"choices": list(options)})
    if isinstance(expected, str):
        with pytest.raises(PrefsmithError, match=expected):
            detector.get_index_base()
    else:
        assert detector.get_index_base() == expected


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ("ground_truth, completion", "completion, ground_truth"),
        ("answer, model_output", "model_output, answer"),
        ("expected_output, text", "text, expected_output"),
        ("answer, gold, output_format=None", "answer, gold"),
        ("first, second, /", "first, second"),
        ("prompt, response, *, gold_answer", "response, gold_answer"),
        ("question, response", None),
        ("data_source, solution_str, ground_truth", None),
    ],
)
def test_parameters_are_mapped_by_name(tmp_path, monkeypatch, parameters, arguments):
    monkeypatch.syspath_prepend(tmp_path)  # It restores `sys.path`, which `load_check` extends.
    (path := tmp_path / "check.py").write_text(
        f"def verify({parameters}): return ({arguments}) == ('a', 'b')"
    )
    if arguments:
        assert load_check(f"{path}:verify")[0](VerifierInput("a", "b")) is True
    else:
        with pytest.raises(TypeError, match=parameters.partition(",")[0]):
            load_check(f"{path}:verify")
