"""`annotate`: start the labelling app."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefsmith.annotation.access_tokens import AccessTokenStore
from prefsmith.annotation.app import build_app
from prefsmith.annotation.task_queue import AnnotationQueue
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath, acquire_exclusive_lock
from prefsmith.core.http_server import BackgroundServer, get_listener_url, open_listener
from prefsmith.core.progress import log
from prefsmith.core.settings.labelling import AnnotateSettings
from prefsmith.workspace.directory import Workspace


@dataclass
class AnnotationServer(BackgroundServer):
    """A running labelling app."""

    lead: str  # The lead's link.
    invitations: dict[str, str]  # Each invited annotator's link, by name.
    waiting: int  # The number of unanswered pairs in the queue at startup, as in `status`.
    waiting_for_votes: int  # The number of answered pairs for which `overlap` then required more votes.


def annotate(workspace: StrPath, **settings: Any) -> AnnotationServer:
    """Start the web app for labelling the workspace's queue. This works while `curate` is running.

    Args:
        workspace: The directory that `curate` created.
        **settings: Fields of `prefsmith.settings.AnnotateSettings`.

    Returns:
        The server, with its URL and access links. It runs in a thread until `stop()` is called or a `with`
        block ends.

    Raises:
        PrefsmithError: A setting is invalid, `workspace` is not a workspace or is already being served, or
            the port is unavailable.
    """
    options = AnnotateSettings.from_values(settings)
    opened_workspace = Workspace.open_existing(Path(workspace).expanduser())
    directory = opened_workspace.path
    with ExitStack() as resources:
        # Leases are kept in memory, so two servers would assign the same pairs.
        busy_message = f"The app is already running on {workspace}"
        resources.enter_context(acquire_exclusive_lock(directory / ".annotate.lock", busy_message, "Use it"))
        token_store = AccessTokenStore(directory)
        listener = resources.enter_context(_open_app_listener(options, token_store.get_port()))
        token_store.save_port(listener.getsockname()[1])
        queue = resources.enter_context(AnnotationQueue.open(directory, options))
        url = f"{get_listener_url(listener)}/"
        unanswered_count, answered_count = queue.count_pending_pairs()
        server = AnnotationServer(
            url=url,
            lead=f"{url}lead#{token_store.issue_token(options.lead, is_lead=True)}",
            invitations={name: f"{url}#{token_store.issue_token(name)}" for name in options.invite},
            waiting=unanswered_count,
            waiting_for_votes=answered_count,
        )
        return server.start(build_app(opened_workspace, queue, token_store), listener, resources.pop_all())


def _open_app_listener(settings: AnnotateSettings, previous_port: int | None) -> socket.socket:
    """Listen on `settings.port`. Port 0 tries `previous_port` first, since browser storage is per port."""
    if previous_port and not settings.port:
        try:
            return open_listener(settings.host, previous_port)
        except PrefsmithError:
            log.warning(
                "The previous port, %d, is unavailable. Earlier links, and unsaved answers in browsers, "
                "work again only when the app runs with --port %d.",
                previous_port,
                previous_port,
            )
    return open_listener(settings.host, settings.port)
