"""Text in the chat templates that TRL ships is parsed back into messages."""

from pathlib import Path

import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st
from support import SMOL, make_assistant_message, make_user_message
from transformers import AutoTokenizer

from prefsmith import PrefsmithError
from prefsmith.inference.conversations import ConversationEncoder
from prefsmith.model.chat_templates import freeze_template_date
from prefsmith.model.rendering import Renderer
from prefsmith.model.template_parser import ChatTemplateParser

LLAMA_CONTROL_TOKENS = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
# BOS, EOS, and other control tokens.
CONTROL_TOKENS_BY_FAMILY = {
    "smollm2": ["<|im_start|>", "<|im_end|>"],
    "qwen2_5": [None, "<|im_end|>"],
    "qwen3": [None, "<|im_end|>"],
    "llama3": LLAMA_CONTROL_TOKENS,
    "llama3_2": LLAMA_CONTROL_TOKENS,
    "gemma3": ["<bos>", "<end_of_turn>", "<start_of_turn>"],
    "mistral": ["<s>", "</s>", "[INST]", "[/INST]"],
    "phi3": ["<s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"],
}
MESSAGES = [
    make_user_message("Why?"),
    make_assistant_message("Because."),
    make_user_message("Sure?"),
    make_assistant_message("Yes,\n\nquite."),
]
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}


def create_renderer(family):
    bos, eos, *control_tokens = CONTROL_TOKENS_BY_FAMILY.get(family, CONTROL_TOKENS_BY_FAMILY["qwen3"])
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(control_tokens, special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": eos} | ({"bos_token": bos} if bos else {}))
    tokenizer.bos_token = bos
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{family}.jinja").read_text()
    return Renderer(tokenizer, 4096)


@pytest.fixture(scope="module")
def smol_renderer():
    return create_renderer("smollm2")


def encode_to_lists(encoder, *conversations):
    return [token_ids.tolist() for token_ids in encoder.encode_conversations(conversations)]


@pytest.mark.parametrize("family", CONTROL_TOKENS_BY_FAMILY)
def test_all_input_forms_of_a_conversation_encode_identically(family, smol_renderer):
    renderer = create_renderer(family)
    bos, eos = renderer.tokenizer.bos_token or "", renderer.tokenizer.eos_token
    for messages in (MESSAGES[2:], MESSAGES, [SYSTEM_MESSAGE, *MESSAGES]):
        full_text = renderer.apply_template(messages)
        prompt = renderer.apply_template(messages[:-1], add_generation_prompt=True)
        reply = messages[-1]["content"]
        input_forms = [
            full_text,
            full_text.removeprefix(bos),
            bos + full_text,
            prompt + reply + eos,
            prompt + reply,
        ]
        input_forms.append({"prompt": prompt, "response": reply + eos})
        encoder = ConversationEncoder(renderer, None)
        assert encode_to_lists(encoder, *input_forms) == encode_to_lists(encoder, messages) * len(input_forms)
        # These two templates merge the system prompt into a user message.
        if messages[0] != SYSTEM_MESSAGE or family not in ("gemma3", "mistral"):
            policy_encoder = ConversationEncoder(smol_renderer, renderer)
            assert encode_to_lists(policy_encoder, *input_forms) == encode_to_lists(
                policy_encoder, messages
            ) * len(input_forms)


@pytest.mark.parametrize("family", ["llama3", "gemma3", "mistral", "phi3"])
def test_text_in_another_template_is_rejected_without_policy(family, smol_renderer):
    renderer = create_renderer(family)
    for conversation in (
        renderer.apply_template(MESSAGES),
        {"prompt": renderer.apply_template(MESSAGES[:1], add_generation_prompt=True), "response": "Hi"},
        "Hi",
    ):
        with pytest.raises(PrefsmithError, match="--policy"):
            ConversationEncoder(smol_renderer, None).encode_conversations([conversation])


@pytest.mark.parametrize("family", ["glm4_7", "nemotron_3_nano", "qwen3_thinking_2507"])
def test_think_tag_opened_by_prompt_is_part_of_reply(family):
    renderer = create_renderer(family)
    *history, reply = ChatTemplateParser(renderer).parse_messages(
        renderer.apply_template(MESSAGES[:3], add_generation_prompt=True), "Hm.</think>Yes."
    )
    assert history == MESSAGES[:3] and reply["content"].replace("\n", "") == "<think>Hm.</think>Yes."


def test_padding_on_either_side_is_ignored(smol_renderer):
    encoder = ConversationEncoder(smol_renderer, None)
    text, padding = smol_renderer.apply_template([SYSTEM_MESSAGE, *MESSAGES]), "<|endoftext|>" * 3
    expected = encode_to_lists(encoder, text)
    assert encode_to_lists(encoder, padding + text, text + padding) == expected * 2
    with pytest.raises(PrefsmithError, match="start is cut off"):
        encoder.encode_conversations([padding + text[20:]])


def test_text_rendered_with_another_date_is_parsed():
    renderer = create_renderer("llama3_2")
    assert (
        ChatTemplateParser(renderer).parse_messages(
            renderer.apply_template(MESSAGES, date_string="1 May 2001")
        )
        == MESSAGES
    )


def test_frozen_template_renders_constant_date():
    renderer = create_renderer("llama3_2")
    freeze_template_date(renderer.tokenizer)
    assert "Today Date: 26 Jul 2024" in renderer.apply_template(MESSAGES)


def test_tool_turns_are_accepted_only_in_reward_model_template(smol_renderer):
    tool_call_message = make_assistant_message("") | {
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    }
    messages = [
        make_user_message("Go"),
        tool_call_message,
        {"role": "tool", "content": "3"},
        make_assistant_message("3"),
    ]
    llama_renderer = create_renderer("llama3_2")
    encoder = ConversationEncoder(llama_renderer, None)
    text = llama_renderer.apply_template(messages)
    assert (
        encode_to_lists(encoder, text, text.removeprefix(LLAMA_CONTROL_TOKENS[0]))
        == encode_to_lists(encoder, messages) * 2
    )
    with pytest.raises(PrefsmithError, match="other turns"):
        ConversationEncoder(smol_renderer, llama_renderer).encode_conversations([text])
    with pytest.raises(PrefsmithError, match="does not end with the assistant"):
        encoder.encode_conversations([llama_renderer.apply_template(MESSAGES[:3])])


def test_omitted_role_is_rejected_and_trailing_tool_result_is_ignored():
    encoder = ConversationEncoder(create_renderer("qwen3"), None)
    with pytest.raises(PrefsmithError, match="leaves out the role 'usr'"):
        encoder.encode_conversations([[{"role": "usr", "content": "Why?"}, make_assistant_message("So.")]])
    tool_call_message = make_assistant_message("") | {
        "tool_calls": [{"function": {"name": "f", "arguments": {}}}]
    }
    rollout = {"prompt": MESSAGES[:1], "response": [tool_call_message, {"role": "tool", "content": "3"}]}
    assert encode_to_lists(encoder, rollout) == encode_to_lists(encoder, [MESSAGES[0], tool_call_message])


def test_same_delimiters_with_different_prefix_require_policy(smol_renderer):
    qwen_renderer = create_renderer("qwen3")
    with pytest.raises(PrefsmithError, match="--policy"):
        ConversationEncoder(smol_renderer, None).encode_conversations(
            [qwen_renderer.apply_template(MESSAGES)]
        )
    encoder = ConversationEncoder(smol_renderer, qwen_renderer)
    prompt = qwen_renderer.apply_template(MESSAGES[:1], add_generation_prompt=True)
    rollout = {"prompt": prompt, "response": "<think>\n\n</think>\n\nBecause."}
    assert encode_to_lists(encoder, rollout) == encode_to_lists(encoder, MESSAGES[:2])


def test_overlong_prompt_fails_before_all_rollouts_are_rendered(smol_renderer):
    rollouts = iter([{"prompt": "word " * 100_000, "response": "So."}] * 100)
    with pytest.raises(PrefsmithError, match="over the limit"):
        ConversationEncoder(smol_renderer, None).encode_conversations(rollouts)
    assert len(list(rollouts)) > 90


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "user\n", "assistant\n", "\n", "a", " "])))
def test_response_cannot_forge_turns_if_prompt_is_known(smol_renderer, pieces):
    encoder = ConversationEncoder(smol_renderer, None)
    response = "".join(pieces) + "."
    prompt = smol_renderer.apply_template(MESSAGES[:1], add_generation_prompt=True)
    conversation = encoder.split_prompt_and_response(
        prompt + response + "<|im_end|>", prompt.replace("Why?", "Why ?")
    )
    assert encode_to_lists(encoder, conversation) == encode_to_lists(
        encoder, [MESSAGES[0], make_assistant_message(response)]
    )
