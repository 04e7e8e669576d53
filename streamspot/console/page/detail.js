// Shows the selected hit: its spectrogram, its clip and its verdict.
// An "entry" is one item of GET /api/hits: { hit, number, verdict, clip_bytes }.

import { sendRequest } from "./api.js";
import { getElement, setFields, setText, showToast } from "./dom.js";
import { formatTime } from "./format.js";

const VERDICT_TEXTS = {
  open: "▲ Open",
  acknowledged: "● Acknowledged",
  confirmed: "✓ Confirmed",
  false_alarm: "✕ False alarm",
};
// A new hit replaces the selected one only after this long without an action by the operator.
const SELECTION_HOLD_MS = { withVerdict: 5000, open: 60000 };
// A clip starts 4 s before its hit. Playback skips most of that.
const PLAYBACK_START_S = 3.4;
const CLIP_BYTES_PER_SECOND = 32000;

const panel = getElement("detail");
const player = new Audio();
// The latest verdict request of each hit ID. Requests are sent one at a time to keep their order.
const pendingRequests = new Map();
let selectedEntry;
let lastActionMs = -Infinity;
let newestHitId;
let animationFrameId;

export function getSelectedId() {
  return selectedEntry?.hit.id;
}

export function getSelectedNumber() {
  return selectedEntry?.number ?? Infinity;
}

function getHitPath(hitId) {
  return `hits/${encodeURIComponent(hitId)}`;
}

// The query changes when the clip grows or the event ends, so the browser reloads the file.
function getMediaUrl({ hit, clip_bytes }, fileName) {
  return `api/${getHitPath(hit.id)}/${fileName}?${clip_bytes}-${hit.seq}`;
}

export function listFlags(hit) {
  const flags = [];
  if (hit.ongoing) flags.push("ongoing");
  if (hit.track) flags.push(`track ${hit.track}`);
  if (hit.channel) flags.push(`channel ${hit.channel}`);
  if (hit.replay) flags.push("replay");
  if (!hit.stored) flags.push("not stored");
  return flags;
}

// Renders the parts that a feed row and the detail panel have in common.
export function renderVerdictAndImage(node, entry) {
  const verdict = entry.verdict ?? "open";
  node.dataset.state = verdict;
  setFields(node, { verdict: VERDICT_TEXTS[verdict] });
  const image = node.querySelector("img");
  const imageUrl = getMediaUrl(entry, "spectrogram.jpg");
  image.hidden = !entry.clip_bytes;
  if (entry.clip_bytes && image.getAttribute("src") !== imageUrl) image.src = imageUrl;
}

export function selectEntry(entry) {
  lastActionMs = performance.now();
  showEntry(entry);
}

function isSelectionHeld() {
  const holdMs = SELECTION_HOLD_MS[selectedEntry?.verdict ? "withVerdict" : "open"];
  return !player.paused || performance.now() - lastActionMs < holdMs;
}

// Selects the newest of `entries` if it has just arrived. Otherwise refreshes the selected entry.
export async function updateSelection(entries) {
  const [newestEntry] = entries;
  const isNew = newestEntry && newestEntry.hit.id !== newestHitId;
  newestHitId = newestEntry?.hit.id;
  if (isNew && !isSelectionHeld()) {
    selectEntry(newestEntry);
    return;
  }
  const hitId = getSelectedId();
  let entry = entries.find(({ hit }) => hit.id === hitId);
  if (!entry && selectedEntry?.hit.stored) {
    entry = await sendRequest("GET", getHitPath(hitId)).catch(() => null);
  }
  if (!entry || hitId !== getSelectedId()) return;
  showEntry(pendingRequests.has(hitId) ? { ...entry, verdict: selectedEntry.verdict } : entry);
}

function showEntry(entry) {
  if (entry.hit.id !== getSelectedId()) player.pause();
  selectedEntry = entry;
  const { label, stream, time, score, start, end, stored } = entry.hit;
  const details = [
    formatTime(time, { withDate: true }),
    `score ${score.toFixed(2)}`,
    `${(end - start).toFixed(1)} s`,
    ...listFlags(entry.hit),
  ];
  setFields(panel, { label, stream, details: details.join(" · ") });
  renderVerdictAndImage(panel, entry);
  panel.hidden = false;
  getElement("play").disabled = !entry.clip_bytes;
  getElement("undo").disabled = !entry.verdict;
  for (const button of panel.querySelectorAll("[data-verdict]")) {
    button.ariaPressed = button.dataset.verdict === entry.verdict;
    button.disabled = !stored;
  }
  for (const row of getElement("feed").children) {
    row.firstElementChild.ariaCurrent = row.dataset.key === getSelectedId() ? "true" : null;
  }
}

// Sends `verdict` after any earlier request for the same hit has finished.
async function sendVerdict(hitId, verdict) {
  const request = Promise.allSettled([pendingRequests.get(hitId)]).then(() =>
    sendRequest("PUT", `${getHitPath(hitId)}/verdict`, { verdict }),
  );
  pendingRequests.set(hitId, request);
  try {
    return await request;
  } finally {
    if (pendingRequests.get(hitId) === request) pendingRequests.delete(hitId);
  }
}

function reportLearning(response, label, previousVerdict) {
  if (response.partly) {
    showToast(`Learned from the clip only. The rest of this sound may still trigger ${label}.`);
  } else if (response.learned) {
    showToast(`Learned: this sound is not ${label}.`);
  } else if (response.why_not) {
    showToast(
      `the verdict was stored, but the detector did not learn: ${response.why_not}`,
      "error",
    );
  } else if (previousVerdict === "false_alarm") {
    showToast(`Correction removed: this sound can trigger ${label} again.`);
  }
}

// Sets the verdict of the selected hit. Null removes it.
async function setVerdict(verdict) {
  if (!selectedEntry?.hit.stored || verdict === selectedEntry.verdict) return;
  const { hit, verdict: previousVerdict } = selectedEntry;
  selectEntry({ ...selectedEntry, verdict }); // before the response, so that Undo works at once
  if (verdict === "false_alarm") showToast("Learning…", "progress");
  const response = await sendVerdict(hit.id, verdict).catch((error) => {
    if (hit.id === getSelectedId()) showEntry({ ...selectedEntry, verdict: previousVerdict });
    throw new Error(`the verdict was not stored: ${error.message}`);
  });
  if (hit.id === getSelectedId() && !pendingRequests.has(hit.id)) {
    showEntry({ ...selectedEntry, verdict: response.verdict });
  }
  reportLearning(response, hit.label, previousVerdict);
}

function playClip(startS) {
  if (!selectedEntry?.clip_bytes) return;
  lastActionMs = performance.now();
  player.src = `${getMediaUrl(selectedEntry, "clip.wav")}#t=${startS.toFixed(2)}`;
  player.play().catch((error) => {
    if (error.name !== "AbortError") showToast("the clip cannot be played", "error");
  });
}

function togglePlayback() {
  if (player.paused) playClip(PLAYBACK_START_S);
  else player.pause();
}

function renderPlayer() {
  cancelAnimationFrame(animationFrameId);
  setText(getElement("play").firstElementChild, player.paused ? "Play" : "Stop");
  const playhead = getElement("playhead");
  const playedFraction = player.duration ? player.currentTime / player.duration : 0;
  playhead.hidden = player.paused;
  playhead.style.left = `${100 * playedFraction}%`;
  if (!player.paused) animationFrameId = requestAnimationFrame(renderPlayer);
}

export const SHORTCUTS = {
  " ": togglePlayback,
  w: () => playClip(0),
  a: () => setVerdict("acknowledged"),
  c: () => setVerdict("confirmed"),
  f: () => setVerdict("false_alarm"),
  u: () => setVerdict(null),
};

player.onplay = renderPlayer;
player.onpause = renderPlayer;
getElement("play").onclick = togglePlayback;
getElement("undo").onclick = () => setVerdict(null);
panel.querySelector("img").onclick = ({ offsetX, target }) => {
  const durationS = selectedEntry.clip_bytes / CLIP_BYTES_PER_SECOND;
  playClip((offsetX / target.width) * durationS);
};
for (const button of panel.querySelectorAll("[data-verdict]")) {
  button.onclick = () => setVerdict(button.dataset.verdict);
}
