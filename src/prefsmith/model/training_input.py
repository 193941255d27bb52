"""The input format and pooling position of a trained reward model, derived from its config and tokenizer."""

import re
from typing import TYPE_CHECKING, Any

from prefsmith.core.pair import Message
from prefsmith.model.chat_templates import (
    append_eos_token,
    append_reward_token,
    get_control_tokens,
    is_response_rendered,
    prepend_start_token,
)
from prefsmith.model.rendering import Renderer

# Worker processes unpickle `TextPairRenderer`, and have no torch.
if TYPE_CHECKING:
    import torch

_GRM_CLASS_PATTERN = re.compile(r"(GRewardModel|WithValueHead)\Z")


class TextPairRenderer(Renderer):
    """Renders a conversation as the (question, answer) text pair that a cross-encoder is trained on."""

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        super().__init__(tokenizer, max_tokens, keep_template=True, keep_pad_token=True)

    def render_template(
        self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False, **options: Any
    ) -> str:
        if tools or [message["role"] for message in messages] != ["user", "assistant"]:
            raise ValueError("a cross-encoder takes one user message and one assistant message, and no tools")
        return self.tokenizer.sep_token.join(
            self.escape_control_tokens(message["content"]) for message in messages
        )

    def get_tokenizer_arguments(self, texts: list[str]) -> dict[str, Any]:
        questions, answers = zip(*(text.split(self.tokenizer.sep_token) for text in texts), strict=True)
        return {"text": list(questions), "text_pair": list(answers)}

    def configure_classifier(self, classifier: Any) -> None:
        """Make `classifier` derive `token_type_ids` from `input_ids`, if the tokenizer returns them."""
        separator_id = self.tokenizer.sep_token_id

        def add_token_type_ids(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            token_type_ids = _compute_token_type_ids(kwargs["input_ids"], separator_id)
            return args, kwargs | {"token_type_ids": token_type_ids}

        classifier.config.text_pair_input = True  # Selects the usage example in the model card.
        if "token_type_ids" in self.tokenizer("a", "b"):
            classifier.register_forward_pre_hook(add_token_type_ids, with_kwargs=True)


def create_trained_renderer(config: Any, tokenizer: Any, max_tokens: int) -> Renderer | None:
    """Return a renderer that reproduces the training input, or None if the input format is unknown."""
    if not tokenizer.chat_template:
        return TextPairRenderer(tokenizer, max_tokens) if _is_text_pair_tokenizer(tokenizer) else None
    # A reranker's template can have roles of its own, and omit all others.
    if not is_response_rendered(tokenizer):
        return None
    # A checkpoint that was converted to a transformers class has its final template.
    if not is_classifier(config):
        append_eos_token(tokenizer)
    if (reward_token_id := getattr(config, "reward_token_id", None)) is not None:
        append_reward_token(tokenizer, reward_token_id)
    # GRM was trained on rendered text to which the tokenizer had added a second BOS token.
    if hasattr(config, "vhead_layer_type") or _GRM_CLASS_PATTERN.search(find_custom_class_reference(config)):
        prepend_start_token(tokenizer)
    # Declaring an ordinary token as the tokenizer's pad token would change how text is tokenized.
    pad_token_id = get_pooling_pad_token_id(config)
    keep_pad_token = pad_token_id in get_control_tokens(tokenizer).values()
    if keep_pad_token:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_token_id)
    return Renderer(tokenizer, max_tokens, keep_template=True, keep_pad_token=keep_pad_token)


def get_pooling_pad_token_id(config: Any) -> int | None:
    """Return the token id that pooling skips at the end of a sequence, or None to pool at the last token."""
    text_config = config.get_text_config()
    pad_token_id = getattr(text_config, "pad_token_id", None)
    if _is_openrlhf_checkpoint(config) or pad_token_id not in range(getattr(text_config, "vocab_size", 0)):
        return None
    return pad_token_id


def is_reward_model(config: Any) -> bool:
    """Whether `config` declares a trained one-label head. A custom class need not set `num_labels`."""
    if _is_openrlhf_checkpoint(config):
        return True
    return is_classifier(config) and (config.num_labels == 1 or bool(find_custom_class_reference(config)))


def is_classifier(config: Any) -> bool:
    has_classifier_class = any("SequenceClassification" in name for name in config.architectures or ())
    return has_classifier_class or bool(find_custom_class_reference(config))


def find_custom_class_reference(config: Any) -> str:
    """Return the `auto_map` value of the class that computes the checkpoint's rewards, or "" without one."""
    auto_map = getattr(config, "auto_map", {})
    reference = auto_map.get("AutoModelForSequenceClassification", "")
    class_name = reference.rpartition(".")[2]
    # A chat model's code can have a classifier class for which the checkpoint has no head.
    if reference and (
        class_name in (config.architectures or ()) or "SequenceClassification" not in class_name
    ):
        return reference
    reference = auto_map.get("AutoModel", "")
    return reference if "Reward" in reference.rpartition(".")[2] else ""


def _is_openrlhf_checkpoint(config: Any) -> bool:
    return hasattr(config, "value_head_prefix") or hasattr(config, "normalize_reward")


def _is_text_pair_tokenizer(tokenizer: Any) -> bool:
    encoding = tokenizer("a", "b", return_tensors="pt")
    if not {tokenizer.cls_token_id, tokenizer.sep_token_id} <= set(encoding.input_ids[0].tolist()):
        return False
    token_type_ids = _compute_token_type_ids(encoding.input_ids, tokenizer.sep_token_id)
    return token_type_ids.equal(encoding.get("token_type_ids", token_type_ids))


def _compute_token_type_ids(input_ids: torch.Tensor, separator_id: int) -> torch.Tensor:
    """Return 0 up to and including each row's first `separator_id`, and 1 after it."""
    is_separator = (input_ids == separator_id).long()
    return (is_separator.cumsum(-1) > is_separator).long()
