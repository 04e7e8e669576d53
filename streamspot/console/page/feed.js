// Lists the hits. The list is one page of the journal, which is requested again at every change.

import { raiseAlarm } from "./alarm.js";
import { buildQuery, coalesceCalls, sendRequest } from "./api.js";
import * as detail from "./detail.js";
import { getElement, renderList, setFields, setOptions, showText, updateTitle } from "./dom.js";
import { formatTime } from "./format.js";

const PAGE_SIZE = 50;
const MAX_ONGOING_HITS = 1000;

const filterForm = getElement("filter");
const feedList = getElement("feed");
const unstoredEntries = new Map(); // hits that are not in the journal (a full disk), by ID
const ongoingHitIds = new Set(); // events that have raised their alarm and have not ended
let storedEntries = [];
let beforeNumber; // the page cursor; undefined on the first page
let latestNumber;
let errorText = "";
let isPointerFocus = false; // whether a click, and not the Tab key, moved the focus last

function readFilter() {
  const filter = Object.fromEntries(new FormData(filterForm));
  for (const name of ["since", "until"]) {
    if (filter[name]) filter[name] = new Date(Math.max(new Date(filter[name]), 0)).toISOString();
  }
  return filter;
}

// Returns whether a filter or an older page can hide new hits.
function isFiltered() {
  return Boolean(beforeNumber) || buildQuery(readFilter()).size > 0;
}

function listVisibleEntries() {
  const entries = isFiltered() ? storedEntries : [...unstoredEntries.values(), ...storedEntries];
  return entries.toSorted((first, second) => second.number - first.number);
}

export const refresh = coalesceCalls(async () => {
  try {
    const query = buildQuery({ ...readFilter(), before: beforeNumber, count: PAGE_SIZE });
    storedEntries = await sendRequest("GET", `hits?${query}`);
    errorText = "";
  } catch (error) {
    errorText = `✕ This list may be out of date: ${error.message}. Trying again…`;
  }
  renderFeed();
  await detail.updateSelection(listVisibleEntries());
  // The count ignores the filter, so that the operator notices every new hit.
  if (isFiltered())
    await sendRequest("GET", `hits?count=${PAGE_SIZE}`).then(showOpenCount, () => {});
  else showOpenCount(storedEntries);
});

function showOpenCount(latestEntries) {
  const openCount = latestEntries.filter(({ verdict }) => !verdict).length + unstoredEntries.size;
  const countText = openCount < PAGE_SIZE ? `${openCount}` : `${PAGE_SIZE}+`;
  showText(getElement("open-count"), openCount ? countText : "");
  updateTitle({ openHits: openCount ? `${countText} open` : "" });
}

export function retryFailedRefresh() {
  if (errorText) refresh();
}

// Loads the hits that arrived while the page was disconnected, and raises an alarm if there are any.
export async function catchUp() {
  await refresh();
  const [latestEntry] = await sendRequest("GET", "hits?count=1").catch(() => []);
  if (latestEntry?.number > latestNumber) {
    raiseAlarm("New hits while the page was disconnected", latestEntry.hit.label);
  }
  latestNumber = latestEntry?.number ?? 0;
}

// Deletes the oldest key of a Set or a Map that has more than `maxSize` keys.
function limitSize(collection, maxSize) {
  if (collection.size > maxSize) collection.delete(collection.keys().next().value);
}

export function handleHit(hit) {
  latestNumber = hit.seq;
  const wasOngoing = ongoingHitIds.delete(hit.id);
  if (!wasOngoing && !unstoredEntries.has(hit.id)) {
    raiseAlarm(`${hit.label} on ${hit.stream}`, formatTime(hit.time));
  }
  if (hit.ongoing) ongoingHitIds.add(hit.id);
  limitSize(ongoingHitIds, MAX_ONGOING_HITS); // the message that ends an event can be lost
  if (!hit.stored) {
    const number = unstoredEntries.get(hit.id)?.number ?? hit.seq;
    unstoredEntries.set(hit.id, { hit, number, verdict: null, clip_bytes: 0 });
  }
  limitSize(unstoredEntries, PAGE_SIZE);
  refresh();
}

export function setStreams(names) {
  setOptions(filterForm.elements.stream, names);
}

export function setLabels(names) {
  setOptions(filterForm.elements.label, names);
}

function renderRow(row, entry) {
  const { label, stream, time, score } = entry.hit;
  const details = [...detail.listFlags(entry.hit), `score ${score.toFixed(2)}`].join(" · ");
  setFields(row, { label, stream, time: formatTime(time), details });
  detail.renderVerdictAndImage(row, entry);
  row.firstElementChild.onclick = () => detail.selectEntry(entry);
}

function renderFeed() {
  const entries = listVisibleEntries();
  renderList(feedList, "hit-row", entries, ({ hit }) => hit.id, renderRow);
  const emptyText = isFiltered()
    ? "No hits match this filter."
    : "No hits yet. New hits appear here automatically.";
  showText(getElement("feed-error"), errorText);
  showText(getElement("no-hits"), errorText || entries.length ? "" : emptyText);
  getElement("older-hits").hidden = storedEntries.length < PAGE_SIZE;
  getElement("filter-note").hidden = !isFiltered();
  for (const format of ["csv", "jsonl"]) {
    const query = buildQuery({ ...readFilter(), format });
    getElement(`export-${format}`).href = `api/hits/export?${query}`;
  }
}

function focusEntry(entry) {
  if (!entry) return;
  detail.selectEntry(entry);
  feedList.querySelector("[aria-current]").focus();
}

// These two compare numbers, not list indexes: a verdict can remove a hit from a filtered list.
function selectOlderHit() {
  focusEntry(listVisibleEntries().find(({ number }) => number < detail.getSelectedNumber()));
}

function selectNewerHit() {
  focusEntry(listVisibleEntries().findLast(({ number }) => number > detail.getSelectedNumber()));
}

function selectNextOpenHit() {
  const selectedId = detail.getSelectedId();
  focusEntry(listVisibleEntries().find(({ hit, verdict }) => !verdict && hit.id !== selectedId));
}

// Shows the hits before the journal number `number`, or the newest hits if it is undefined.
function showPage(number) {
  beforeNumber = number;
  scrollTo(0, 0);
  refresh();
}

// These repeat while the key is held down. Those of the detail panel do not.
const NAVIGATION_SHORTCUTS = {
  j: selectOlderHit,
  arrowdown: selectOlderHit,
  k: selectNewerHit,
  arrowup: selectNewerHit,
  n: selectNextOpenHit,
  "/": () => filterForm.elements.text.focus(),
};

// Runs a keyboard shortcut. A control keeps its standard keys only if the Tab key focused it.
// For example, after a click on the Sound checkbox, Space plays the clip.
function handleKeyDown(event) {
  const { target, key } = event;
  if (key === "Tab") isPointerFocus = false;
  if (getElement("view-alerts").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input:not([type=checkbox])")) {
    if (key === "Escape" || key === "Enter") target.blur();
    return;
  }
  if (!isPointerFocus) {
    if (target.matches("select")) return;
    if (key === " " && target.matches("input, summary, button:not([aria-current])")) return;
  }
  let action = NAVIGATION_SHORTCUTS[key.toLowerCase()];
  if (!event.repeat) action ??= detail.SHORTCUTS[key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  if (isPointerFocus) target.blur?.();
  action();
}

addEventListener("pointerdown", () => {
  isPointerFocus = true;
});
addEventListener("keydown", handleKeyDown);
filterForm.oninput = () => showPage(undefined);
filterForm.onsubmit = (event) => event.preventDefault();
getElement("older-hits").onclick = () => showPage(storedEntries.at(-1).number);
getElement("clear-filter").onclick = () => {
  filterForm.reset();
  showPage(undefined);
};
