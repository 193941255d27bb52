"""Inspects and adjusts a tokenizer's chat template and pad token."""

import re
from datetime import date
from typing import Any

_DEFAULT_TEMPLATE = (
    "{% for message in messages %}{% if not loop.first %}{{ '\\n\\n' }}{% endif %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% else %}{{ sep_token or eos_token }}{% endif %}"
)
_PROBE_MESSAGES = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
_FROZEN_DATE = date(2024, 7, 26)  # The default date of Llama 3.1's template.


def get_control_tokens(tokenizer: Any) -> dict[str, int]:
    """Return the id of each special token, by its text."""
    added_tokens = tokenizer.added_tokens_decoder
    return {token.content: token_id for token_id, token in added_tokens.items() if token.special}


def is_response_rendered(tokenizer: Any) -> bool:
    """Whether the chat template's output depends on the assistant's message."""
    conversations = [_PROBE_MESSAGES, [_PROBE_MESSAGES[0], {"role": "assistant", "content": "Bye"}]]
    return len(set(tokenizer.apply_chat_template(conversations, tokenize=False))) > 1


def complete_template(tokenizer: Any) -> None:
    """Make the template produce the entire model input, with exactly one BOS token if the model uses one."""
    tokenizer.chat_template = tokenizer.chat_template or _DEFAULT_TEMPLATE
    if _encode_probe_messages(tokenizer)[:1] != tokenizer("Hello")["input_ids"][:1]:
        prepend_start_token(tokenizer)


def prepend_start_token(tokenizer: Any) -> None:
    """Start the template with the BOS or CLS token, if the tokenizer adds that token to plain text."""
    first_token_id = tokenizer("Hello")["input_ids"][0]
    for token_name in ("bos_token", "cls_token"):
        if first_token_id == getattr(tokenizer, f"{token_name}_id"):
            tokenizer.chat_template = "{{ " + token_name + " }}" + tokenizer.get_chat_template()
            return


def strip_final_newline(tokenizer: Any) -> None:
    """Remove the newline that some templates add, so that a new head pools at the end-of-turn token.

    That token represents the response far better: a head on frozen features gains several accuracy points.
    """
    if not tokenizer.chat_template:
        return
    text = tokenizer.apply_chat_template(_PROBE_MESSAGES, tokenize=False)
    if text != text.rstrip() and text.rstrip().endswith(tuple(get_control_tokens(tokenizer))):
        _wrap_template(tokenizer, "whole_chat.rstrip()")


def append_eos_token(tokenizer: Any) -> None:
    """End a conversation as OpenRLHF does in training: no trailing newline, then EOS unless it is there."""
    stripped = "whole_chat.rstrip('\\n')"
    _wrap_template(tokenizer, f"{stripped} ~ ('' if {stripped}.endswith(eos_token) else ' ' ~ eos_token)")


def append_reward_token(tokenizer: Any, token_id: int) -> None:
    """End a conversation with the token at which InternLM2's reward models pool, unless it is there."""
    if _encode_probe_messages(tokenizer)[-1] != token_id:
        _wrap_template(tokenizer, f"whole_chat ~ {tokenizer.convert_ids_to_tokens(token_id)!r}")
    if _encode_probe_messages(tokenizer)[-1] != token_id:
        raise ValueError(f"its reward_token_id {token_id} is not a special token of its tokenizer.")


def freeze_template_date(tokenizer: Any) -> None:
    """Replace `strftime_now` calls with a constant date. Otherwise rewards would change every day."""
    if isinstance(template := tokenizer.chat_template, str):
        call_pattern = r"""strftime_now\(\s*(?P<quoted_format>(["']).*?\2)\s*\)"""
        tokenizer.chat_template = re.sub(
            call_pattern, lambda match: _FROZEN_DATE.strftime(match["quoted_format"]), template
        )


def ensure_distinct_pad_token(tokenizer: Any) -> None:
    """Set a pad token that no chat ends with, because transformers pools at the last non-padding token."""
    excluded_ids = {None, tokenizer.bos_token_id, tokenizer.eos_token_id, *_encode_probe_messages(tokenizer)}
    if tokenizer.pad_token_id not in excluded_ids:
        return
    control_tokens = get_control_tokens(tokenizer)
    unused_tokens = [token for token, token_id in control_tokens.items() if token_id not in excluded_ids]
    preferred_tokens = [token for token in unused_tokens if "pad" in token.lower()]
    tokenizer.add_special_tokens({"pad_token": [*preferred_tokens, *unused_tokens, "<|pad|>"][0]})


def _encode_probe_messages(tokenizer: Any) -> list[int]:
    return tokenizer.apply_chat_template(_PROBE_MESSAGES, return_dict=False)


def _wrap_template(tokenizer: Any, expression: str) -> None:
    """Render complete conversations as the Jinja `expression`, in which `whole_chat` is the original text."""
    # Jinja ignores a newline at the very end of a template.
    template = tokenizer.get_chat_template().removesuffix("\n")
    tokenizer.chat_template = (
        "{% set whole_chat %}\n" + template + "{% endset %}"
        "{{ whole_chat if add_generation_prompt else " + expression + " }}"
    )
