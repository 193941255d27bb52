// DOM helpers and pair rendering, shared by both pages.

export const CHOICE_TITLES = { left: "Left", right: "Right", tie: "Tie", undecided: "Cannot decide", skip: "Skipped" };

export const getElement = (id) => document.getElementById(id);

/** String children become text nodes, never markup. Falsy children other than 0 are omitted. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

/** Shows `message` in the error banner, or hides the banner if `message` is empty. */
export function showError(message) {
  const banner = getElement("error-banner");
  // Setting the same text again would make a screen reader repeat it on every retry.
  if (banner.textContent !== message) banner.textContent = message;
  banner.hidden = !message;
}

export function formatNumber(value, fractionDigits = 0, unit = "") {
  if (value === null || value === undefined) return "–";
  const options = { minimumFractionDigits: fractionDigits, maximumFractionDigits: fractionDigits };
  return value.toLocaleString("en", options) + unit;
}

export const describeError = (error) => (error.status ? error.message : "The connection is lost, so the action failed.");

/** Returns an event handler that runs `action` and shows its error, if any, in the error banner. */
export function createHandler(action) {
  return async (event) => {
    event?.preventDefault();
    try {
      await action(event);
      showError("");
    } catch (error) {
      showError(describeError(error));
    }
  };
}

function renderTableRow([title, ...values]) {
  const cells = values.map((value) => createElement("td", {}, value));
  return createElement("tr", {}, createElement("th", { scope: "row" }, title), ...cells);
}

export function renderTable(columnTitles, rows) {
  const headerCells = columnTitles.map((title) => createElement("th", { scope: "col" }, title));
  const head = createElement("thead", {}, createElement("tr", {}, ...headerCells));
  return createElement("table", { className: "data" }, head, createElement("tbody", {}, ...rows.map(renderTableRow)));
}

function renderTurnText(turn, isRaw) {
  // The server rendered and sanitized `turn.html`. This is the only use of innerHTML on either page.
  const content = isRaw ? { className: "text raw", textContent: turn.text } : { className: "text", innerHTML: turn.html };
  const element = createElement("div", { dir: "auto", tabIndex: -1, ...content });
  // A click focuses a table or formula, so that the arrow keys scroll it if it overflows.
  for (const child of element.querySelectorAll("table, .formula")) child.tabIndex = -1;
  return element;
}

function renderTurnWithRole(turn, content) {
  const className = turn.role === "user" ? "turn user" : "turn";
  const role = createElement("b", { className: "role" }, turn.role);
  return createElement("div", { className }, role, content);
}

function renderDiff(segments) {
  const nodes = segments.map(([text, isDifferent]) => (isDifferent ? createElement("mark", {}, text) : text));
  return createElement("div", { className: "text raw", dir: "auto" }, ...nodes);
}

function renderCheck({ outcome, reason }) {
  return createElement("p", { className: "check" }, createElement("b", {}, `A model's opinion: ${outcome}. `), reason);
}

function renderResponse(pair, sideIndex, { isRaw, diff, winner, titles = ["Left", "Right"] }) {
  const turns = pair.sides[sideIndex];
  const isWinner = winner === ["left", "right"][sideIndex];
  const check = pair.checks[sideIndex];
  const renderedTurns = turns.map((turn, index) => {
    const content = diff ? renderDiff(diff[sideIndex][index]) : renderTurnText(turn, isRaw);
    return turns.length > 1 ? renderTurnWithRole(turn, content) : content;
  });
  return createElement(
    "section",
    { className: "side", ariaLabel: `${titles[sideIndex]} response` },
    createElement("h2", {}, titles[sideIndex], isWinner && createElement("span", { className: "tag keep" }, "Wins")),
    ...renderedTurns,
    check && renderCheck(check),
  );
}

/** Returns the elements for a pair's conversation and for its two responses. */
export function renderPair(pair, options = {}) {
  const turns = pair.conversation.map((turn) => renderTurnWithRole(turn, renderTurnText(turn, options.isRaw)));
  return [
    createElement("section", { className: "conversation", ariaLabel: "Conversation" }, ...turns),
    createElement("div", { className: "sides" }, renderResponse(pair, 0, options), renderResponse(pair, 1, options)),
  ];
}
