"""The export formats of other tools, each declared as JMESPath expressions that give standard rows.

A declaration is tried on a table in whose first rows the standard schemas find no labelled pair, and on one
that has the answers of an annotation tool.
"""

from dataclasses import dataclass, field
from itertools import combinations


@dataclass(frozen=True, eq=False)
class Export:
    """An export format.

    Args:
        condition: True for a row of this format. It must be false for a row that only resembles one.
        rows: The standard row, or list of rows, for one row of this format.
        columns: Roles of the columns in `rows`, as for `--columns`.
        assumption: What the file does not state, and the user is therefore told.
    """

    name: str
    condition: str
    rows: str
    columns: dict[str, str] = field(default_factory=dict)
    assumption: str = ""


@dataclass(frozen=True)
class AnnotationTool:
    """A layout of an annotation tool's exports. Its answers override the labels that were imported into it.

    Args:
        key: A key that every row has.
        condition: True for a row of this layout, with or without answers.
        fields: The object of the fields that were imported.
        answers: The object of each question's submitted answers.
        container: The key that holds the fields if they are nested.
        has_pairwise_questions: Whether a question with the answers "left" and "right" asks for a preference.
    """

    name: str
    key: str
    condition: str
    fields: str
    answers: str
    container: str = ""
    has_pairwise_questions: bool = False


def _build_text_list_test(path: str) -> str:
    """Return a condition that `path` is a non-empty list of strings."""
    return f"type({path}) == 'array' && {path} && !({path}[?type(@) != 'string'])"


# The name of a question whose answer is an explanation or the worse response.
EXCLUDED_QUESTION = "(?i).*(reason|rationale|why|comment|expla|wors|less|least).*"

_ARGILLA_RECORD = "select_keys(@, '^(_server_id|external_id)$')"
_ARGILLA_FIELDS = r"(fields || omit_keys(@, '.*[.-](responses|suggestion).*'))"
_ARGILLA_ANSWERS = f"omit_keys(get_argilla_answers(@), '{EXCLUDED_QUESTION}')"
_ARGILLA_RANKINGS = f"values(select_keys({_ARGILLA_ANSWERS}, '(?i)prefer|rank'))"
_ARGILLA_RATED_FIELD = r"(generations?-\d+|chosen|rejected)"
_ARGILLA_RATINGS = f"list_entries(select_keys(get_argilla_answers(@), '^{_ARGILLA_RATED_FIELD}-rating$'))"

_HAS_ONLY_ROW_LISTS = "!(values(@)[?type(@) != 'array']) && !(values(@)[] | [?type(@) != 'object'])"
_OPEN_WEBUI_TREE = "snapshot.chat.chat.history.messages, meta.message_id"

ANNOTATION_TOOLS = (
    AnnotationTool(
        "Label Studio JSON",
        "annotations",
        "type(data) == 'object' && type(annotations) == 'array'",
        "merge(data, {task_id: id})",
        "get_task_answers(annotations)",
        container="data",
        has_pairwise_questions=True,
    ),
    AnnotationTool(
        "Label Studio JSON-MIN or CSV",
        "annotation_id",
        "select_keys(@, '^annotator$')",
        "@",
        "get_flat_task_answers(@)",
        has_pairwise_questions=True,
    ),
    AnnotationTool(
        "Argilla export", "_server_id", _ARGILLA_RECORD, _ARGILLA_FIELDS, "get_argilla_answers(@)", "fields"
    ),
    AnnotationTool(
        "Argilla 1.x export",
        "external_id",
        f"{_ARGILLA_RECORD} && get_argilla_answers(@)",
        _ARGILLA_FIELDS,
        "get_argilla_answers(@)",
        "fields",
    ),
)

EXPORTS = (
    Export(
        "Argilla ranking question",
        f"{_ARGILLA_RECORD} && length({_ARGILLA_RANKINGS}) <= `1`",
        f"""add_defaults({_ARGILLA_RANKINGS}[].{{ranking: @}}, {{fields: {_ARGILLA_FIELDS}}})[]
            .merge(fields, {{responses: list_ranked_fields(fields, ranking)}})""",
        {"responses": "responses"},
    ),
    Export(
        "Argilla ratings from distilabel",
        _ARGILLA_RECORD,
        f"""merge(omit_keys({_ARGILLA_FIELDS}, '{_ARGILLA_RATED_FIELD}.*'), {{responses:
            add_defaults({_ARGILLA_RATINGS}, {{fields: {_ARGILLA_FIELDS}}})[]
            .{{response: get_value(fields, remove_suffix(key, '-rating')), score: avg(value)}}}})""",
        {"responses": "responses"},
    ),
    Export(
        "Open WebUI feedback",
        "type == 'rating' && meta.message_id && type(snapshot.chat.chat.history.messages) == 'object'",
        f"""add_defaults(
            add_defaults(list_siblings({_OPEN_WEBUI_TREE})[?role == 'assistant' && content]
                .{{response_b: content}}, {{
                response_a: get_value({_OPEN_WEBUI_TREE}).content,
                winner: get_value(`{{"1": "a", "-1": "b"}}`, to_string(data.rating))}})
            || [{{response: get_value({_OPEN_WEBUI_TREE}).content,
                thumbs: get_value(`{{"1": "up", "-1": "down"}}`, to_string(data.rating))}}], {{
            feedback_id: id,
            feedback: data,
            system: snapshot.chat.chat.params.system || snapshot.chat.chat.system,
            prompt: list_ancestors({_OPEN_WEBUI_TREE})[]
                .{{role: role, content: content, images: files[?type == 'image'].url || null}}}})""",
        assumption="a response that is rated up beats its siblings, and one that is rated down loses to them",
    ),
    Export(
        "ms-swift pairs",
        """messages[-1].role && messages[-1].role != 'user'
            && (rejected_response != null || rejected_messages)
            && (!rejected_images || rejected_images == images)
            && (!rejected_videos || rejected_videos == videos)
            && (!rejected_audios || rejected_audios == audios)
            && (!rejected_tools || rejected_tools == tools)""",
        """merge(omit_keys(@, 'messages|rejected_(messages|response|images|videos|audios|tools)'),
            {chosen: messages, rejected: rejected_messages || rejected_response})""",
    ),
    Export(
        "AlpacaEval annotations",
        """instruction && output_1 != null && output_2 != null && annotator
            && select_keys(@, '^(generator_2|price_per_example)$')
            && !([to_number(preference)][?@ > `2` || @ > `0` && @ < `1`])""",
        """merge(@, {winner: [to_number(preference)][?@ == `0` || @ >= `1`]
            | map(&(@ == `0` || @ == `1.5`) && 'tie' || @ < `1.5` && 'a' || 'b', @)[0]})""",
        {"winner": "winner"},
    ),
    Export(
        "Gemini preference tuning",
        "contents[0].parts && completions[0].completion.parts",
        """merge(omit_keys(@, 'contents|system_?[iI]nstruction'), {
            system: join('', (system_instruction || systemInstruction).parts[].text || `[]`),
            prompt: add_defaults(contents, {role: 'user'})})""",
    ),
    Export(
        "Amazon Bedrock DPO",
        "messages[-1].candidates[0].preferenceLabel",
        """merge(omit_keys(@, 'messages'), {
            system: join('', system[].text || `[]`),
            prompt: messages[:-1],
            responses: messages[-1].candidates[].{
                response: {role: 'assistant', content: content},
                score: get_value(`{"preferred": 1, "non-preferred": 0}`, preferenceLabel)}})""",
    ),
    Export(
        "PaddleNLP and ERNIE DPO",
        f"""{_build_text_list_test("src")} && type(tgt) == 'array' && length(src[1:]) == length(tgt)
            && response && sort""",
        """merge(omit_keys(@, 'src|tgt|response|sort'),
            {history: zip_lists(src, tgt), prompt: src[-1], responses: response, scores: sort})""",
    ),
    Export(
        "LLaMA-Factory ranked outputs",
        f"""instruction && type(input) == 'string' && !omit_keys(@, 'instruction|input|output|history|system')
            && {_build_text_list_test("output")} && output[1:]""",
        "merge(omit_keys(@, 'output'), {responses: output, ranks: list_positions(output)})",
        assumption="the items of 'output' are sorted from best to worst",
    ),
    Export(
        "RewardBench 2",
        f"""type(prompt) == 'string'
            && {_build_text_list_test("chosen")} && {_build_text_list_test("rejected")}
            && (length(chosen) == `1` || num_correct == length(chosen))""",
        """add_defaults(chosen[].{chosen: @}, omit_keys(@, 'chosen'))[]
            .add_defaults(rejected[].{rejected: @}, omit_keys(@, 'rejected'))[]""",
    ),
    Export(
        "AnnotatedPairs",
        "comparisons[0].annotations && get_value(annotators, metadata.default_annotator) != null",
        """add_defaults(comparisons, {annotator: metadata.default_annotator})[].{
            id: id, prompt: prompt, annotator: annotator, winner: get_value(annotations, annotator).pref,
            response_a: response_a.text, response_b: response_b.text}""",
    ),
    Export(
        "four predictions with six comparisons",
        r"""question && length(select_keys(@, '^prediction [1-4]$')) == `4`
            && !omit_keys(@, 'question|prediction [1-4]|preference|id')
            && length(preference[?@ == `0` || @ == `1` || @ == `2`] || `[]`) == `6` && !(preference[6:])""",
        "[{}]".format(
            ", ".join(
                f"""{{prompt: question, response_a: "prediction {first}", response_b: "prediction {second}",
                    winner: get_value(`{{"1": "a", "2": "b", "0": "tie"}}`,
                        to_string(preference[{index}]))}}"""
                for index, (first, second) in enumerate(combinations(range(1, 5), 2))
            )
        ),
        assumption="'preference' compares 1v2, 1v3, 1v4, 2v3, 2v4 and 3v4, and that 0 is a tie",
    ),
    Export(
        "a list of rows under one key",
        f"length(@) == `1` && {_HAS_ONLY_ROW_LISTS}",
        "values(@)[]",
    ),
    Export(
        "lists of rows by category",
        f"""length(@) > `1` && !select_keys(@, '(?i)train|test|dev|val|reject|drop|filter|discard')
            && {_HAS_ONLY_ROW_LISTS}""",
        "list_entries(@)[].add_defaults(value, {category: key})[]",
        assumption="the lists under all its keys belong to one data set",
    ),
)
