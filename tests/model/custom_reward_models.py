"""The code of test checkpoints, with the interfaces of ArmoRM, InternLM2's reward models and GRM.

Like those, it follows the conventions of transformers 4.
"""

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, LlamaModel, LlamaPreTrainedModel, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

END_OF_TURN_ID = 2


class GatedRewardModel(LlamaPreTrainedModel):
    """Mixes several objectives with weights from the end of the prompt, and pools before the first pad."""

    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.regression_layer = nn.Linear(config.hidden_size, 5)
        self.gating = nn.Linear(config.hidden_size, 5)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        states = self.model(input_ids, attention_mask=attention_mask).last_hidden_state
        scores = []
        for row_ids, row_states in zip(input_ids.tolist(), states, strict=True):
            prompt_end = [index for index, token_id in enumerate(row_ids) if token_id == END_OF_TURN_ID][-2]
            length = [*row_ids, self.config.pad_token_id].index(self.config.pad_token_id)
            objectives = self.regression_layer(row_states[length - 1])
            scores.append(objectives @ self.gating(row_states[prompt_end]).softmax(0))
        return {"rewards": states[:, 0], "score": torch.stack(scores)}


class TokenRewardModel(LlamaPreTrainedModel):
    """Is trained with a reward token at the end, and has a buffer that its checkpoint lacks."""

    _tied_weights_keys = ["v_head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.v_head = nn.Linear(config.hidden_size, 1, bias=False)
        self.register_buffer("scales", torch.linspace(1, 2, config.hidden_size), persistent=False)
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.normal_(std=0.15)

    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids, attention_mask=attention_mask).last_hidden_state * self.scales
        last_positions = attention_mask.sum(1, keepdim=True) - 1
        return SequenceClassifierOutput(logits=self.v_head(states)[..., 0].gather(1, last_positions))


class GRewardModel(PreTrainedModel):
    """Has a perceptron as its head, returns a tuple, and is right only without right padding."""

    config_class = AutoConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = AutoModel.from_config(config)
        self.v_head = nn.Sequential(nn.Linear(config.hidden_size, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids, attention_mask=attention_mask).last_hidden_state
        return states, None, self.v_head(states[:, -1])[:, 0]


class ProcessRewardModel(TokenRewardModel):
    def forward(self, input_ids, attention_mask):
        return SequenceClassifierOutput(logits=self.v_head(self.model(input_ids).last_hidden_state))
