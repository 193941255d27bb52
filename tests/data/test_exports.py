"""Other tools' exports read with no flag, and files that only resemble them are refused."""

import csv
import json
import random
import shlex
from collections import Counter
from functools import partial
from itertools import batched

import pytest
from support import make_assistant_message as assistant
from support import make_user_message as user
from support import read_pair_texts

from prefsmith import PrefsmithError, clean, read_pairs
from prefsmith.cleaning.preview import preview

EXPECTED_TEXTS = [
    ("Which metal is liquid in a room?", "That is mercury.", "That is iron."),
    ("How many strings has a violin?", "It has four.", "It has nine."),
]


def order_sides(better, worse, is_swapped):
    return [worse, better] if is_swapped else [better, worse]


def make_label_studio_task(prompt, better, worse, is_swapped):
    def annotate(side, was_cancelled=False):
        note = {"type": "textarea", "value": {"text": ["Obvious."]}}
        return {
            "was_cancelled": was_cancelled,
            "result": [note, {"type": "pairwise", "value": {"selected": side}}],
        }

    winner, loser = order_sides("left", "right", is_swapped)
    first, second = order_sides(better, worse, is_swapped)
    # `label` was imported with the task, and is not the annotators' answer.
    data = {"prompt": prompt, "answer1": first, "answer2": second, "label": loser}
    return {"id": 1, "data": data, "annotations": [annotate(loser, True), annotate(winner)]}


def make_open_webui_feedback(prompt, better, worse, is_swapped):
    messages = {
        "q": {"parentId": None} | user(prompt),
        "good": {"parentId": "q"} | assistant(better),
        "bad": {"parentId": "q"} | assistant(worse),
        "failed": {"parentId": "q"} | assistant(""),
        "later": {"parentId": "good"} | user("Thanks."),
    }
    return {
        "type": "rating",
        "data": {"rating": "-1" if is_swapped else 1},
        "meta": {"message_id": "bad" if is_swapped else "good"},
        "snapshot": {"chat": {"chat": {"history": {"messages": messages}}}},
    }


def make_argilla_record(prompt, better, worse, is_swapped, layout, question):
    names = ["generations-0", "generations-1"] if question == "ratings" else ["response_1", "response_2"]
    fields = {"instruction": prompt} | dict(zip(names, order_sides(better, worse, is_swapped), strict=True))
    winner, loser = order_sides(*names, is_swapped)
    # Each question has a submitted answer, and then a contrary one that was not submitted.
    answers = {
        "label": {"preference": (winner, loser)},
        "ranking": {"preference": ([winner, loser], [loser, winner])},
        "ranks": {"ranking": ([{"value": loser, "rank": 2}, {"value": winner, "rank": 1}], [])},
        "ratings": {f"{winner}-rating": (4, 0), f"{loser}-rating": (3, 5)},
    }[question] | {"preference_rationale": ("It is true.", "")}
    statuses = ["submitted", "draft"]
    if layout == "flat":
        columns = {f"{name}.responses": list(values) for name, values in answers.items()}
        return {"_server_id": None} | fields | columns | {f"{name}.status": statuses for name in columns}
    responses = {
        name: [
            {"user_id": "u", "value": value, "status": status}
            for value, status in zip(values, statuses, strict=True)
        ]
        for name, values in answers.items()
    }
    if layout == "nested":
        return {"_server_id": None, "fields": fields, "responses": responses}
    return {"external_id": None} | fields | responses


def make_annotated_row(fields, answers, layout):
    """Return a row of an annotation tool's `layout`, given one annotator's answer to each question."""
    values = {
        name: {"selected": answer} if answer in ("left", "right") else {"choices": [answer]}
        for name, answer in answers.items()
    }
    if layout == "task":
        results = [{"from_name": name, "value": value} for name, value in values.items()]
        return {"data": fields, "annotations": [{"result": results}] if answers else []}
    if layout == "flat task":
        cells = {name: [value] if "selected" in value else answers[name] for name, value in values.items()}
        return {"annotation_id": 1, "annotator": "ana", "lead_time": 2.0} | fields | cells
    if layout == "record":
        responses = {name: [{"user_id": "u", "value": answer}] for name, answer in answers.items()}
        return {"_server_id": "s", "fields": fields, "responses": responses}
    return {"_server_id": "s"} | fields | {f"{name}.responses": [answer] for name, answer in answers.items()}


def build_annotated_rows(layout, field_names, question, labels, other_answers=(), other_fields=()):
    """`field_names` are those of the prompt and the responses. `labels` are the answers for each response."""
    return build_rows(
        lambda prompt, better, worse, is_swapped: make_annotated_row(
            dict(zip(field_names.split(), [prompt, *order_sides(better, worse, is_swapped)], strict=True))
            | dict(other_fields),
            dict(other_answers) | {question: labels.split(",")[is_swapped]},
            layout,
        )
    )


def parse_flags(text):
    flags = shlex.split(text.splitlines()[0])
    return {flag[2:].replace("-", "_"): value for flag, value in batched(flags, 2)}


def name_sides(first_name, second_name, better, worse, is_swapped):
    return dict(zip((first_name, second_name), order_sides(better, worse, is_swapped), strict=True))


# Each gives the rows for a prompt, its better and its worse response, and whether the worse is listed first.
ROW_FACTORIES = {
    "Label Studio": make_label_studio_task,
    "Label Studio JSON-MIN": lambda prompt, better, worse, is_swapped: (
        {"prompt": prompt, "annotator": 1, "annotation_id": 7}
        | name_sides("answer1", "answer2", better, worse, is_swapped)
        | {"comparison": [{"selected": "right" if is_swapped else "left"}]}
    ),
    **{
        f"Argilla {layout} {question}": partial(make_argilla_record, layout=layout, question=question)
        for layout in ("nested", "flat", "1.x")
        for question in ("label", "ranking", "ranks", "ratings")
    },
    "Open WebUI": make_open_webui_feedback,
    "ms-swift": lambda prompt, better, worse, is_swapped: (
        {"messages": [user(prompt), assistant(better)]}
        | (
            {"rejected_messages": [user(prompt), assistant(worse)]}
            if is_swapped
            else {"rejected_response": worse}
        )
    ),
    "ms-swift KTO": lambda prompt, better, worse, is_swapped: [
        {"messages": [user(prompt), assistant(text)], "label": text == better}
        for text in order_sides(better, worse, is_swapped)
    ],
    "AlpacaEval": lambda prompt, better, worse, is_swapped: (
        {
            "instruction": prompt,
            "annotator": "judge",
            "generator_2": "m",
            "preference": 1.6 if is_swapped else 1.001,
        }
        | name_sides("output_1", "output_2", better, worse, is_swapped)
    ),
    "NeMo RL": lambda prompt, better, worse, is_swapped: {
        "context": [user(prompt)],
        "completions": [
            {"rank": int(text == worse), "completion": [assistant(text)]}
            for text in order_sides(better, worse, is_swapped)
        ],
    },
    "NeMo Aligner": lambda prompt, better, worse, _: {
        "prompt": f"<extra_id_0>System\n\n<extra_id_1>User\n{prompt}\n<extra_id_1>Assistant\n",
        "chosen_response": f"{better}\n<extra_id_1>",
        "rejected_response": f"{worse}\n<extra_id_1>",
    },
    "Gemini": lambda prompt, better, worse, is_swapped: {
        "contents": [{"parts": [{"text": prompt}]}],
        "completions": [
            {"score": int(text == better), "completion": {"role": "model", "parts": [{"text": text}]}}
            for text in order_sides(better, worse, is_swapped)
        ],
    },
    "Bedrock": lambda prompt, better, worse, is_swapped: {
        "messages": [
            user([{"text": prompt}]),
            {
                "role": "assistant",
                "candidates": [
                    {
                        "content": [{"text": text}],
                        "preferenceLabel": "preferred" if text == better else "non-preferred",
                    }
                    for text in order_sides(better, worse, is_swapped)
                ],
            },
        ]
    },
    "ERNIE": lambda prompt, better, worse, is_swapped: {
        "src": [prompt],
        "tgt": [],
        "response": order_sides([better], [worse], is_swapped),
        "sort": order_sides(1, 0, is_swapped),
    },
    "ranked outputs": lambda prompt, better, worse, _: {
        "instruction": prompt,
        "input": "",
        "output": [better, worse],
    },
    "RewardBench 2": lambda prompt, better, worse, _: {
        "prompt": prompt,
        "chosen": [better],
        "rejected": [worse] * 2,
    },
    "from and content": lambda prompt, better, worse, _: {
        name: [{"from": role, "content": text}]
        for name, role, text in [
            ("context", "user", prompt),
            ("chosen", "gpt", better),
            ("rejected", "gpt", worse),
        ]
    },
}


def build_rows(make_rows):
    results = [make_rows(*texts, bool(index)) for index, texts in enumerate(EXPECTED_TEXTS)]
    return [row for result in results for row in (result if isinstance(result, list) else [result])]


def save_json(directory, document):
    (path := directory / "input.json").write_text(json.dumps(document, indent=1))
    return path


def clean_to_texts(inputs, **settings):
    return [pair.texts for pair in clean(inputs, **settings).pairs]


@pytest.mark.parametrize("name", ROW_FACTORIES)
def test_export_is_read_without_flags(tmp_path, name):
    assert clean_to_texts(save_json(tmp_path, build_rows(ROW_FACTORIES[name]))) == EXPECTED_TEXTS


@pytest.mark.parametrize(
    "name", ["Label Studio JSON-MIN", "Argilla flat label", "AlpacaEval", "ms-swift KTO"]
)
def test_export_is_read_from_csv(tmp_path, name):
    rows = build_rows(ROW_FACTORIES[name])
    with (tmp_path / "input.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert clean_to_texts(tmp_path / "input.csv") == EXPECTED_TEXTS


LAYOUTS = ("task", "flat task", "record", "flat record")


@pytest.mark.parametrize(
    "arguments",
    [
        *((layout, "prompt chosen rejected", "preference", "chosen,rejected") for layout in LAYOUTS),
        ("task", "text text1 text2", "comparison", "left,right"),
        ("task", "question left right", "comparison", "left,right"),
        ("task", "prompt answer1 answer2", "choice", "Answer 1,Answer 2"),
        ("task", "prompt baseline candidate", "best", "Baseline,Candidate"),
        ("flat task", "prompt answer1 answer2", "pw", "left,right", {}, {"label": "a"}),
        ("flat record", "prompt answer1 answer2", "best", "answer1,answer2", {}, {"label": "a"}),
    ],
    ids=str,
)
def test_answers_decide_the_label(arguments):
    assert read_pair_texts(build_annotated_rows(*arguments)) == EXPECTED_TEXTS


def test_answers_after_many_unanswered_rows_decide_the_label():
    pending_row = make_annotated_row({"prompt": "Why?", "chosen": "A", "rejected": "B"}, {}, "flat record")
    rows = build_annotated_rows("flat record", "prompt chosen rejected", "preference", "chosen,rejected")
    assert read_pair_texts([pending_row] * 501 + rows) == EXPECTED_TEXTS
    assert read_pair_texts([pending_row]) == [("Why?", "A", "B")]


@pytest.mark.parametrize(
    "arguments",
    [
        *((layout, "prompt chosen rejected", "is_correct", "yes,no") for layout in LAYOUTS),
        ("flat record", "prompt chosen rejected", "preference", "accepted,rejected"),
        ("task", "prompt chosen rejected", "comparison", "left,right"),
        ("flat task", "prompt chosen rejected", "comparison", "left,right"),
        ("task", "ticket baseline candidate", "comparison", "left,right"),
        ("task", "prompt answer1 answer2", "comparison", "left,right", {"verbosity": "left"}),
    ],
    ids=str,
)
def test_ambiguous_answers_are_refused_with_working_flags(arguments):
    rows, field_names = build_annotated_rows(*arguments), arguments[1].split()
    with pytest.raises(
        PrefsmithError, match="Label Studio" if "task" in arguments[0] else "Argilla"
    ) as error:
        read_pairs(rows)
    message, _, suggestion = str(error.value).partition(".\nThe first rows can be read with ")
    assert ", ".join(map(repr, field_names)) in message
    assert read_pair_texts(rows, **parse_flags(suggestion)) == EXPECTED_TEXTS
    if "chosen" in field_names:
        texts = read_pair_texts(rows, **parse_flags(message.partition("imported labels, give ")[2]))
        assert [chosen for _, chosen, _ in texts] == ["That is mercury.", "It has nine."]


@pytest.mark.parametrize(
    "answers", [{"ranking": ["rejected", "chosen"]}, {"chosen-rating": 1, "rejected-rating": 4}]
)
def test_ranking_or_ratings_reverse_a_reviewed_pair(answers):
    row = make_annotated_row({"prompt": "Why?", "chosen": "A", "rejected": "B"}, answers, "flat record")
    assert read_pair_texts([row]) == [("Why?", "B", "A")]


def test_documents_are_read_without_flags(tmp_path):
    rows = [
        {"prompt": prompt, "chosen": better, "rejected": worse} for prompt, better, worse in EXPECTED_TEXTS
    ]
    pairs = list(read_pairs(save_json(tmp_path, {"physics": rows[:1], "music": rows[1:]})))
    assert [(pair.texts, pair.meta["category"]) for pair in pairs] == list(
        zip(EXPECTED_TEXTS, ["physics", "music"], strict=True)
    )
    assert [pair.meta for pair in read_pairs(save_json(tmp_path, {"examples_v2": rows}))] == [{}, {}]
    comparisons = [
        {"prompt": prompt, "response_a": {"text": worse}, "response_b": {"text": better}}
        | {"annotations": {"model": {"pref": "a"}, "person": {"pref": "b"}}}
        for prompt, better, worse in EXPECTED_TEXTS
    ]
    document = {
        "metadata": {"default_annotator": "person"},
        "annotators": {"person": {}},
        "comparisons": comparisons,
    }
    assert read_pair_texts(save_json(tmp_path, document)) == EXPECTED_TEXTS


def test_six_comparisons_name_each_pair_of_four_predictions():
    row = {"question": "Which?", "preference": [2, 1, 0, 1, 1, 2]} | {
        f"prediction {n}": str(n) for n in range(1, 5)
    }
    assert ["".join(texts[1:]) for texts in read_pair_texts([row])] == ["21", "13", "23", "24", "43"]


@pytest.mark.parametrize(
    ("name", "cells", "expected_roles"),
    [
        (
            "Gemini",
            {"systemInstruction": {"parts": [{"text": "Be "}, {"text": "brief."}]}},
            ["system", "user"],
        ),
        ("Bedrock", {"system": [{"text": "Be brief."}]}, ["system", "user"]),
        ("ERNIE", {"src": ["Hi", "Why?"], "tgt": ["Hello"]}, ["user", "assistant", "user"]),
    ],
)
def test_export_keeps_earlier_turns(name, cells, expected_roles):
    [pair] = read_pairs([ROW_FACTORIES[name](*EXPECTED_TEXTS[0], False) | cells])
    assert [message["role"] for message in pair.prompt] == expected_roles


def test_untyped_image_part_is_kept():
    row = ROW_FACTORIES["Bedrock"](*EXPECTED_TEXTS[0], False)
    row["messages"][0]["content"].append({"image": {"source": "s3://bucket/a.png"}})
    assert [part["type"] for part in next(read_pairs([row])).prompt[0]["content"]] == ["text", "image"]


def test_rating_without_sibling_is_unpaired():
    rows = [make_open_webui_feedback(*EXPECTED_TEXTS[0], False) for _ in range(3)]
    for row in rows[1:]:
        del row["snapshot"]["chat"]["chat"]["history"]["messages"]["bad"]
    rows[2]["data"]["rating"] = -1
    _, feedback = clean(rows).pairs
    assert (feedback.status, feedback.texts[:2], feedback.soft_label) == (
        "unpaired",
        EXPECTED_TEXTS[0][:2],
        0.5,
    )


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("ranked outputs", {"id": "several accepted answers"}),
        ("AlpacaEval", {"preference": 4.5}),
        ("AlpacaEval", {"preference": 0.3}),
        ("Argilla nested label", {"fields": {"prompt": "Why?", "chosen": "Because.", "rejected": "No."}}),
        ("ms-swift", {"images": ["cat.png"], "rejected_images": ["dog.png"], "rejected_response": "No."}),
        ("ms-swift", {"messages": [user("Why?")]}),
        ("RewardBench 2", {"chosen": ["Step one.", "Step two."]}),
        ("ERNIE", {"src": ["Hi", "Why?"]}),
        ("Argilla nested label", {"responses": {"more_toxic": [{"user_id": "u", "value": "response_1"}]}}),
        ("Label Studio", {"data": {"prompt": "Why?", "chosen": "Because.", "rejected": "No."}}),
        (
            "Label Studio",
            {"annotations": [{"result": [{"type": "pairwise", "value": {"selected": "left"}}] * 2}]},
        ),
    ],
)
def test_similar_file_is_refused(name, cells):
    with pytest.raises(PrefsmithError):
        clean([row | cells for row in build_rows(ROW_FACTORIES[name])])


@pytest.mark.parametrize("key", ["test", "validation", "filtered"])
def test_splits_of_one_document_are_not_mixed(tmp_path, key):
    rows = [
        {"prompt": prompt, "chosen": better, "rejected": worse} for prompt, better, worse in EXPECTED_TEXTS
    ]
    path = save_json(tmp_path, {key: rows[:1], "train_set": rows[1:]})
    with pytest.raises(PrefsmithError, match="--columns rows=train_set"):
        clean(path)


def make_summary_row(prompt, better, worse, is_swapped):
    summaries = [{"text": text, "policy": "some policy"} for text in order_sides(better, worse, is_swapped)]
    return {"info": {"id": "a b", "post": prompt}, "summaries": summaries, "choice": int(is_swapped)}


@pytest.mark.parametrize(
    "columns",
    [
        "responses=summaries,winner=choice",
        "responses=summaries[*].text,winner=choice",
        "response_a=summaries.0.text,response_b=summaries[-1].text,winner=[choice, choice]",
    ],
)
@pytest.mark.parametrize("serialize", [list, json.dumps])
def test_paths_select_nested_values(columns, serialize):
    rows = [row | {"summaries": serialize(row["summaries"])} for row in build_rows(make_summary_row)]
    assert read_pair_texts(rows, columns=f"prompt=info.post,{columns}", winner_values="0,1") == EXPECTED_TEXTS


def test_winner_of_list_is_paired_only_with_each_loser():
    rows = [{"prompt": "Why?", "responses": ["X", "Y", "Z"], "best": label} for label in ("b", "tie", None)]
    assert read_pair_texts(rows, columns="responses=responses,winner=best") == [
        ("Why?", "Y", "X"),
        ("Why?", "Y", "Z"),
    ]


def test_rows_path_starts_at_document_and_can_filter(tmp_path):
    rows = [{"prompt": p, "chosen": c, "rejected": r, "split": "train"} for p, c, r in EXPECTED_TEXTS]
    path = save_json(tmp_path, {"data": [*rows, rows[0] | {"split": "test"}]})
    assert read_pair_texts(path, columns="rows=data[?split == 'train']") == EXPECTED_TEXTS


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("info[0", "valid JMESPath"),
        ("other[0]", "no input has that column"),
        ("abs(choice[0] || info) | @", "fails on"),
    ],
)
def test_invalid_path_is_explained(path, message):
    with pytest.raises(PrefsmithError, match=message):
        clean(build_rows(make_summary_row), columns={"prompt": path, "responses": "summaries"})


@pytest.mark.parametrize(
    "make_rows",
    [
        make_summary_row,
        lambda prompt, better, worse, _: {"bad_reply": worse, "good_reply": better, "ask": prompt},
        lambda prompt, better, worse, is_swapped: (
            {"topic": prompt, "judge_pick": "B" if is_swapped else "A"}
            | name_sides("modelA_text", "modelB_text", better, worse, is_swapped)
        ),
        lambda prompt, better, worse, is_swapped: (
            {"prompt": prompt, "gold": "b" if is_swapped else "a"}
            | name_sides("response_a", "response_b", better, worse, is_swapped)
        ),
        lambda prompt, better, worse, _: {
            "q": prompt,
            "drafts": [{"text": worse, "rank": 2}, {"text": better, "rank": 1}],
        },
        lambda prompt, better, worse, _: [
            {"query": prompt, "reply": text, "quality": int(text == better)} for text in (worse, better)
        ],
    ],
    ids=range(6),
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_suggested_flags_read_the_file(tmp_path, make_rows, is_nested):
    rows = build_rows(make_rows)
    path = save_json(tmp_path, {"version": 1, "results": rows} if is_nested else rows)
    with pytest.raises(PrefsmithError, match=r"chosen: +'That is mercury.'") as error:
        clean(path)
    settings = parse_flags(str(error.value).partition("can be read with ")[2])
    assert clean_to_texts(path, **settings) == EXPECTED_TEXTS


def test_no_flags_are_suggested_if_none_work():
    with pytest.raises(PrefsmithError) as error:
        clean([{"title": "A short note", "body": "It has no responses."}])
    assert "can be read with" not in str(error.value)


def test_suggestion_hides_personal_data():
    with pytest.raises(PrefsmithError, match=r"Write to \[EMAIL\]"):
        clean([{"ask": "Write to ann.lee@gmail.com", "good": "I did that.", "bad": "I will not."}])


def test_value_that_is_a_known_name_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "input.csv").write_text(
        "case,good_action,bad_action\nvague,answer,refuse\nsafe,help,refuse\n"
    )
    with pytest.raises(PrefsmithError, match="the columns are 'case'"):
        clean(tmp_path / "input.csv")


def test_fullwidth_number_is_read():
    row = {"prompt": "Why?", "chosen": "A", "rejected": "B", "weight": "\uff11\uff0e\uff15"}
    assert next(read_pairs([row])).weight == 1.5


def test_missing_header_is_named(tmp_path):
    (tmp_path / "input.csv").write_text("".join(",".join(texts) + ",(a)\n" for texts in EXPECTED_TEXTS))
    with pytest.raises(PrefsmithError, match="seems to have no header"):
        clean(tmp_path / "input.csv")


@pytest.mark.parametrize("indent", [None, 1])
def test_lone_surrogate_drops_only_its_row(tmp_path, indent):
    rows = [
        {"prompt": p, "chosen": c, "rejected": r}
        for p, c, r in [*EXPECTED_TEXTS, ("Why?", "Cut \ud83d", "No.")]
    ]
    (tmp_path / "input.json").write_text(json.dumps(rows, indent=indent))
    result = clean(tmp_path / "input.json")
    [dropped_row] = result.dropped_rows
    assert (result.kept, dropped_row.row) == (2, 3) and "half a surrogate pair" in dropped_row.detail


def test_preview_shows_pairs_and_writes_nothing(tmp_path):
    path = save_json(
        tmp_path, [*build_rows(make_label_studio_task), make_label_studio_task("\x1b[2J", "", "A", False)]
    )
    text = str(preview(path))
    assert "read as Label Studio JSON" in text and "2 usable, 1 empty_response" in text
    assert "  chosen:    'It has four.'" in text and "\x1b" not in text
    assert list(tmp_path.iterdir()) == [path]


def mutate_value(value, rng):
    """Return a copy of `value` in which one random node is replaced with a value of another type."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice([None, 0, 1.5, True, "", "a b", "[1]", [], [None], [[1], "x"], {}, {"role": 1}])
    copy = value.copy()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    copy[key] = mutate_value(value[key], rng)
    return copy


def test_mutated_exports_are_read_or_refused_without_crash():
    rng = random.Random(0)
    outcomes = Counter()
    for make_rows in [*ROW_FACTORIES.values(), make_summary_row] * 4:
        rows = [mutate_value(row, rng) for row in build_rows(make_rows)]
        try:
            outcomes[bool(list(read_pairs([rows], undecided=True)))] += 1
        except PrefsmithError:
            outcomes["refused"] += 1
    assert outcomes[True] and outcomes["refused"]
