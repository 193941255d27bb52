"""Properties of rollout parsing and of --reasoning, for every chat template that TRL ships."""

import random
import re
from functools import cache
from pathlib import Path

import pytest
import trl
from jinja2 import TemplateError
from support import make_assistant_message, make_user_message
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from prefsmith.inference.conversations import ConversationEncoder
from prefsmith.model.reasoning import split_think_block
from prefsmith.model.rendering import Renderer
from prefsmith.model.template_parser import ChatTemplateParser

TEMPLATE_PATHS = {path.stem: path for path in (Path(trl.__file__).parent / "chat_templates").glob("*.jinja")}
# `make test` runs one template for each way to mark thinking, and `make test-all` all of them.
QUICK_TEMPLATES = {"deepseek_r1_distill", "gemma4_v10", "glm4moe", "gptoss", "laguna", "qwen3_8", "smollm3"}
TEMPLATES = [
    pytest.param(name, marks=[] if name in QUICK_TEMPLATES else pytest.mark.slow)
    for name in sorted(TEMPLATE_PATHS)
]
CONTROL_TOKEN_PATTERN = re.compile(
    r"<[|\uff5c][^\s<>'\"]+?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|SYSTEM_PROMPT|THINK|gMASK)\]"
)
MODES = [{}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}]
WORDS = ["user", "assistant", "final", "analysis", "think", "a\n\nb", "é", "<b>", "{{ x }}", "1."]
THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@cache
def create_renderer(name):
    template = TEMPLATE_PATHS[name].read_text()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel({"<unk>": 0}, "<unk>")),
        chat_template=template,
        bos_token="<BOS>",
        eos_token="<EOS>",
        pad_token="<PAD>",
        extra_special_tokens=sorted(set(CONTROL_TOKEN_PATTERN.findall(template))),
    )
    return Renderer(tokenizer, 4096, keep_template=True, keep_pad_token=True)


def render_text(renderer, messages, **options):
    """Render as a trainer does. Some multimodal templates take only lists of content parts."""
    with_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages
    ]
    return renderer.tokenizer.apply_chat_template(
        messages if can_render_strings(renderer) else with_parts, tokenize=False, **options
    )


@cache
def can_render_strings(renderer):
    try:
        return "Hi" in renderer.render_template([make_user_message("?"), make_assistant_message("Hi")])
    except TemplateError:
        return False


def generate_text(rng):
    return f"T{rng.randrange(10**6)} {' '.join(rng.choices(WORDS, k=rng.randrange(3)))} end"


def generate_conversation(rng):
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 2)
    return [{"role": role, "content": generate_text(rng)} for role in roles]


def has_system_turn(renderer):
    """False if the template rejects a system message, or merges it into a user message."""
    messages = [{"role": "system", "content": "@"}, make_user_message("#"), make_assistant_message("$")]
    try:
        text = render_text(renderer, messages)
    except TemplateError:
        return False
    return text.count("@") == 1 and bool(text[text.index("@") + 1 : text.rindex("#")].strip())


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendered_rollout_parses_to_its_messages(name):
    renderer, rng = create_renderer(name), random.Random(name)
    parser = ChatTemplateParser(renderer)
    keeps_system_message = has_system_turn(renderer)
    # Mistral Medium rejects a low effort.
    effort_mode = {"reasoning_effort": "high" if name.startswith("mistral_medium") else "low"}
    for mode in [*MODES, effort_mode] * 2:
        messages = [
            item for item in generate_conversation(rng) if keeps_system_message or item["role"] != "system"
        ]
        left_padding, right_padding = (rng.choice(["<PAD>", "<EOS>"]) * rng.randrange(3) for _ in range(2))
        text = render_text(renderer, messages, **mode)
        # In thinking mode, DeepSeek's training templates open a block in each reply and never close it.
        if f"<think>{messages[-1]['content']}" in text:
            continue
        assert parser.parse_messages(left_padding + text + right_padding) == messages

        prompt = left_padding + render_text(renderer, messages[:-1], add_generation_prompt=True, **mode)
        answer, thinking = messages[-1]["content"], None
        completion = answer
        if prompt.rstrip().endswith("<think>"):
            thinking = generate_text(rng)
            completion = f"{thinking}\n</think>\n\n{answer}"
        for parts in ((prompt, completion + "<EOS>"), (prompt + completion + right_padding,)):
            *history, reply = parser.parse_messages(*parts)
            assert (history, split_think_block(reply["content"])) == (messages[:-1], (thinking, answer))


@pytest.mark.parametrize("name", TEMPLATES)
def test_thinking_in_the_templates_own_markup_is_recognized(name):
    renderer = create_renderer(name)
    reply = make_assistant_message("Answer.") | dict.fromkeys(THINKING_FIELDS, "Thought.")
    text = render_text(renderer, [make_user_message("Why?"), reply])
    content = ChatTemplateParser(renderer).parse_messages(text)[-1]["content"]
    assert split_think_block(content) == ("Thought." if "Thought." in text else None, "Answer.")
    if "Thought." in text:
        (rendered_texts,) = ConversationEncoder(renderer, None).render_in_chunks([text], None, 1)
        assert rendered_texts == [text]


@pytest.mark.parametrize("name", TEMPLATES)
def test_reasoning_setting_decides_what_the_template_shows(name, monkeypatch):
    renderer = create_renderer(name)
    if not can_render_strings(renderer):
        pytest.skip("a reward model cannot use a template that renders only content parts")

    def render_reply(content, **fields):
        return renderer.apply_template([make_user_message("Why?"), make_assistant_message(content) | fields])

    def render_forms():
        return {
            render_reply("<think>Thought.</think>Answer."),
            render_reply("Answer.", reasoning_content="Thought."),
            render_reply("Answer.", reasoning_details=[{"type": "reasoning.text", "text": "Thought."}]),
            render_reply([{"type": "thinking", "thinking": "Thought."}, {"type": "text", "text": "Answer."}]),
            render_reply(
                "<|channel|>analysis<|message|>Thought.<|end|><|start|>assistant<|channel|>final<|message|>Answer."
            ),
        }

    plain_text = render_reply("Answer.")
    for mode in ("strip", "keep"):
        monkeypatch.setattr(renderer, "reasoning", mode)
        assert render_reply("Answer.") == plain_text
        (text,) = render_forms()
        assert text == plain_text if mode == "strip" else text.count("Thought.") == text.count("Answer.") == 1
        # No arrangement of tags hides text that is outside one closed leading block.
        for content in (
            "<think>First. Last.",
            "First.</think>Last.",
            "First.<think>Last.</think>",
            "<think>Hm.</think>First.</think>Last.",
            "<think></think><think>First.</think>Last.",
        ):
            text = render_reply(content)
            assert "First." in text and "Last." in text
