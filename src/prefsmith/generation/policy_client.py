"""The client of one policy, which requests the samples that the reply store lacks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, Protocol

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.settings.generation import GenerateSettings
from prefsmith.generation.policy_spec import PolicySpec
from prefsmith.generation.prompt_reader import Prompt
from prefsmith.generation.samples import CUT_OFF_IN_REASONING, Sample
from prefsmith.generation.server_backends import PolicyBatchBackend, PolicyHttpBackend
from prefsmith.judging.backends.base import TOO_LONG, Backend, Request
from prefsmith.judging.backends.batch_api import BatchDirectory
from prefsmith.judging.backends.scheduling import RequestTask, run_tasks
from prefsmith.judging.response_cache import ReplyStore, get_sample_key

# A run stops if a policy has given no response at all to this many prompts.
_MAX_UNUSABLE_PROMPT_COUNT = 32

# Each prompt's samples, with a reason code instead of each sample that is not stored.
type PolicySamples = list[list[Sample | str]]


class PolicyBackend(Backend, Protocol):
    @property
    def max_samples_per_request(self) -> int:
        """The highest `Request.sample_count`. It can decrease during a run."""


class _UnusablePolicyError(PrefsmithError):
    """None of a policy's samples is a response."""


class PolicyClient:
    """Returns samples from `store`, after the backend has added the missing ones.

    A sample's key consists of the policy, the prompt, the sampling parameters and the sample's index. It
    does not depend on the number of samples or on the other prompts.
    """

    def __init__(
        self,
        spec: PolicySpec,
        store: ReplyStore,
        settings: GenerateSettings,
        batch_directory: BatchDirectory | None,
    ) -> None:
        self.spec = spec
        self.backend = _create_backend(spec, store, settings, batch_directory)
        # The reason codes of all requests without a reply, including those that repeat a cut-off sample.
        self.error_reasons: set[str] = set()
        self._store = store
        assert isinstance(settings.extra_body, dict)
        self._sampling_fields: dict[str, Any] = settings.extra_body | {"temperature": spec.temperature}
        if spec.top_p:
            self._sampling_fields["top_p"] = spec.top_p
        self._settings_json = to_canonical_json([self._sampling_fields, settings.seed])
        self._samples: dict[str, Sample] = {}  # Those of the current prompts that were loaded, by key.
        self._has_response = False
        self._unusable_reasons: dict[str, str] = {}  # By sample key, until the first response.

    def create_task(
        self, prompts: Sequence[Prompt], on_progress: Callable[[int], object]
    ) -> RequestTask[PolicySamples]:
        """Return a task that requests the missing samples of `prompts`, and returns all their samples.

        Args:
            on_progress: Receives each number of finished samples.

        Raises:
            PrefsmithError: The server fails persistently, or none of the samples is a response.
        """
        prompts_by_key = {self._compute_key(prompt): prompt for prompt in prompts}
        keys_by_prompt = {prompt_key: self._list_keys(prompt_key) for prompt_key in prompts_by_key}
        error_reasons: dict[str, str] = {}  # By prompt key.
        unfinished_prompts = prompts_by_key
        samples = self._samples
        samples.clear()
        try:
            # A request can return fewer samples than it asked for, and can raise the reply limit.
            while (yield from self._send_missing_requests(unfinished_prompts, error_reasons, on_progress)):
                unfinished_prompts = {
                    prompt_key: prompts_by_key[prompt_key]
                    for prompt_key, keys in keys_by_prompt.items()
                    if prompt_key not in error_reasons
                    and any(key not in samples or samples[key].is_cut_off for key in keys)
                }
                on_progress = int  # The first pass has counted all samples.
            if not error_reasons:
                self._check_responses(min_sample_count=1)
        except _UnusablePolicyError:
            # The next run may reach a repaired server. A Batch API's results would be imported again.
            if not isinstance(self.backend, PolicyBatchBackend):
                self._discard_unusable_samples(chain.from_iterable(keys_by_prompt.values()))
            raise
        self.error_reasons.update(error_reasons.values())
        return [
            [samples.get(key) or error_reasons[prompt_key] for key in keys]
            for prompt_key, keys in keys_by_prompt.items()
        ]

    def _send_missing_requests(
        self,
        prompts_by_key: dict[str, Prompt],
        error_reasons: dict[str, str],
        on_progress: Callable[[int], object],
    ) -> RequestTask[bool]:
        """Request the missing samples, and load all others. Return whether any were missing."""
        requests: dict[str, tuple[str, Request]] = {}  # With the prompt's key.

        def iter_requests() -> Iterator[Request]:
            """Query the store lazily, so that it overlaps with the backend's work."""
            for prompt_key, prompt in prompts_by_key.items():
                unrequested_count = self.spec.sample_count
                for request in self._iter_prompt_requests(prompt_key, prompt):
                    if self.backend.can_fit_prompt(request.prompt):
                        requests[request.key] = prompt_key, request
                        unrequested_count -= request.sample_count
                        yield request
                    else:
                        error_reasons[prompt_key] = TOO_LONG
                on_progress(unrequested_count)

        def finish_request(key: str, has_reply: bool) -> None:
            _, request = requests[key]
            on_progress(request.sample_count)
            if has_reply:
                reply_limit = self.backend.get_reply_limit(request.prompt)
                for offset in range(request.sample_count):
                    self._load_sample(get_sample_key(key, offset), reply_limit)
                self._check_responses(_MAX_UNUSABLE_PROMPT_COUNT * self.spec.sample_count)

        if isinstance(self.backend, PolicyHttpBackend):
            reasons_by_key = yield from self.backend.create_task(iter_requests(), finish_request)
        else:
            reasons_by_key = self.backend.complete_requests(iter_requests(), finish_request)
        for key, reason in reasons_by_key.items():
            if key in requests:
                error_reasons[requests[key][0]] = reason
        return bool(requests)

    def _iter_prompt_requests(self, prompt_key: str, prompt: Prompt) -> Iterator[Request]:
        """Yield requests for consecutive samples that are missing, or were cut off at a lower limit."""
        reply_limit = self.backend.get_reply_limit(prompt.text)
        fields = prompt.to_body_fields() | self._sampling_fields
        for is_final, run in groupby(
            self._list_keys(prompt_key), lambda key: self._load_sample(key, reply_limit)
        ):
            keys = list(run)
            while keys and not is_final:
                sample_count = min(len(keys), self.backend.max_samples_per_request)
                yield Request(keys[0], prompt.text, None, self.spec.temperature > 0, sample_count, fields)
                del keys[:sample_count]

    def _compute_key(self, prompt: Prompt) -> str:
        return hash_texts([self.backend.identity, self._settings_json, prompt.id])

    def _list_keys(self, prompt_key: str) -> list[str]:
        return [get_sample_key(prompt_key, index) for index in range(self.spec.sample_count)]

    def _load_sample(self, key: str, reply_limit: int) -> bool:
        """Load the stored sample with `key`. Return whether it exists and `reply_limit` cannot extend it."""
        if not (reply := self._store.get_reply(key)):
            return False
        sample = self._samples[key] = Sample.from_reply(reply)
        is_final = reply.cut_at is None or reply.cut_at >= reply_limit
        if not sample.error_reason:
            self._has_response = True
        elif is_final and not self._has_response:
            self._unusable_reasons[key] = sample.error_reason
        return is_final

    def _check_responses(self, min_sample_count: int) -> None:
        if self._has_response or len(self._unusable_reasons) < min_sample_count:
            return
        reason, _ = Counter(self._unusable_reasons.values()).most_common(1)[0]
        cause = f"they are {reason}. Check the model and its chat template"
        if reason == CUT_OFF_IN_REASONING:
            cause = "its reasoning used all the reply tokens. Raise --max-reply-tokens"
        raise _UnusablePolicyError(
            f"None of {len(self._unusable_reasons):,} samples from {self.spec.name} is a response: {cause}."
        )

    def _discard_unusable_samples(self, keys: Iterable[str]) -> None:
        """Query the store, which also has the samples that arrived while the backend was stopping."""
        for key in keys:
            reply = self._store.get_reply(key)
            if reply and not reply.cut_at and Sample.from_reply(reply).error_reason:
                self._store.discard_reply(key)


def request_samples(
    clients: Sequence[PolicyClient], prompts: Sequence[Prompt], on_progress: Callable[[int], object]
) -> list[PolicySamples]:
    """Return each client's samples. Servers work concurrently, and one host's policies sequentially."""
    samples_by_client: dict[PolicyClient, PolicySamples] = {}

    def create_host_task(host: str | None) -> RequestTask[None]:
        host_clients = [client for client in clients if client.spec.host == host]
        for client in host_clients:
            samples_by_client[client] = yield from client.create_task(prompts, on_progress)
            if len(host_clients) > 1:
                client.backend.unload_model()

    hosts = dict.fromkeys(client.spec.host for client in clients)
    run_tasks([create_host_task(host) for host in hosts if host])
    # A local model blocks the thread, which would leave the servers' replies unstored.
    run_tasks([create_host_task(None)])
    return [samples_by_client[client] for client in clients]


def _create_backend(
    spec: PolicySpec, store: ReplyStore, settings: GenerateSettings, batch_directory: BatchDirectory | None
) -> PolicyBackend:
    if spec.url and batch_directory:
        return PolicyBatchBackend(spec, store, batch_directory)
    if spec.url:
        return PolicyHttpBackend(spec, store)
    # Imported here because it imports torch.
    from prefsmith.generation.local_backend import LocalPolicyBackend

    return LocalPolicyBackend(spec, store, settings)
