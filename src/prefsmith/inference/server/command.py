"""The `serve` command: loads the model, opens the judges and starts the server."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prefsmith.core.addresses import is_loopback
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.http_server import BackgroundServer, get_listener_url, open_listener
from prefsmith.core.settings.model import RolloutSettings
from prefsmith.core.settings.serving import ServeSettings
from prefsmith.inference.client.prefsmith_reward import get_api_key, parse_unscorable_policy
from prefsmith.inference.group_ranking import GroupRanker
from prefsmith.inference.server.app import Application
from prefsmith.inference.server.batching import Batcher
from prefsmith.inference.server.encoding import RequestEncoder
from prefsmith.inference.server.metrics import Metrics
from prefsmith.inference.server.middleware import AdmissionMiddleware
from prefsmith.inference.server.scoring import ScoringService, ServedModel
from prefsmith.judging.spec import JudgeSpec

if TYPE_CHECKING:
    from prefsmith.inference.reward_model import RewardModel


@dataclass
class RewardServer(BackgroundServer):
    """A running reward server, as returned by `serve`."""

    model: str | None  # Like `dtype` and `max_tokens`, None if there are only judges.
    dtype: str | None
    max_tokens: int | None
    needs_key: bool
    judges: list[str]


def serve(model: StrPath | None = None, **settings: Any) -> RewardServer:
    """Serve the rewards of `model`, of judges, or of both over HTTP, in a background thread.

    Args:
        model: A reward model directory or a Hugging Face Hub id. It is optional with the setting `judge`.
        **settings: Fields of `prefsmith.settings.ServeSettings`.

    Returns:
        The server, once it accepts requests. Call its `stop`, or use it as a context manager.

    Raises:
        PrefsmithError: A setting is invalid, `model` cannot be loaded, the port is unavailable, or `host` is
            not a loopback address and neither PREFSMITH_API_KEY nor `open_access` is set.
    """
    options = ServeSettings.from_values(settings)
    options.check_reward_sources(has_model=model is not None)
    unscorable_policy = parse_unscorable_policy(options.unscorable)
    api_key = get_api_key()
    if not (is_loopback(options.host) or api_key or options.open_access):
        raise PrefsmithError(
            f"--host {options.host} accepts connections from other machines. "
            "Set PREFSMITH_API_KEY, or give --open-access."
        )
    judge_specs = list(map(JudgeSpec.from_text, options.judge))
    for spec in judge_specs:
        if api_key and spec.is_remote and not spec.key and spec.key_variable == "PREFSMITH_API_KEY":
            raise PrefsmithError(
                f"PREFSMITH_API_KEY is this server's own key, and would be sent to {spec.host}. "
                f"Put the judge's key in another variable, and add ,key=VARIABLE to --judge {spec.model}."
            )
    _raise_open_file_limit()
    with ExitStack() as resources:
        listener = resources.enter_context(open_listener(options.host, options.port))
        # Load on the scoring thread too: torch is slower once two threads have each started a worker pool.
        executor = resources.enter_context(ThreadPoolExecutor(1, "scoring"))
        reward_model = renderer = ranker = served_model = None
        if model is not None:
            reward_model = executor.submit(_load_and_warm_up_model, model, options).result()
            resources.callback(reward_model.encoder_pool.stop_workers)
            renderer = reward_model.encoder.renderer
        if options.judge:
            ranker = resources.enter_context(closing(GroupRanker(options, reward_model)))
        metrics = Metrics(ranker.session if ranker else None)
        if reward_model:
            served_model = ServedModel(
                resources.enter_context(RequestEncoder(reward_model.encoder_pool)),
                Batcher(reward_model, executor, options.max_queue, metrics),
            )
        server = RewardServer(
            get_listener_url(listener),
            model=reward_model.name if reward_model else None,
            dtype=reward_model.dtype if reward_model else None,
            max_tokens=renderer.max_tokens if renderer else None,
            needs_key=bool(api_key),
            judges=[spec.name for spec in judge_specs],
        )
        service = ScoringService(
            model_name=server.model or " + ".join(server.judges),
            max_tokens=server.max_tokens,
            model=served_model,
            ranker=ranker,
            metrics=metrics,
            unscorable_policy=unscorable_policy,
            reasoning=renderer.reasoning if renderer else options.reasoning,
            max_queued_count=options.max_queue,
        )
        app = AdmissionMiddleware(Application(service, metrics), api_key, options, service)
        return server.start(app, listener, resources.pop_all())


def _load_and_warm_up_model(model: StrPath, settings: ServeSettings) -> RewardModel:
    from prefsmith.inference.reward_model import RewardModel

    reward_model = RewardModel(model, expected_count=sys.maxsize, **settings.select_fields(RolloutSettings))
    reward_model.scorer.prepare_for_serving(settings.cache_gb)
    # The first forward pass compiles kernels.
    with suppress(PrefsmithError):
        reward_model.score_responses("Ready?", ["Yes."])
    return reward_model


def _raise_open_file_limit() -> None:
    """Raise the soft limit, typically 1,024, because each queued request holds a file descriptor."""
    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
