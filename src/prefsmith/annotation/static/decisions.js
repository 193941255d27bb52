// The lead's Decisions tab.

import { requestJson } from "./api.js";
import { CHOICE_TITLES, createElement, createHandler, formatNumber, getElement, renderPair, renderTable } from "./dom.js";
import { RULING_TITLES, renderRulingButtons, renderVote } from "./rulings.js";

const GROUP_TITLES = { keep: "Kept", flip: "Flipped", gold: "Gold", drop: "Dropped" };
const LABEL_TITLES = { pool: "chosen in the pool", judges: "chosen by the judges", verifier: "chosen by the verifier" };
const SEARCH_TIMEOUT_SECONDS = 600;

let activeQuery = new URLSearchParams();
let displayedVersion;
let nextRowIndex;

/** The rule uses the fitted rate, and never the audit's raw rate. Older decisions do not record it. */
function describeSource({ fitted_wrong: percent, audited, audited_wrong: wrongCount }) {
  const rate = percent ? `, which the rule fitted as ${percent < 1 ? "under 1%" : formatNumber(percent, 0, "%")}` : "";
  const audit = audited ? `its audit (${formatNumber(wrongCount)} of ${formatNumber(audited)} labels wrong), ` : "";
  const basis = `${audit}how often the signals contradict its labels, and any other sources' rates`;
  return `So does the source's error rate${rate}. That rate comes from ${basis}.`;
}

function renderEvidence({ signals, source, is_frozen: isFrozen, is_paper_rule: isPaperRule }) {
  const rows = signals.map(({ name, favors, gap, percent, weight }) => [
    name,
    CHOICE_TITLES[favors] ?? "Neither",
    percent ? formatNumber(Math.min(percent, 99), 0, "% likely") : formatNumber(gap, 2),
    ...(isPaperRule ? [] : [formatNumber(weight && 100 * weight, 0, "%")]),
  ]);
  const notes = [
    !isPaperRule && "Weights are averages over gold. The responses' length and formatting also count.",
    source && describeSource(source),
    isFrozen && "The decision is frozen for a verification, and the signals may have changed since.",
  ];
  return createElement(
    "div",
    { className: "evidence" },
    renderTable(["Signal", "Favours", "Gap", ...(isPaperRule ? [] : ["Weight"])], rows),
    createElement("small", {}, notes.filter(Boolean).join(" ")),
  );
}

function renderSummary(card) {
  const { imported, ruling, evidence } = card;
  const votes = [
    ...(card.votes ?? []).map(({ name, choice, note }) => ({ name, choice, note })),
    ...(imported ? [{ ...imported, name: `Gold file (${imported.name})` }] : []),
    ...(ruling ? [{ name: "The lead's ruling", title: RULING_TITLES[ruling] }] : []),
  ];
  const origin = [card.reason, card.source, `${card.file}, row ${card.row}`, card.id].filter(Boolean).join(" · ");
  const tag = createElement("b", { className: `tag ${card.group}` }, GROUP_TITLES[card.group]);
  const statement = createElement(
    "div",
    {},
    createElement("p", {}, tag, " ", card.explanation, " ", createElement("b", {}, card.result)),
    card.pending && createElement("p", {}, createElement("mark", {}, card.pending)),
    votes.length > 0 && createElement("ul", {}, ...votes.map((vote) => renderVote(vote))),
    createElement("p", {}, createElement("small", {}, origin)),
  );
  return createElement("div", { className: "summary columns" }, statement, evidence && renderEvidence(evidence));
}

function renderCard(card) {
  const titles = ["left", "right"].map((side) =>
    [CHOICE_TITLES[side], side === card.chosen_side && LABEL_TITLES[card.labelled_by]].filter(Boolean).join(", "),
  );
  const refreshSummary = createHandler(async () => {
    const updatedCard = await requestJson(`lead/decision?row_index=${card.row_index}`);
    if (updatedCard?.id === card.id) article.firstChild.replaceWith(renderSummary(updatedCard));
    await refreshDecisions();
  });
  const article = createElement(
    "article",
    {},
    renderSummary(card),
    ...(card.id ? renderPair(card, { titles, winner: card.winner }) : []),
    card.can_overrule && renderRulingButtons(card, ["left", "right", "undecided"], () => refreshSummary()),
  );
  return article;
}

/** Returns the response to a GET with the active query, or undefined if a newer search has started since. */
async function requestForActiveQuery(path, extraParameters = "") {
  const query = activeQuery;
  const response = await requestJson(`${path}?${query}${extraParameters}`, { timeoutSeconds: SEARCH_TIMEOUT_SECONDS });
  return query === activeQuery ? response : undefined;
}

async function loadPage(startIndex) {
  const page = await requestForActiveQuery("lead/decisions", `&start=${startIndex}`);
  if (!page) return;
  // A row index refers to one version of the decisions.
  if (startIndex && page.version !== displayedVersion) return refreshDecisions();
  displayedVersion = page.version;
  nextRowIndex = page.next;
  getElement("search-results").append(...page.rows.map(renderCard));
  getElement("load-more").hidden = nextRowIndex === null;
}

async function showCount(notice) {
  const counts = await requestForActiveQuery("lead/decision-count");
  if (!counts) return;
  const { matching, total } = counts;
  const message = `${matching < total ? `${formatNumber(matching)} of ` : ""}${formatNumber(total)} rows of the pool`;
  getElement("search-status").textContent = total ? notice + message : "curate has made no decisions yet.";
}

/** Runs `query` from its first row. Counting can take longer than the first page, so each has a request. */
async function runSearch(query, notice = "") {
  activeQuery = new URLSearchParams(query);
  displayedVersion = undefined;
  getElement("search-results").replaceChildren();
  getElement("load-more").hidden = true;
  getElement("search-status").textContent = "Searching…";
  try {
    await Promise.all([loadPage(0), showCount(notice)]);
  } catch (error) {
    getElement("search-status").textContent = "The search failed.";
    throw error;
  }
}

export async function startSearch() {
  const decision = getElement("decision").value;
  await runSearch({ text: getElement("search-text").value, ...(decision && { decision }) });
}

/** Repeats the search if curate has replaced the displayed decisions. */
export async function refreshDecisions() {
  const version = await requestJson("lead/decisions-version");
  const isStale = displayedVersion !== undefined && version !== displayedVersion;
  if (isStale) await runSearch(activeQuery, "Updated after a new run of curate: ");
}

getElement("search").onsubmit = createHandler(startSearch);
getElement("decision").onchange = createHandler(startSearch);
getElement("load-more").onclick = createHandler(async ({ target }) => {
  target.disabled = true;
  await loadPage(nextRowIndex).finally(() => (target.disabled = false));
});
