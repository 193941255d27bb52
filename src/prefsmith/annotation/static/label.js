// The labelling page.

import { createSubmissionId, requestJson } from "./api.js";
import { CHOICE_TITLES, createElement, formatNumber, getElement, renderPair, showError } from "./dom.js";
import { Drafts } from "./drafts.js";
import { Outbox } from "./outbox.js";

const ATTRIBUTE_NAMES = ["category", "objectivity", "controversiality", "qualities", "guideline"];
// Answers within this time of a new pair are ignored, so a double click or key bounce cannot label it unseen.
const DEBOUNCE_MS = 300;
// After this time on screen, a pair is assumed to be in use and stays even if its lease is lost.
const READING_THRESHOLD_MS = 1000;
const POLL_INTERVAL_MS = 3000;
const MAX_UNDO_COUNT = 50;
const PACE_WINDOW_SIZE = 20;

const loadedPairs = []; // The first one is displayed.
const undoStack = [];
const viewOptions = { isRaw: false, showsDiff: false };
let progress;
let outbox;
let drafts;
let maxTextLength;
let displayedAtMs;
let answerCount = 0;
let rejectionMessage = "";
let isTabInactive = false;

const focusPairPanel = () => getElement("pair-panel").focus({ preventScroll: true });

function readForm() {
  return {
    attributes: Object.fromEntries(ATTRIBUTE_NAMES.map((name) => [name, getElement(name).value])),
    tools: [...getElement("tools").querySelectorAll(":checked")].map((checkbox) => checkbox.value),
    note: getElement("note").value,
  };
}

/** Returns a message if a text field exceeds the server's limit. `maxlength` would truncate pasted text silently. */
function getLengthError() {
  const field = [...document.querySelectorAll("textarea")].find(({ value }) => value.length > maxTextLength);
  if (!field || !loadedPairs.length) return "";
  const counts = `${formatNumber(field.value.length)} characters, and the limit is ${formatNumber(maxTextLength)}`;
  return `The field "${field.id}" has ${counts}. Shorten it to answer this pair.`;
}

function saveDraft() {
  if (!loadedPairs.length) return;
  showError(getLengthError() || rejectionMessage);
  showProgress();
  drafts.setForm(loadedPairs[0].id, readForm());
}

function fillForm(pair) {
  const form = drafts.getForm(pair.id) ?? {};
  for (const name of ATTRIBUTE_NAMES) {
    const field = getElement(name);
    field.value = (form.attributes ?? pair.attributes)?.[name] ?? "";
    // A predicted categorical attribute can be corrected but not cleared, so its blank option is disabled.
    if (field.options) field.options[0].disabled = Boolean(pair.attributes);
  }
  for (const checkbox of getElement("tools").elements) checkbox.checked = form.tools?.includes(checkbox.value) ?? false;
  getElement("note").value = form.note ?? "";
  getElement("protocol").textContent = pair.protocol;
  if (form.attributes) refreshProtocol();
}

function showCurrentPair() {
  const [pair] = loadedPairs;
  getElement("empty").hidden = Boolean(pair);
  getElement("notes").hidden = !pair;
  for (const button of document.querySelectorAll("[data-choice]")) button.disabled = !pair;
  getElement("undo").disabled = !undoStack.length;
  showPairTexts();
  if (!pair) return;
  fillForm(pair);
  focusPairPanel();
  displayedAtMs = performance.now();
  for (const container of [window, getElement("pair-panel"), getElement("notes")]) container.scrollTo(0, 0);
}

async function showPairTexts() {
  const [pair] = loadedPairs;
  const diff = viewOptions.showsDiff ? pair?.diff : undefined;
  getElement("pair").replaceChildren(...(pair ? renderPair(pair, { isRaw: viewOptions.isRaw, diff }) : []));
  getElement("pair").dataset.id = pair?.id ?? "";
  if (pair && viewOptions.showsDiff && !pair.diff) {
    pair.diff = await requestJson(`differences/${pair.id}`).catch(() => undefined);
    if (pair.diff && pair === loadedPairs[0]) showPairTexts();
  }
}

function formatMedianPace() {
  const durations = undoStack.slice(-PACE_WINDOW_SIZE).map(({ seconds }) => seconds);
  if (durations.length < 3) return "";
  durations.sort((first, second) => first - second);
  return ` · ${Math.round(durations[Math.floor(durations.length / 2)])} s per pair`;
}

/** Returns the heading and the detail to show when there is no pair. */
function getEmptyMessages(unsavedCount) {
  if (unsavedCount) return ["Waiting for the server.", ""];
  if (progress.waiting > progress.skipped) {
    return ["The remaining pairs are assigned to other annotators.", "A pair that they leave unanswered appears here."];
  }
  return [
    progress.skipped ? "Only the pairs that you skipped are left." : "Nothing is left for you to label.",
    progress.is_job_finished ? "The job has no more rounds." : "If the job starts another round, its pairs appear here.",
  ];
}

function showProgress() {
  const unsavedCount = outbox.answers.length;
  const saveStatus = unsavedCount ? `${unsavedCount} unsaved` : "All saved";
  getElement("save-status").textContent = getLengthError() ? "Too long to save" : saveStatus;
  if (!progress) return;
  const answered = progress.yours.toLocaleString("en");
  const remaining = progress.waiting.toLocaleString("en");
  getElement("progress").textContent = `${answered} by you · ${remaining} to go${formatMedianPace()}`;
  Object.assign(getElement("progress-bar"), { max: progress.total || 1, value: progress.complete });
  getElement("show-skipped").hidden = !progress.skipped;
  [getElement("empty-message").textContent, getElement("empty-detail").textContent] = getEmptyMessages(unsavedCount);
}

function submitAnswer(choice) {
  const seconds = (performance.now() - displayedAtMs) / 1000;
  if (!loadedPairs.length || seconds < DEBOUNCE_MS / 1000) return;
  if (getLengthError()) return getElement("error-banner").scrollIntoView({ block: "nearest" });
  const pair = loadedPairs.shift();
  const form = readForm();
  undoStack.push({ pair, form, seconds });
  if (undoStack.length > MAX_UNDO_COUNT) undoStack.shift();
  outbox.addAnswer({ submission: createSubmissionId(), id: pair.id, choice, seconds, ...form });
  const keepsDraft = choice === "skip" && drafts.getForm(pair.id);
  drafts.setForm(pair.id, keepsDraft ? { ...form, isStored: true } : undefined);
  answerCount += 1;
  getElement("last-action").textContent = `Answer ${answerCount}: ${CHOICE_TITLES[choice]}`;
  rejectionMessage = "";
  showCurrentPair();
  showProgress();
}

function undoAnswer() {
  if (!undoStack.length) return;
  const { pair, form } = undoStack.pop();
  drafts.setForm(pair.id, form);
  loadedPairs.splice(0, loadedPairs.length, pair, ...loadedPairs.filter(({ id }) => id !== pair.id));
  outbox.addAnswer({ submission: createSubmissionId(), id: pair.id, choice: "undo" });
  getElement("last-action").textContent = `Answer ${answerCount} undone`;
  answerCount -= 1;
  showCurrentPair();
  showProgress();
}

function toggleViewOption(buttonId, option) {
  viewOptions[option] = !viewOptions[option];
  getElement(buttonId).ariaPressed = viewOptions[option];
  showPairTexts();
}

/** Leases belong to an annotator and not to a tab, so an older tab would show the same pairs as a newer one. */
function deactivateTab() {
  isTabInactive = true;
  loadedPairs.length = 0;
  undoStack.length = 0;
  showCurrentPair();
  getElement("empty").hidden = true;
  showError("Labelling continues in a newer tab. Reload this page to label here.");
}

function handleResponse(response) {
  if (isTabInactive) return;
  const [displayedPair] = loadedPairs;
  // A pair that was reassigned to another annotator is removed, unless it is being read, edited or undone.
  const isBeingRead = (pair) => pair === displayedPair && performance.now() - displayedAtMs > READING_THRESHOLD_MS;
  const isInUse = (pair) => isBeingRead(pair) || drafts.getForm(pair.id);
  const isStillHeld = ({ id }) => !response.gone.includes(id) || outbox.answers.some((answer) => answer.id === id);
  loadedPairs.splice(0, loadedPairs.length, ...loadedPairs.filter((pair) => isStillHeld(pair) || isInUse(pair)));
  const knownIds = [...loadedPairs, ...outbox.answers].map(({ id }) => id);
  loadedPairs.push(...response.pairs.filter(({ id }) => !knownIds.includes(id)));
  progress = response.progress;
  if (!displayedPair || loadedPairs[0] !== displayedPair) showCurrentPair();
  showError(getLengthError() || rejectionMessage);
  showProgress();
}

function handleError(error, isRejected) {
  if (isRejected) {
    rejectionMessage = `An answer was not stored. ${error.message}`;
    showError(rejectionMessage);
  } else {
    const cause = error.status ? error.message : "The connection is lost.";
    showError(`${cause} Your answers are kept in this browser, and will be sent.`);
  }
  showProgress();
}

/** A key would change a closed dropdown's value unnoticed, so a value is chosen only from the open list. */
function preventValueChange(event) {
  if (/^(\S|Arrow.+|Page.+|Home|End)$/.test(event.key)) event.preventDefault();
  if (["ArrowUp", "ArrowDown"].includes(event.key)) event.target.showPicker?.();
}

function registerShortcuts() {
  const actionByKey = {
    ArrowLeft: () => submitAnswer("left"),
    a: () => submitAnswer("left"),
    ArrowRight: () => submitAnswer("right"),
    b: () => submitAnswer("right"),
    t: () => submitAnswer("tie"),
    c: () => submitAnswer("undecided"),
    s: () => submitAnswer("skip"),
    u: undoAnswer,
    r: () => getElement("raw").click(),
    d: () => getElement("differences").click(),
    n: () => getElement("note").focus(),
    e: () => getElement("guideline").focus(),
  };
  for (const [index, checkbox] of [...getElement("tools").elements].entries()) {
    actionByKey[index + 1] = () => checkbox.click();
  }
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") return focusPairPanel();
    // With a non-Latin keyboard layout, use the physical key's letter.
    const key = /^[^\x00-\x7f]$/.test(event.key) ? event.code.slice(-1) : event.key;
    const action = actionByKey[key.length > 1 ? key : key.toLowerCase()];
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key.length > 1);
    if (hasModifier || event.target.matches("textarea")) return;
    if (event.target.matches("select")) preventValueChange(event);
    // Arrow keys scroll a focused element that overflows horizontally.
    else if (key.startsWith("Arrow") && event.target.scrollWidth > event.target.clientWidth) return;
    if (!action) return;
    event.preventDefault();
    if (!event.repeat) action();
  });
}

async function refreshProtocol() {
  const [pair] = loadedPairs;
  const protocol = await requestJson("protocol", { body: readForm().attributes }).catch(() => "");
  if (pair === loadedPairs[0]) getElement("protocol").textContent = protocol;
}

function registerEventHandlers() {
  for (const button of document.querySelectorAll("[data-choice]")) {
    button.onclick = () => submitAnswer(button.dataset.choice);
  }
  getElement("undo").onclick = undoAnswer;
  getElement("raw").onclick = () => toggleViewOption("raw", "isRaw");
  getElement("differences").onclick = () => toggleViewOption("differences", "showsDiff");
  getElement("show-skipped").onclick = () => outbox.syncWithServer({ with_skipped: true });
  getElement("notes").oninput = saveDraft;
  for (const select of document.querySelectorAll("select")) {
    select.onchange = () => {
      focusPairPanel();
      refreshProtocol();
    };
  }
  addEventListener("beforeunload", (event) => {
    if (outbox.answers.length) event.preventDefault();
  });
}

function pollForPairs() {
  if (!loadedPairs.length && !isTabInactive) outbox.syncWithServer();
}

async function initializePage() {
  let session;
  try {
    session = await requestJson("me");
  } catch (error) {
    showError(error.status ? error.message : "The connection is lost. Retrying.");
    if (error.status !== 401) setTimeout(initializePage, POLL_INTERVAL_MS);
    return;
  }
  maxTextLength = session.max_text_length;
  getElement("annotator-name").textContent = session.name;
  getElement("lead-link").hidden = !session.is_lead;
  getElement("general-guideline").textContent = session.guideline;
  for (const select of document.querySelectorAll("select")) {
    select.append(...["", ...session.choices[select.name]].map((choice) => new Option(choice)));
  }
  session.tools.forEach((tool, index) => {
    const checkbox = createElement("input", { type: "checkbox", value: tool });
    getElement("tools").append(createElement("label", {}, checkbox, `${tool} `, createElement("kbd", {}, index + 1)));
  });
  const sessionKey = `${session.workspace} ${session.name}`;
  const tabChannel = new BroadcastChannel(sessionKey);
  tabChannel.onmessage = deactivateTab;
  tabChannel.postMessage(null);
  drafts = new Drafts(sessionKey);
  outbox = new Outbox(sessionKey, {
    getLoadedIds: () => loadedPairs.map(({ id }) => id),
    getDraftedIds: () => drafts.ids,
    onResponse: handleResponse,
    onError: handleError,
  });
  registerShortcuts();
  registerEventHandlers();
  setInterval(pollForPairs, POLL_INTERVAL_MS);
  outbox.syncWithServer();
}

initializePage();
