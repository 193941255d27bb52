// Annotators' votes and the lead's ruling buttons, shared by the Disagreements and Decisions tabs.

import { createSubmissionId, requestJson } from "./api.js";
import { CHOICE_TITLES, createElement, describeError } from "./dom.js";

export const RULING_TITLES = { left: "Left is better", right: "Right is better", tie: "Tie", undecided: "Drop" };

/** Renders a button for each of `choices`. `onSaved(choice)` is called after the server has stored a ruling. */
export function renderRulingButtons(pair, choices, onSaved) {
  const statusElement = createElement("span", { role: "status" });
  // An error stays beside its buttons until a ruling on this pair is saved.
  const errorElement = createElement("span", { className: "error", role: "alert", hidden: true });
  const buttons = choices.map((value) =>
    createElement("button", { value, onclick: () => submitRuling(value) }, RULING_TITLES[value]),
  );

  function showRuling(choice) {
    for (const button of buttons) button.ariaPressed = button.value === choice;
    statusElement.textContent = `Ruled: ${RULING_TITLES[choice]}.`;
  }

  async function submitRuling(choice) {
    const body = { submission: createSubmissionId(), id: pair.id, row_index: pair.row_index, left: pair.left, choice };
    try {
      await requestJson("lead/rule", { body });
    } catch (error) {
      Object.assign(errorElement, { hidden: false, textContent: `Not saved: ${RULING_TITLES[choice]}. ${describeError(error)}` });
      errorElement.scrollIntoView({ block: "nearest" });
      return;
    }
    errorElement.hidden = true;
    showRuling(choice);
    onSaved(choice);
  }

  if (pair.ruling) showRuling(pair.ruling);
  return createElement("div", { className: "ruling" }, ...buttons, statusElement, errorElement);
}

export function renderVote(vote, predictedAttributes) {
  const { name, choice, title = CHOICE_TITLES[choice], tools, note } = vote;
  const heading = createElement("b", {}, `${name}: ${title}`);
  const corrections = Object.entries(vote.attributes ?? vote.partial_attributes ?? {})
    .filter(([attribute, value]) => value !== (predictedAttributes?.[attribute] ?? ""))
    .map(([attribute, value]) => createElement("small", {}, ` · ${attribute}: ${value || "cleared"}`));
  return createElement("li", {}, heading, tools && ` (${tools.join(", ")})`, note && ` – ${note}`, ...corrections);
}
