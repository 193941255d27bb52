// The lead's page: its tabs, team statistics and disagreements.

import { requestJson } from "./api.js";
import { refreshDecisions, startSearch } from "./decisions.js";
import { createElement, createHandler, formatNumber, getElement, renderPair, renderTable } from "./dom.js";
import { RULING_TITLES, renderRulingButtons, renderVote } from "./rulings.js";

const REFRESH_INTERVAL_MS = 15000;
const REVIEW_PAGE_SIZE = 10;

let annotatorNames = [];
// A snapshot of the selected group, so that a ruling does not shift the pages.
let reviewIds = [];

function showTable(containerId, columnTitles, rows) {
  getElement(containerId).replaceChildren(renderTable(columnTitles, rows));
}

function showNextStep(nextStep) {
  const parts = nextStep.split("`").map((text, index) => (index % 2 ? createElement("code", {}, text) : text));
  getElement("next-step").replaceChildren(...parts);
}

function showRounds(rounds, queue) {
  function formatAnswered(roundNumber) {
    const counts = queue.find(({ round }) => round === roundNumber);
    return counts && `${formatNumber(counts.answered)} of ${formatNumber(counts.pairs)}`;
  }

  const rows = rounds.map((round) => [
    round.number || "Start",
    formatAnswered(round.number) ?? "–",
    formatNumber(round.gold),
    formatNumber(round.silver),
    formatNumber(round.accuracy?.value, 1, "%"),
  ]);
  if (formatAnswered(null)) rows.push(["Verification", formatAnswered(null), "–", "–", "–"]);
  if (rows.length) showTable("rounds", ["Round", "Answered", "Gold", "Silver", "Accuracy on gold"], rows);
  else getElement("rounds").textContent = "No pairs have been queued for labelling.";
}

function showAgreement(agreement) {
  const formatAlpha = ({ alpha, pairs }) => `${formatNumber(alpha, 2)} (${formatNumber(pairs)})`;
  const rows = Object.entries(agreement).map(([group, { people, judges }]) => [
    group,
    formatAlpha(people),
    formatAlpha(judges),
  ]);
  showTable("agreement", ["Pairs", "Among annotators", "With the judges"], rows);
}

function buildAnnotatorRow(annotator) {
  const revokeLinks = createHandler(async () => {
    if (!confirm(`Revoke the links of ${annotator.name}? Their labels are kept.`)) return;
    await requestJson("lead/remove", { body: { name: annotator.name } });
    hideInvitation();
    await showOverview();
  });
  const buttonProperties = { onclick: revokeLinks, ariaLabel: `Revoke links of ${annotator.name}` };
  const leftPercent = formatNumber(annotator.left, 0, "%");
  return [
    annotator.name,
    formatNumber(annotator.labels),
    formatNumber(annotator.median_seconds, 0, " s"),
    annotator.is_one_sided ? createElement("mark", {}, `${leftPercent}, one-sided`) : leftPercent,
    formatNumber(annotator.agrees, 0, "%"),
    formatNumber(annotator.undecided),
    annotator.has_link && createElement("button", buttonProperties, "Revoke links"),
  ];
}

function showAnnotators(annotators) {
  annotatorNames = annotators.map(({ name }) => name.toLowerCase());
  const titles = ["Name", "Labels", "Median time", "Prefers left", "Agrees with others", "Cannot decide", "Access"];
  showTable("annotators", titles, annotators.map(buildAnnotatorRow));
}

function showCosts(annotators, spendingByJudge) {
  const sumField = (field) => annotators.reduce((sum, annotator) => sum + annotator[field], 0);
  const annotatorRow = [
    "Annotators",
    `${formatNumber(sumField("labels"))} labels`,
    formatNumber(sumField("hours"), 1, " hours in the app"),
  ];
  const judgeRows = Object.entries(spendingByJudge).map(([name, { calls, cost }]) => [
    name,
    `${formatNumber(calls)} calls`,
    `$${formatNumber(cost, 2)}`,
  ]);
  showTable("cost", ["Labeller", "Work", "Cost"], [annotatorRow, ...judgeRows]);
}

async function showReviewPage(startIndex) {
  const ids = reviewIds;
  const pageIds = ids.slice(startIndex, startIndex + REVIEW_PAGE_SIZE);
  const endIndex = startIndex + pageIds.length;
  const query = new URLSearchParams(pageIds.map((id) => ["id", id]));
  const pairs = pageIds.length ? await requestJson(`lead/reviews?${query}`) : [];
  // Discard the response if another group has been selected.
  if (ids !== reviewIds) return;
  getElement("reviews").replaceChildren(...pairs.map(renderReview));
  const range = `${formatNumber(startIndex + 1)} to ${formatNumber(endIndex)} of ${formatNumber(ids.length)}`;
  getElement("review-range").textContent = ids.length ? range : "There are no such pairs.";
  for (const [buttonId, index] of [["previous-reviews", startIndex - REVIEW_PAGE_SIZE], ["next-reviews", endIndex]]) {
    const onclick = createHandler(() => showReviewPage(index));
    Object.assign(getElement(buttonId), { hidden: index < 0 || index >= ids.length, onclick });
  }
  scrollTo(0, 0);
}

async function showReviews() {
  const group = getElement("review-group").value;
  const ids = await requestJson(`lead/review-ids?group=${group}`, { timeoutSeconds: 120 });
  if (group !== getElement("review-group").value) return;
  reviewIds = ids;
  await showReviewPage(0);
}

async function showOverview() {
  const overview = await requestJson("lead/overview", { timeoutSeconds: 120 });
  document.querySelector("main").hidden = false;
  document.querySelector("nav").hidden = false;
  showNextStep(overview.status.next_step);
  getElement("dispute-count").textContent = `(${formatNumber(overview.disputed)})`;
  showRounds(overview.status.rounds, overview.queue);
  showAgreement(overview.agreement);
  showAnnotators(overview.people);
  showCosts(overview.people, overview.status.spent);
}

function describeOutcome({ outcome, ruling }) {
  if (!outcome) return "The pair has no label yet.";
  const winner = { left: "Left", right: "Right" }[outcome];
  if (winner) return `${winner} wins, by the ${ruling ? "ruling" : "votes"}.`;
  return `The pair is dropped, since the ${ruling ? "ruling gives" : "votes give"} it no winner.`;
}

function renderReview(pair) {
  const outcomeElement = createElement("p", {}, describeOutcome(pair));

  function showRuledOutcome(choice) {
    const outcome = describeOutcome({ outcome: choice, ruling: choice });
    outcomeElement.textContent = `${outcome} It applies from the next run of curate.`;
    showOverview().catch(() => {});
  }

  return createElement(
    "article",
    {},
    createElement("ul", {}, ...pair.votes.map((vote) => renderVote(vote, pair.attributes))),
    pair.attributes?.guideline && createElement("p", {}, `Guideline: ${pair.attributes.guideline}`),
    ...renderPair(pair),
    renderRulingButtons(pair, Object.keys(RULING_TITLES), showRuledOutcome),
    outcomeElement,
  );
}

async function selectTab(selectedButton) {
  for (const button of document.querySelectorAll("[data-section]")) {
    button.ariaPressed = button === selectedButton;
    getElement(button.dataset.section).hidden = button !== selectedButton;
  }
  if (selectedButton.dataset.section === "disputes") await showReviews();
  await (selectedButton.dataset.section === "decisions" ? startSearch() : showOverview());
}

async function inviteAnnotator() {
  const name = getElement("name").value;
  const isExistingName = annotatorNames.includes(name.trim().toLowerCase());
  if (isExistingName && !confirm("This name is already in use. Is the link for the same person?")) return;
  const token = await requestJson("lead/invite", { body: { name } });
  getElement("name").value = "";
  getElement("link-label").textContent = `Link for ${name.trim()}`;
  getElement("link").value = new URL(`./#${token}`, location.href);
  getElement("copy-status").textContent = "";
  getElement("invitation").hidden = false;
  getElement("link").select();
  await showOverview();
}

function hideInvitation() {
  getElement("invitation").hidden = true;
}

function copyLink() {
  getElement("link").select();
  // navigator.clipboard is undefined on a page that another machine serves over plain HTTP.
  getElement("copy-status").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C to copy";
}

function refreshPage() {
  if (document.hidden) return;
  // Rebuilding the table would remove the keyboard focus from its buttons.
  const hasFocus = getElement("annotators").contains(document.activeElement);
  if (!getElement("team").hidden && !hasFocus) showOverview().catch(() => {});
  if (!getElement("decisions").hidden) refreshDecisions().catch(() => {});
}

for (const button of document.querySelectorAll("[data-section]")) {
  button.onclick = createHandler(() => selectTab(button));
}
getElement("invite").onsubmit = createHandler(inviteAnnotator);
getElement("name").oninput = hideInvitation;
getElement("copy-link").onclick = copyLink;
getElement("review-group").onchange = createHandler(showReviews);
createHandler(showOverview)();
setInterval(refreshPage, REFRESH_INTERVAL_MS);
document.addEventListener("visibilitychange", refreshPage);
