"""--reasoning holds for every form of input, and is saved with a trained model."""

from copy import deepcopy
from pathlib import Path

import pytest
import trl
from support import (
    load_small_tokenizer,
    make_assistant_message,
    make_pair,
    make_user_message,
    read_jsonl,
)

import prefsmith
from prefsmith import Pair, PrefsmithError, RewardModel
from prefsmith.core.settings.evaluation import EvalSettings
from prefsmith.core.settings.model import ModelSettings
from prefsmith.inference.conversations import ConversationEncoder
from prefsmith.inference.reward_backends import open_reward_backend
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.rendering import Renderer

PROMPT = [make_user_message("Why?")]
TOOL_CALL = make_assistant_message("") | {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
TOOL_RESULT = {"role": "tool", "content": "3"}


def create_renderer(family, reasoning=None):
    tokenizer = deepcopy(load_small_tokenizer())
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{family}.jinja").read_text()
    renderer = Renderer(tokenizer, 4096)
    renderer.reasoning = reasoning
    return renderer


def get_model_input(encoder, conversation):
    return encoder.decode_tokens(encoder.encode_conversations([conversation])[0].tolist())


@pytest.mark.parametrize(
    ("family", "completion"),
    [
        ("qwen3", "<think>\nThought.\n</think>\n\nAnswer."),
        ("qwen3_8", "Thought.\n</think>\n\nAnswer."),
        ("gptoss", "analysisThought.assistantfinalAnswer."),
    ],
)
@pytest.mark.parametrize("reasoning", [None, "keep", "strip"])
def test_policy_thinking_is_found_with_text_and_message_prompts(family, completion, reasoning):
    policy_renderer = create_renderer(family)
    encoder = ConversationEncoder(create_renderer("smollm2", reasoning), policy_renderer)
    prompt_text = policy_renderer.apply_template(PROMPT, add_generation_prompt=True)
    for conversation in (
        prompt_text + completion,
        {"prompt": prompt_text, "response": completion},
        {"prompt": PROMPT, "response": completion},
        {"prompt": PROMPT, "response": [make_assistant_message(completion)]},
        [*PROMPT, make_assistant_message(completion)],
    ):
        reply = get_model_input(encoder, conversation).partition("assistant\n")[2].replace("\n", "")
        assert reply == ("" if reasoning == "strip" else "<think>Thought.</think>") + "Answer.<|im_end|>"


@pytest.mark.parametrize(
    ("enable_thinking", "completion"),
    [(True, "Visible."), (False, "Visible.</think>Fine."), (False, "<think>Visible.</think>Fine.")],
)
def test_policy_cannot_hide_its_answer_in_a_block_that_is_not_thinking(enable_thinking, completion):
    renderer = create_renderer("qwen3_5_think", "strip")
    prompt = renderer.apply_template(PROMPT, add_generation_prompt=True, enable_thinking=enable_thinking)
    rollout = {"prompt": prompt, "response": completion}
    assert "Visible." in get_model_input(ConversationEncoder(renderer, None), rollout)


def test_tool_turns_follow_reasoning_or_are_rejected():
    messages = [*PROMPT, TOOL_CALL | {"thinking": "Plan."}, TOOL_RESULT, make_assistant_message("3")]
    assert "Plan." in create_renderer("qwen2_5", "keep").render_conversation(messages, None)
    assert (
        create_renderer("llama3_1", "keep").render_conversation(messages, None).reason == "template_refused"
    )
    renderer = create_renderer("qwen3_8", "keep")
    text = renderer.apply_template(messages)
    renderer.reasoning = "strip"
    assert "Plan." in text and "Plan." not in renderer.apply_template(messages)
    tool_text = text.replace("<|im_start|>user\n<tool_response>", "<|im_start|>tool\n")
    with pytest.raises(PrefsmithError, match="--reasoning strip cannot edit"):
        ConversationEncoder(renderer, None).encode_conversations([tool_text])


@pytest.mark.parametrize(
    "create_reply",
    [
        lambda text: make_assistant_message("42") | {"reasoning_content": text},
        lambda text: make_assistant_message(
            [{"type": "thinking", "thinking": text}, {"type": "text", "text": "42"}]
        ),
    ],
    ids=["field", "part"],
)
def test_keep_scores_pairs_that_differ_only_in_thinking(tmp_path, tiny_reward_model, create_reply):
    pair = Pair(PROMPT, [create_reply("I checked.")], [create_reply("I guessed.")])
    result = prefsmith.score(tiny_reward_model, [pair], tmp_path / "out.jsonl", reasoning="keep")
    (row,) = read_jsonl(result.output)
    assert not result.unscored and row["score_chosen"] != row["score_rejected"]


def test_trained_model_keeps_its_setting_unless_overridden(tmp_path, tiny_base):
    def compute_difference(**settings):
        model = RewardModel(output, dtype="float32", **settings)
        first, second = model.score(
            {"prompt": "Why?", "response": text} for text in ("<think>Hm.</think>So.", "So.")
        )
        return first - second

    def get_fingerprint(model, reasoning):
        return PretrainedModelLoader(model, ModelSettings(reasoning=reasoning)).fingerprint

    pairs = [make_pair(chosen="<think>Well.</think>Because.")]
    output = prefsmith.train(pairs, tiny_base, tmp_path / "out", tune="head", reasoning="strip").output
    assert compute_difference() == 0 != compute_difference(reasoning="keep")
    assert (
        get_fingerprint(output, None) == get_fingerprint(output, "strip") != get_fingerprint(output, "keep")
    )
    assert get_fingerprint(tiny_base, None) == PretrainedModelLoader(tiny_base).weights_fingerprint
    assert get_fingerprint(tiny_base, None) != get_fingerprint(tiny_base, "strip")


def test_eval_applies_reasoning_before_it_calls_a_server(tiny_reward_model):
    replies = map(make_assistant_message, ("<think>Hm.</think>So.", "So."))
    conversations = [([*PROMPT, reply], None) for reply in replies]
    with prefsmith.serve(tiny_reward_model, port=0, dtype="float32") as server:
        default_backend, strip_backend = (
            open_reward_backend(f"{tiny_reward_model}@{server.url}", EvalSettings(reasoning=reasoning))
            for reasoning in (None, "strip")
        )
        first, second = default_backend.compute_rewards(conversations, int)
        assert first != pytest.approx(second, abs=1e-4)
        assert strip_backend.compute_rewards(conversations, int) == pytest.approx([second] * 2, abs=1e-4)
    assert "reasoning" in strip_backend.settings.keys() - default_backend.settings.keys()
