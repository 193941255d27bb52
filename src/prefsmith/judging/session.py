"""The judges of one command, with their prompt templates and reply store."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from prefsmith.core.pair import Pair
from prefsmith.core.settings.labelling import AskSettings, EnsembleSettings, PanelSettings
from prefsmith.core.settings.model import RuntimeSettings
from prefsmith.judging.backends.base import Backend
from prefsmith.judging.backends.batch_api import BatchApiBackend, BatchDirectory, format_next_step
from prefsmith.judging.backends.http import HttpBackend
from prefsmith.judging.judge_client import Answer, JudgeClient, Question
from prefsmith.judging.prompt_templates import PromptTemplates, get_source_texts
from prefsmith.judging.response_cache import ReplyStore
from prefsmith.judging.response_schemas import Attributes, Check, Overlap, PersonalData, ResponseSchema
from prefsmith.judging.spec import JudgeSpec, parse_judges


class JudgeSession:
    """Holds a client for each `--judge`. The `request_*` methods query only the first judge."""

    def __init__(
        self, specs: list[JudgeSpec], prompts: PromptTemplates, store: ReplyStore, settings: AskSettings
    ) -> None:
        self.prompts = prompts
        self.store = store
        batch_path = settings.batch if isinstance(settings, PanelSettings) else None
        self._batch_directory = BatchDirectory(batch_path) if batch_path else None
        self.judges = [JudgeClient(spec, self._create_backend(spec, settings), store) for spec in specs]

    @classmethod
    @contextmanager
    def open(cls, settings: AskSettings, replies_path: Path) -> Iterator[JudgeSession]:
        """Validate the judges and templates, and lock the reply store for the duration of the block."""
        specs = parse_judges(settings.judge, needs_prices=settings.max_cost is not None)
        guideline_path = settings.guideline if isinstance(settings, EnsembleSettings) else None
        prompts = PromptTemplates(settings.prompts, guideline_path)
        with ReplyStore.open(replies_path, settings.max_cost) as store:
            yield cls(specs, prompts, store, settings)

    def request_attributes(self, pairs: Sequence[Pair]) -> list[Answer]:
        questions = [
            _create_question(
                Attributes, partial(self.prompts.render_attributes, pair), get_source_texts(pair)
            )
            for pair in pairs
        ]
        return self.judges[0].request_answers(questions, "Describing")

    def request_checks(self, pairs: Sequence[Pair]) -> list[tuple[Answer, Answer]]:
        """Return correctness checks of each pair's chosen and rejected responses, from separate requests."""
        questions = [
            _create_question(
                Check, partial(self.prompts.render_check, pair, response), get_source_texts(pair)
            )
            for pair in pairs
            for response in (pair.chosen, pair.rejected)
        ]
        answers = self.judges[0].request_answers(questions, "Checking")
        return list(zip(answers[::2], answers[1::2], strict=True))

    def request_pii_grades(self, texts: Sequence[str]) -> list[Answer]:
        questions = [
            _create_question(PersonalData, partial(self.prompts.render_personal_data, text), [text])
            for text in texts
        ]
        return self.judges[0].request_answers(questions, "Grading personal data")

    def request_overlap_checks(self, text_pairs: Sequence[tuple[str, str]]) -> list[Answer]:
        """Ask whether the training text and the benchmark text in each tuple pose the same task."""
        questions = [
            _create_question(Overlap, partial(self.prompts.render_overlap, *texts), texts)
            for texts in text_pairs
        ]
        return self.judges[0].request_answers(questions, "Reviewing overlaps")

    def get_next_step(self, unfinished_reasons: Collection[str]) -> str | None:
        """Return instructions for completing the requests with these reason codes, if there are any."""
        return format_next_step(unfinished_reasons, self.store, self._batch_directory)

    def unload_models(self) -> None:
        for judge in self.judges:
            judge.backend.unload_model()

    def _create_backend(self, spec: JudgeSpec, settings: AskSettings) -> Backend:
        if spec.url and self._batch_directory:
            return BatchApiBackend(spec, self.store, self._batch_directory)
        if spec.url:
            return HttpBackend(spec, self.store)
        # Imported here because it imports torch.
        from prefsmith.judging.backends.in_process import InProcessBackend

        model_settings = settings if isinstance(settings, RuntimeSettings) else RuntimeSettings()
        return InProcessBackend(spec, self.store, model_settings)


def _create_question(
    schema: type[ResponseSchema], render_prompt: Callable[[], str], source_texts: Sequence[str]
) -> Question:
    """Return a question without few-shot examples."""
    return Question(schema, lambda _example_count: render_prompt(), source_texts)
