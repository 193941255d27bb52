"""The public settings classes. Their fields are the keyword arguments of the exported functions."""

from prefsmith.core.settings.cleaning import CleanSettings, ContaminationSettings, OutputSettings
from prefsmith.core.settings.cluster import ClusterSettings
from prefsmith.core.settings.data import ReadSettings, SplitSettings
from prefsmith.core.settings.decisions import BudgetSettings, DecisionSettings, RuleSettings
from prefsmith.core.settings.evaluation import EvalSettings, ProbeSettings
from prefsmith.core.settings.generation import GenerateSettings
from prefsmith.core.settings.labelling import (
    AnnotateSettings,
    AskSettings,
    EnsembleSettings,
    JudgeSettings,
    PanelSettings,
    RoundSettings,
)
from prefsmith.core.settings.model import (
    ModelSettings,
    RankSettings,
    RewardSettings,
    RolloutSettings,
    ScoreSettings,
)
from prefsmith.core.settings.serving import JudgedRewardSettings, ServeSettings
from prefsmith.core.settings.training import CurateSettings, LearningSettings, LossSettings, TrainSettings
from prefsmith.core.settings.verifiers import VerifierSettings

__all__ = [
    "AnnotateSettings",
    "AskSettings",
    "BudgetSettings",
    "CleanSettings",
    "ClusterSettings",
    "ContaminationSettings",
    "CurateSettings",
    "DecisionSettings",
    "EnsembleSettings",
    "EvalSettings",
    "GenerateSettings",
    "JudgeSettings",
    "JudgedRewardSettings",
    "LearningSettings",
    "LossSettings",
    "ModelSettings",
    "OutputSettings",
    "PanelSettings",
    "ProbeSettings",
    "RankSettings",
    "ReadSettings",
    "RewardSettings",
    "RolloutSettings",
    "RoundSettings",
    "RuleSettings",
    "ScoreSettings",
    "ServeSettings",
    "SplitSettings",
    "TrainSettings",
    "VerifierSettings",
]
