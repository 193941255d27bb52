"""End-to-end tests of the labelling app in Chromium, or in the Firefox that PREFSMITH_FIREFOX names."""

import json
import os
import re
import shutil
import time
from dataclasses import replace

import mock_judges
import pytest
from annotation_client import Client, create_workspace, read_answers, read_outcomes, run_app_process
from playwright.sync_api import expect, sync_playwright
from support import generate_learnable_pairs, make_assistant_message, make_pair

from prefsmith import annotate, curate, read_pairs

PAIRS = generate_learnable_pairs(8)
WINNERS = {pair.id: pair.winner for pair in PAIRS}
COUNT_LINES = """(cell) => {
    const range = new Range();
    range.selectNodeContents(cell);
    return range.getClientRects().length;
}"""
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    firefox = os.environ.get("PREFSMITH_FIREFOX")
    if not (executable := shutil.which(firefox or "chromium") or shutil.which(firefox or "chromium-browser")):
        is_required = firefox or os.environ.get("PREFSMITH_NEEDS_BROWSER")
        (pytest.fail if is_required else pytest.skip)(f"{firefox or 'chromium'} is not on PATH")
    # Both browsers run without DNS, so that they reach only 127.0.0.1.
    with sync_playwright() as playwright:
        if firefox:
            # This channel uses WebDriver BiDi, which needs no patched build.
            yield playwright.firefox.launch(
                executable_path=executable,
                channel="moz-firefox",
                firefox_user_prefs={"network.dns.disabled": True},
            )
        else:
            yield playwright.chromium.launch(
                executable_path=executable, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
            )


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a link in a new browser context. Fail on any JavaScript error."""
    contexts = []
    errors = []

    def open_link(link):
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 650}))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(link)
        return page

    yield open_link
    for context in contexts:
        context.close()
    # Firefox also reports the cross-origin requests that it blocks as page errors.
    assert not [error for error in errors if not re.search("frame-ancestors|CORS header", error.message)]


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path / "workspace", PAIRS)


def get_displayed_id(page):
    expect(page.locator("#pair .side")).to_have_count(2)
    return page.locator("#pair").get_attribute("data-id")


def label_pair(page, key=None, is_correct=True):
    """Press `key`, or else the arrow that `is_correct` implies. Return the displayed pair's id."""
    pair_id = get_displayed_id(page)
    left_score, right_score = map(mock_judges.score_text, page.locator("#pair .side .text").all_inner_texts())
    arrow = "ArrowLeft" if (left_score > right_score) == is_correct else "ArrowRight"
    time.sleep(0.32)  # The page ignores answers for 0.3 s.
    page.keyboard.press(key or arrow)
    return pair_id


def wait_until_saved(page):
    expect(page.locator("#save-status")).to_have_text("All saved")


def test_keyboard_shortcuts_label_skip_and_undo(open_page, workspace):
    with annotate(workspace, port=0, invite="Ana", overlap=0) as app:
        page = open_page(app.invitations["Ana"])
        expect(page.get_by_label("For this pair")).to_have_value("Check the sum.")
        expect(page.locator(".check")).to_have_text("A model's opinion: correct. It <b>holds</b>.")
        assert "#" not in page.url
        older_tab = page
        page = older_tab.context.new_page()
        page.goto(app.url)
        expect(older_tab.locator("#error-banner")).to_contain_text("in a newer tab")
        assert get_displayed_id(page) and not older_tab.locator("#pair .side").count()
        page.keyboard.press("n")
        page.keyboard.type("a start")
        for key in ("Escape", "2"):
            page.keyboard.press(key)
        page.get_by_label("Category").select_option("coding and debugging")
        expect(page.locator("#protocol")).to_contain_text("Run the code")
        first_id = label_pair(page, is_correct=False)
        expect(page.get_by_label("Note N")).to_have_value("")
        page.keyboard.press("u")
        assert get_displayed_id(page) == first_id
        expect(page.get_by_label("Note N")).to_have_value("a start")
        wait_until_saved(page)
        assert not read_outcomes(workspace)
        answered_ids = [label_pair(page, key) for key in (None, "t", "c", "s", None, None, None, None)]
        expect(page.get_by_role("heading", name="Only the pairs that you skipped are left")).to_be_visible()
        expect(page.locator("#progress")).to_contain_text("7 by you · 1 to go ·")
        page.get_by_role("button", name="Show skipped pairs").click()
        assert label_pair(page) == answered_ids[3]
        expect(page.locator("#empty")).to_contain_text("Nothing is left for you to label. If the job starts")
    assert read_outcomes(workspace) == WINNERS | {answered_ids[1]: "tie", answered_ids[2]: "undecided"}
    details = read_answers(workspace)[2].details
    assert details["note"] == "a start"
    assert details["tools"] == ["ran code"]
    assert details["attributes"]["category"] == "coding and debugging"


def test_form_input_survives_reload_and_is_stored_without_predicted_attributes(open_page, tmp_path):
    workspace = create_workspace(tmp_path / "workspace", PAIRS, attributes=None)
    with annotate(workspace, port=0, invite=["Ana", "Ben"], overlap=0) as app:
        ben = Client(app.invitations["Ben"])
        ben.post_exchange()
        page = open_page(app.invitations["Ana"])
        pair_id = get_displayed_id(page)
        page.get_by_label("For this pair").fill("x" * 20_001)
        expect(page.get_by_role("alert")).to_contain_text('"guideline" has 20,001 characters')
        page.keyboard.press("Escape")
        label_pair(page)
        expect(page.locator("#save-status")).to_have_text("Too long to save")
        guideline = "Units" * 4000
        page.get_by_label("For this pair").fill(guideline)
        # The drafted pair then needs no more votes.
        ben.post_exchange(answer={"submission": "1", "id": pair_id, "choice": "tie"})
        # This releases Ben's pairs, which precede the drafted pair in the queue.
        Client(app.lead).post("lead/remove", json={"name": "Ben"})
        page.reload()
        assert get_displayed_id(page) == pair_id
        expect(page.get_by_label("For this pair")).to_have_value(guideline)
        page.get_by_label("Category").select_option("math")
        page.get_by_label("Category").focus()
        for key in ("i", "End"):
            page.keyboard.press(key)
        label_pair(page, "ArrowRight")
        page.get_by_label("Note N").fill("Truncated")
        page.get_by_label("Category").focus()
        page.get_by_label("Category").select_option("other")
        label_pair(page, "s")
        wait_until_saved(page)
        assert [label.details["partial_attributes"] for label in read_answers(workspace)[1:]] == [
            {"category": "math", "guideline": guideline}
        ]
        page.goto(app.lead)
        page.get_by_role("button", name="Disagreements").click()
        page.get_by_label("Pairs to show").select_option("With a note")
        expect(page.get_by_role("listitem")).to_contain_text(
            ["Ana: Skipped \u2013 Truncated · category: other"]
        )


def test_undo_of_skip_shows_pair_that_another_annotator_has_leased(open_page, workspace):
    with annotate(workspace, port=0, invite=["Ana", "Ben"], overlap=0) as app:
        page = open_page(app.invitations["Ana"])
        skipped_id = label_pair(page, "s")
        wait_until_saved(page)
        assert Client(app.invitations["Ben"]).post_exchange()["pairs"][0]["id"] == skipped_id
        page.keyboard.press("u")
        wait_until_saved(page)
        assert label_pair(page) == skipped_id
        wait_until_saved(page)
    assert read_outcomes(workspace) == {skipped_id: WINNERS[skipped_id]}


def test_lead_pages_through_disagreements_and_retries_and_changes_ruling(open_page, tmp_path):
    workspace = create_workspace(tmp_path / "workspace", generate_learnable_pairs(12))
    with annotate(workspace, port=0, invite=["Ana", "Ben"], overlap=1) as app:
        Client(app.invitations["Ana"]).label_all()
        Client(app.invitations["Ben"]).label_all(lambda pair: "tie")
        lead = open_page(app.lead)
        lead.get_by_role("button", name="Disagreements").click()
        cards = lead.get_by_role("article")
        expect(cards).to_have_count(10)
        first_page_texts = cards.locator(".sides").all_inner_texts()
        lead.route("**/rule", lambda route: route.abort(), times=1)
        cards.last.get_by_role("button", name="Tie").click()
        expect(cards.last.get_by_role("alert")).to_be_in_viewport()
        cards.first.get_by_role("button", name="Drop").click()
        expect(cards.first).to_contain_text("Ruled: Drop")
        expect(cards.last.get_by_role("alert")).to_contain_text("Not saved: Tie")
        cards.last.get_by_role("button", name="Tie").click()
        expect(cards.last.get_by_role("alert")).to_be_hidden()
        lead.get_by_role("button", name="Show the next").click()
        expect(cards).to_have_count(2)
        assert not set(cards.locator(".sides").all_inner_texts()) & set(first_page_texts)
        lead.get_by_label("Pairs to show").select_option("Ruled")
        expect(cards.get_by_role("button", pressed=True)).to_have_text(["Tie", "Drop"])
        cards.last.get_by_role("button", name="Tie").click()
        expect(cards.last).to_contain_text("Ruled: Tie")
    assert list(read_outcomes(workspace).values()).count("tie") == 2


def test_double_click_labels_only_one_pair(open_page, workspace):
    with annotate(workspace, port=0) as app:
        page = open_page(app.lead.replace("lead#", "#"))
        get_displayed_id(page)
        time.sleep(0.35)
        page.evaluate("for (const _ of [1, 2]) document.querySelector('[data-choice=left]').click()")
        wait_until_saved(page)
    assert len(read_answers(workspace)) == 1


def test_lead_resolves_disagreement_between_concurrent_annotators(open_page, tmp_path):
    workspace = create_workspace(tmp_path / "workspace", PAIRS[:3])
    with annotate(workspace, port=0, invite="Ana", overlap=1) as app:
        lead = open_page(app.lead)
        lead.get_by_label("Name").fill("<i>Ben</i>")
        lead.get_by_role("button", name="Create a link").click()
        lead.get_by_role("button", name="Copy").click()
        link = lead.get_by_label("Link for <i>Ben</i>").input_value()
        lead.get_by_label("Name").press("ControlOrMeta+v")
        expect(lead.get_by_label("Name")).to_have_value(link)
        expect(lead.locator("#link")).to_be_hidden()
        ana = open_page(app.invitations["Ana"])
        ben = open_page(link)
        for index in range(3):
            label_pair(ana)
            disputed_id = label_pair(ben, is_correct=index < 2)
        wait_until_saved(ana)
        wait_until_saved(ben)
        assert read_outcomes(workspace)[disputed_id] == "undecided"
        lead.get_by_role("button", name="Disagreements").click()
        card = lead.get_by_role("article")
        expect(card).to_contain_text("<i>Ben</i>:")
        left_score, right_score = map(mock_judges.score_text, card.locator(".side .text").all_inner_texts())
        card.get_by_role(
            "button", name="Left is better" if left_score > right_score else "Right is better"
        ).click()
        expect(lead.get_by_role("button", name="Disagreements (0)")).to_be_visible()

        ana.goto(f"{app.url}lead")
        expect(ana.get_by_role("alert")).to_have_text("Only the lead can use this page.")
        expect(ana.get_by_role("main")).to_be_hidden()
    assert read_outcomes(workspace) == {pair.id: pair.winner for pair in PAIRS[:3]}


def test_unsent_answers_survive_lost_connection_and_reload(open_page, workspace):
    with run_app_process(workspace, "--port", 0, "--invite", "Ana", "--overlap", 0) as (_, server_info):
        page = open_page(server_info["invitations"]["Ana"])
        answered_ids = [label_pair(page)]
        wait_until_saved(page)
    # The server has stopped, but the next two pairs were prefetched.
    answered_ids += [label_pair(page), label_pair(page)]
    expect(page.get_by_role("alert")).to_contain_text("The connection is lost")
    expect(page.locator("#save-status")).to_have_text("2 unsaved")
    page.goto("about:blank")
    with annotate(workspace, port=0, overlap=0):
        page.goto(server_info["url"])
        expect(page.locator("#progress")).to_contain_text("3 by you")
        assert get_displayed_id(page) not in answered_ids
    assert [(label.pair_id, label.winner) for label in read_answers(workspace)] == [
        (pair_id, WINNERS[pair_id]) for pair_id in answered_ids
    ]


def test_lists_tables_formulas_and_tool_calls_are_displayed_whole(open_page, tmp_path):
    formula = "$$" + " + ".join(map(str, range(100, 140))) + "$$"
    table = "|Germany" * 8 + "|\n" + "|-" * 8 + "|\n" + "|84,482,267" * 8 + "|"
    call = {"function": {"name": "search", "arguments": json.dumps({"city": "*北京*"})}}
    turns = [
        make_assistant_message("") | {"tool_calls": [call]},
        {"role": "tool", "content": json.dumps(["晴"])},
        make_assistant_message(table),
    ]
    pair = replace(make_pair("Hi", f"1042. a\n5. b\n\n{formula}", ""), rejected=turns)
    with annotate(create_workspace(tmp_path / "workspace", [pair]), port=0, invite="Ana") as app:
        page = open_page(app.invitations["Ana"])
        expect(page.locator(".side li > span")).to_have_text(["1042.", "5."])
        expect(page.locator(".side pre")).to_have_text(['Calls search({ "city": "*北京*" })', '[ "晴" ]'])
        side_box = page.locator(".side:has(math) .text").bounding_box()
        for element in (page.locator(".side li > span").first, page.locator("mn").last):
            assert 0 <= element.bounding_box()["x"] - side_box["x"] < side_box["width"]
        first_term, second_term = (page.locator("mn").nth(index).bounding_box() for index in (0, 1))
        assert abs(first_term["y"] - second_term["y"]) < 1
        assert [page.locator(tag).first.evaluate(COUNT_LINES) for tag in ("th", "td")] == [1, 1]
        page.keyboard.press("d")
        expect(page.locator("mark").first).to_be_visible()
        expect(page.locator(".side .role")).to_have_text(["assistant", "tool", "assistant"])


def test_lead_tables_fit_a_phone_and_keep_names_readable(open_page, workspace):
    with annotate(workspace, port=0, invite=["Fernández", "x" * 60]) as app:
        page = open_page(app.lead)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.get_by_role("rowheader", name="Fernández").evaluate(COUNT_LINES) == 1
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_response_html_is_not_executed_and_cross_origin_requests_fail(open_page, tmp_path):
    with mock_judges.serve_judge(mock_judges.PERFECT_JUDGE) as other_site:
        payload = '<script>document.title="run"</script>'
        payload += f'<img src="{other_site.url}/a" onerror="document.title=1"> ![x]({other_site.url}/b)'
        formula = r"$x^2$" + "\n```python\nimport os\n```"
        workspace = create_workspace(
            tmp_path / "workspace", [make_pair(payload, f"{payload} kind", f"{payload} {formula}")]
        )
        with annotate(workspace, port=0, invite="Ana") as app:
            page = open_page("about:blank")
            requested_urls = []
            page.on("request", lambda request: requested_urls.append(request.url))
            page.goto(app.invitations["Ana"])
            expect(page.locator("#pair math, #pair pre .kn")).to_have_count(2)
            for key, expected_selector in (("r", ".side .raw"), ("d", "mark")):
                expect(page.locator("#pair")).to_contain_text('<script>document.title="run"</script>')
                page.keyboard.press(key)
                expect(page.locator(expected_selector).first).to_be_visible()
            assert page.title().startswith("Labelling") and all(
                url.startswith(app.url) for url in requested_urls
            )

            pair_id = get_displayed_id(page)
            page.goto(other_site.url)
            read_outcome = page.evaluate(
                """async ([url, id]) => {
                    const body = JSON.stringify({answer: {submission: "1", id, choice: "left"}});
                    const credentials = "include";
                    await fetch(url + "api/exchange", {method: "POST", body, mode: "no-cors", credentials});
                    const frame = Object.assign(document.createElement("iframe"), {src: url});
                    await new Promise((loaded) => { frame.onload = loaded; document.body.append(frame); });
                    return fetch(url + "api/me", {credentials}).then(() => "read", () => "refused");
                }""",
                [app.url, pair_id],
            )
            assert read_outcome == "refused" and not page.frames[1].locator("#pair").count()
            expect(open_page(app.url).get_by_role("alert")).to_contain_text("not valid")
    assert not read_answers(workspace)


def test_browser_labels_and_overruled_decision_become_gold_in_curate(open_page, tmp_path, tiny_base):
    workspace = tmp_path / "workspace"
    pool = generate_learnable_pairs(60)
    curate(
        pool,
        tiny_base,
        workspace,
        gold=generate_learnable_pairs(40, seed=1),
        tune="head",
        folds=3,
        rounds=2,
        queue_size=3,
    )
    with annotate(workspace, port=0, invite="Ana", overlap=0) as app:
        page = open_page(app.invitations["Ana"])
        answered_ids = []
        for round_number in (1, 2):
            answered_ids += [label_pair(page) for _ in range(3)]
            wait_until_saved(page)
            result = curate(workspace)
            assert (result.status if result.finished else result).rounds[round_number].gold == 3
        expect(page.locator("#empty-detail")).to_have_text("The job has no more rounds.")

        lead = open_page(app.lead)
        lead.get_by_role("button", name="Decisions").click()
        target = next(pair for pair in read_pairs(result.curated) if pair.meta["curation"] == "keep")
        lead.get_by_role("searchbox").fill(target.id)
        lead.get_by_role("button", name="Search").click()
        expect(lead.get_by_role("article")).to_have_count(1)
        expect(lead.locator("#search-status")).to_have_text("1 of 60 rows of the pool")
        decision = lead.locator("#search-results article")
        expect(decision.get_by_role("rowheader", name="gold model")).to_be_visible()
        lead.get_by_role("button", name="Right is better").click()
        expect(decision.locator("mark")).to_contain_text("next run of curate, the right response wins")
        expect(decision.locator("h2")).to_have_text(["Left, chosen in the poolWins", "Right"])
        lead.get_by_role("button", name="Disagreements").click()
        lead.get_by_label("Pairs to show").select_option("Ruled")
        card = lead.locator("#reviews article")
        expect(card.get_by_role("button", pressed=True)).to_have_text("Right is better")
        for title in ("Tie", "Right is better"):
            card.get_by_role("button", name=title).click()
            expect(card).to_contain_text(f"Ruled: {title}.")
        lead.get_by_role("button", name="Decisions").click()
        expect(decision).to_contain_text("Kept")
        curate(workspace)
        lead.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        expect(decision.locator("h2")).to_have_text(["Left, chosen in the pool", "RightWins"])
        expect(decision.locator(".summary .tag, mark")).to_have_text(["Gold"])
    gold = {pair.id: pair.winner for pair in read_pairs(result.curated) if pair.meta["curation"] == "gold"}
    assert gold[target.id] == target.flipped().winner
    assert (
        all(gold[pair.id] == pair.winner for pair in pool if pair.id in answered_ids)
        and len(set(answered_ids)) == 6
    )
