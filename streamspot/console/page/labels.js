// Edits a label's streams and thresholds, and previews the effect of a threshold on recent hits.

import { buildQuery, coalesceCalls, sendRequest } from "./api.js";
import {
  addSubmitHandler,
  getCheckedValues,
  getElement,
  renderList,
  renderStreamCheckboxes,
  setFields,
  setOptions,
  setText,
  showToast,
} from "./dom.js";
import * as feed from "./feed.js";
import { formatCount } from "./format.js";

const MIN_THRESHOLD = 0.05;
const DEFAULT_THRESHOLD = 0.5;

const form = getElement("label-form");
const streamCheckboxes = getElement("label-streams");
const { stream: streamSelect, threshold: slider } = form.elements;
let labels = [];
let streamNames = [];
let selectedLabel;
let isThresholdEdited = false;
let isFormEdited = false;

// A keyword and an event can have the same name.
function getLabelKey(label) {
  return `${label.kind}:${label.name}`;
}

export const refresh = coalesceCalls(async () => {
  labels = await sendRequest("GET", "labels").catch(() => labels);
  feed.setLabels([...new Set(labels.map(({ name }) => name))]);
  const selectedKey = selectedLabel ? getLabelKey(selectedLabel) : null;
  const reloadedLabel = labels.find((label) => getLabelKey(label) === selectedKey);
  if (reloadedLabel && isFormEdited) return; // keep the edits that are not applied yet
  selectLabel(reloadedLabel ?? labels[0]);
});

export function setStreams(names) {
  if (names.join("\n") === streamNames.join("\n")) return;
  streamNames = names;
  setOptions(streamSelect, names);
  selectLabel(selectedLabel);
}

function describeThresholds(label) {
  const thresholds = Object.values(label.thresholds);
  if (!thresholds.length) return "off";
  const min = Math.min(...thresholds).toFixed(2);
  const max = Math.max(...thresholds).toFixed(2);
  const range = min === max ? min : `${min} to ${max}`;
  return `${formatCount(thresholds.length, "stream")} · ${range}`;
}

function renderLabelRow(row, label) {
  setFields(row, { name: label.name, details: describeThresholds(label) });
  const button = row.firstElementChild;
  button.ariaCurrent = label === selectedLabel ? "true" : null;
  button.onclick = () => selectLabel(label);
}

function isEnabledOn(streamName) {
  return Object.hasOwn(selectedLabel.thresholds, streamName);
}

function selectLabel(label) {
  selectedLabel = label;
  isFormEdited = false;
  if (!label) return;
  renderList(getElement("label-list"), "label-row", labels, getLabelKey, renderLabelRow);
  const falseAlarms = formatCount(label.marked_wrong, "false alarm");
  setText(getElement("label-name"), label.name);
  setText(getElement("label-details"), `${label.kind}, with ${falseAlarms} learned`);
  renderStreamCheckboxes(streamCheckboxes, streamNames, isEnabledOn);
  getElement("delete-keyword").hidden = label.kind !== "keyword";
  resetSlider();
}

function resetSlider() {
  const thresholds = new Map(Object.entries(selectedLabel.thresholds));
  const [firstThreshold] = thresholds.values();
  slider.value = thresholds.get(streamSelect.value) ?? firstThreshold ?? DEFAULT_THRESHOLD;
  isThresholdEdited = false;
  refreshPreview();
}

function describeHits(countsByVerdict) {
  const { confirmed = 0, false_alarm = 0 } = countsByVerdict;
  const total = Object.values(countsByVerdict).reduce((sum, count) => sum + count, 0);
  const falseAlarms = formatCount(false_alarm, "false alarm");
  return `${formatCount(total, "hit")} (${confirmed} confirmed, ${falseAlarms})`;
}

function renderHistogram(counts, threshold) {
  const maxCount = Math.max(...counts, 1);
  const bars = counts.map((count, index) => {
    const bar = document.createElement("i");
    bar.style.height = `${100 * Math.sqrt(count / maxCount)}%`;
    bar.classList.toggle("above-threshold", (index + 0.5) / counts.length >= threshold);
    bar.title = formatCount(count, "sound");
    return bar;
  });
  getElement("histogram").replaceChildren(...bars);
}

const refreshPreview = coalesceCalls(async () => {
  const threshold = slider.valueAsNumber;
  setText(getElement("threshold-value"), threshold.toFixed(2));
  if (getElement("view-labels").hidden) return;
  const { name, kind } = selectedLabel;
  const query = buildQuery({ label: name, kind, stream: streamSelect.value, threshold });
  const preview = await sendRequest("GET", `labels/preview?${query}`);
  const isLowerBound = threshold < preview.known_from;
  const lines = [
    `In the last ${preview.hours} hours, a threshold of ${threshold.toFixed(2)} would have`,
    `✓ kept ${describeHits(preview.kept)}`,
    `− lost ${describeHits(preview.lost)}`,
    `+ added ${isLowerBound ? "at least " : ""}${formatCount(preview.gained, "hit")}`,
  ];
  setText(getElement("preview"), lines.join("\n"));
  renderHistogram(preview.histogram, threshold);
});

// Returns the fields that the operator has changed for one stream.
function getEditedOverride(streamName, checkedNames) {
  const override = {};
  const isChecked = checkedNames.includes(streamName);
  if (isChecked !== isEnabledOn(streamName)) override.on = isChecked;
  const isInScope = streamSelect.value === "" || streamSelect.value === streamName;
  if (isThresholdEdited && isInScope) override.threshold = slider.valueAsNumber;
  return override;
}

// Sends `getOverride(streamName)` for every stream.
async function sendOverrides(getOverride) {
  const overrides = Object.fromEntries(streamNames.map((name) => [name, getOverride(name)]));
  const query = buildQuery({ label: selectedLabel.name, kind: selectedLabel.kind });
  await sendRequest("PATCH", `labels?${query}`, overrides);
  isFormEdited = false;
  await refresh();
  showToast(`The change to ${selectedLabel.name} is applied.`);
}

slider.oninput = () => {
  slider.value = Math.max(slider.valueAsNumber, MIN_THRESHOLD);
  isThresholdEdited = true;
  isFormEdited = true;
  refreshPreview();
};
streamCheckboxes.oninput = () => {
  isFormEdited = true;
};
streamSelect.onchange = resetSlider;
addSubmitHandler(form, () => {
  const checkedNames = getCheckedValues(streamCheckboxes);
  return sendOverrides((name) => getEditedOverride(name, checkedNames));
});
getElement("reset-label").onclick = () => sendOverrides(() => ({ on: null, threshold: null }));
getElement("delete-keyword").onclick = async () => {
  if (!confirm(`Delete ${selectedLabel.name} and its takes permanently?`)) return;
  await sendRequest("DELETE", `keywords?${buildQuery({ name: selectedLabel.name })}`);
};
