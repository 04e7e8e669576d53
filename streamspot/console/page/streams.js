// Shows the status of every stream, and a banner for the streams that deliver no audio.

import { raiseAlarm } from "./alarm.js";
import { getElement, renderList, setFields, setText, showText, updateTitle } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";

const WARNING_TEXTS = { clipping: "Clipping", audio_lost: "Losing audio", behind: "Delayed" };
const SEVERITY_ICONS = { error: "✕", warning: "!", idle: "◌", ok: "✓" }; // in display order
const MAX_BANNER_NAMES = 6;
const METER_RANGE_DB = 80;

let previousFailedNames = new Set();

function classifyStatus({ state, warnings, active, replay }) {
  if (state === "down") return { severity: "error", stateText: "Down" };
  if (state === "ended") return { severity: replay ? "idle" : "error", stateText: "Ended" };
  if (state === "starting") return { severity: "idle", stateText: "Starting" };
  if (warnings.includes("silence")) return { severity: "error", stateText: "Silent" };
  if (warnings.length) {
    return { severity: "warning", stateText: WARNING_TEXTS[warnings[0]] ?? warnings[0] };
  }
  if (!active) return { severity: "idle", stateText: "Off hours" };
  return { severity: "ok", stateText: "OK" };
}

function getSeverityRank({ severity }) {
  return Object.keys(SEVERITY_ICONS).indexOf(severity);
}

// Renders the parts that a chip and a tile have in common.
function renderStateAndMeter(node, { name, status, severity, stateText }) {
  node.dataset.state = severity;
  node.title = `${name}: ${stateText}`;
  const fraction = status.state === "up" ? Math.max(1 + status.level_dbfs / METER_RANGE_DB, 0) : 0;
  node.querySelector(".level-meter").style.setProperty("--level-fraction", fraction);
}

function renderChip(node, stream) {
  setFields(node, { icon: SEVERITY_ICONS[stream.severity], name: stream.name });
  renderStateAndMeter(node, stream);
}

function describeAudioAge(ageS) {
  if (ageS === null) return "no audio yet";
  return ageS < 2 ? "audio now" : `audio ${formatDuration(ageS)} ago`;
}

function renderTile(node, stream) {
  const { name, status, severity, stateText } = stream;
  const details = [];
  if (status.state === "up")
    details.push(`${Math.round(status.level_dbfs)} dBFS`.replace("-", "−"));
  details.push(describeAudioAge(stream.since_audio_s));
  const hint = stateText === "Silent" ? "The audio is digital silence. Is the source muted?" : "";
  setFields(node, {
    name,
    state: `${SEVERITY_ICONS[severity]} ${stateText}`,
    details: details.join(" · "),
    hits: `${formatCount(stream.hits_last_hour, "hit")} in the last hour`,
    error: status.error ?? hint,
  });
  renderStateAndMeter(node, stream);
}

// Updates the banner and the title, and raises an alarm if a stream has just failed.
function reportFailedStreams(failedStreams) {
  const failedCount = failedStreams.length;
  const nameList = failedStreams
    .slice(0, MAX_BANNER_NAMES)
    .map(({ name, stateText }) => `${name} (${stateText.toLowerCase()})`)
    .join(", ");
  let bannerText = `✕ No audio from ${formatCount(failedCount, "stream")}: ${nameList}`;
  if (failedCount > MAX_BANNER_NAMES) bannerText += ` and ${failedCount - MAX_BANNER_NAMES} more`;
  showText(getElement("streams-banner"), failedCount ? bannerText : "");
  updateTitle({ failedStreams: failedCount ? `✕ ${failedCount} without audio` : "" });
  const failedNames = new Set(failedStreams.map(({ name }) => name));
  if (!failedNames.isSubsetOf(previousFailedNames)) raiseAlarm("No audio from a stream", nameList);
  previousFailedNames = failedNames;
}

// Renders the body of a `site` event.
export function renderSiteStatus(site) {
  const streams = site.streams
    .map((stream) => ({ ...stream, name: stream.status.stream, ...classifyStatus(stream.status) }))
    .sort((first, second) => getSeverityRank(first) - getSeverityRank(second));
  renderList(getElement("stream-chips"), "stream-chip", streams, ({ name }) => name, renderChip);
  renderList(getElement("stream-tiles"), "stream-tile", streams, ({ name }) => name, renderTile);
  reportFailedStreams(streams.filter(({ severity }) => severity === "error"));
  showText(getElement("problems-banner"), site.problems.map((text) => `! ${text}`).join("\n"));
  const receivingCount = streams.filter(
    ({ status, severity }) => status.state === "up" && severity !== "error",
  ).length;
  const total = formatCount(streams.length, "stream");
  setText(getElement("summary-title"), `Receiving audio from ${receivingCount} of ${total}`);
}
