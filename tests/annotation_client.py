"""A workspace with a queue, and a client of the labelling app."""

import json
import subprocess
import uuid
from contextlib import contextmanager

import httpx
from mock_judges import ATTRIBUTES, score_text
from support import PREFSMITH

from prefsmith import read_pairs
from prefsmith.annotation.decision_cards import build_cards
from prefsmith.annotation.decision_search import search_decisions
from prefsmith.data.row import Row
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import LabelStore, Selection


def create_workspace(directory, pairs, round_number=1, attributes=ATTRIBUTES):
    """Queue `pairs` as a new round in the workspace `directory`, which is created if needed."""
    with Workspace.open(directory), LabelStore.open(directory) as store:
        selections = []
        for pair in pairs:
            checks = {pair.winner: {"outcome": "correct", "reason": "It <b>holds</b>."}}
            guidance = {"attributes": attributes, "protocol": "Solve it.", "checks": checks}
            row = Row("secret-file", 1, pair)
            selections.append(Selection(pair.id, round_number, "informative", row, guidance))
        store.start_round(round_number, selections)
    return directory


def read_answers(workspace):
    with LabelStore.open(workspace) as store:
        return store.list_answers()


def read_outcomes(workspace):
    with LabelStore.open(workspace) as store:
        return store.get_outcomes()


def read_checked_cards(workspace):
    """Return every decision card, after asserting that the cards' winners are those of `curated/`."""
    rows, start_index = [], 0
    while start_index is not None:
        page, start_index = search_decisions(workspace, None, "", start_index)
        rows += page
    cards = build_cards(Workspace(workspace), rows)
    winning_texts = {
        card["id"]: card["sides"][card["winner"] == "right"][0]["text"]
        for card in cards
        if card.get("winner")
    }
    pool_ids = {row["id"] for row in rows}
    curated = [pair for pair in read_pairs(workspace / "curated") if pair.id in pool_ids]
    assert winning_texts == {pair.id: pair.texts[1] for pair in curated}
    return cards


def choose_better_side(pair):
    left, right = (score_text(side[0]["text"]) for side in pair["sides"])
    return "left" if left > right else "right"


class Client(httpx.Client):
    """An API client that tracks its leased pairs, as the labelling page does."""

    def __init__(self, link):
        url, _, token = link.partition("#")
        headers = {"Authorization": f"Bearer {token}"}
        super().__init__(base_url=url.removesuffix("lead") + "api/", headers=headers, verify=False)
        self.leased_pairs = []

    def post_exchange(self, **body):
        """Post `body` to /api/exchange, and return the response's JSON."""
        leased_ids = [pair["id"] for pair in self.leased_pairs]
        response = self.post("exchange", json={"holding": leased_ids} | body)
        self.leased_pairs += response.raise_for_status().json()["pairs"]
        return response.json()

    def submit_answer(self, choose_side=choose_better_side, **fields):
        """Answer the first leased pair, and return the answer that was sent."""
        pair = self.leased_pairs.pop(0)
        answer = {"submission": uuid.uuid4().hex, "id": pair["id"], "choice": choose_side(pair)} | fields
        self.post_exchange(answer=answer)
        return answer

    def submit_ruling(self, card, choice):
        """Rule on the pair of a decision card or a review, and return the HTTP response."""
        fields = {name: card.get(name) for name in ("id", "row_index", "left")}
        return self.post("lead/rule", json=fields | {"submission": uuid.uuid4().hex, "choice": choice})

    def label_all(self, choose_side=choose_better_side):
        self.post_exchange()
        while self.leased_pairs:
            self.submit_answer(choose_side, seconds=6)


@contextmanager
def run_app_process(workspace, *flags):
    """Run `prefsmith annotate`, and yield the process and the JSON object that it printed."""
    command = [*PREFSMITH, "annotate", workspace, "--json", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.kill()
