// Adds a keyword in three steps: create a draft from takes, test it, and enable it on streams.

import { sendRequest } from "./api.js";
import {
  addSubmitHandler,
  getCheckedValues,
  getElement,
  renderList,
  renderStreamCheckboxes,
  setFields,
  showText,
  showToast,
} from "./dom.js";
import { formatCount } from "./format.js";

const MAX_RECORDING_MS = 8000;
const MAX_UPLOAD_MEGABYTES = 20;
// The audio of a stream has no such processing, so a take must have none either.
const MICROPHONE_CONSTRAINTS = {
  audio: { echoCancellation: false, noiseSuppression: false, autoGainControl: false },
};

const draftForm = getElement("draft-form");
const draftResult = getElement("draft-result");
const activationForm = getElement("activation-form");
const trialResult = getElement("trial-result");
const streamCheckboxes = getElement("activation-streams");
let takes = [];
let draft = null;
let draftVersion = 0; // lets a response be ignored if the form changed during its request
let recordingCount = 0;

export function setStreams(names) {
  const uncheckedBoxes = streamCheckboxes.querySelectorAll("input:not(:checked)");
  const uncheckedNames = [...uncheckedBoxes].map((checkbox) => checkbox.value);
  renderStreamCheckboxes(streamCheckboxes, names, (name) => !uncheckedNames.includes(name));
}

function describeDraft({ name, advice }) {
  return [`✓ ${name} is ready to test.`, ...advice.map((warning) => `! ${warning}`)].join("\n");
}

function setDraft(newDraft) {
  draft = newDraft;
  draftVersion += 1;
  activationForm.firstElementChild.disabled = !draft;
  showText(trialResult, "");
  showText(draftResult, draft ? describeDraft(draft) : "");
}

function renderTake(row, take) {
  setFields(row, { name: take.file.name });
  const audio = row.querySelector("audio");
  if (!audio.src) audio.src = take.url;
  row.querySelector("button").onclick = () => setTakes(takes.filter((other) => other !== take));
}

function setTakes(newTakes) {
  for (const take of takes) {
    if (!newTakes.includes(take)) URL.revokeObjectURL(take.url);
  }
  takes = newTakes;
  setDraft(null);
  renderList(getElement("takes"), "take", takes, ({ url }) => url, renderTake);
}

function addTakes(files) {
  setTakes([...takes, ...files.map((file) => ({ file, url: URL.createObjectURL(file) }))]);
}

async function encodeFile(file) {
  return { name: file.name, content: new Uint8Array(await file.arrayBuffer()).toBase64() };
}

async function encodeFiles(files) {
  const totalBytes = files.reduce((sum, { size }) => sum + size, 0);
  if (totalBytes > MAX_UPLOAD_MEGABYTES * 1e6) {
    throw new Error(`the recordings exceed the limit of ${MAX_UPLOAD_MEGABYTES} MB`);
  }
  return Promise.all(files.map(encodeFile));
}

async function testDraft(files) {
  if (!draft) return; // the takes changed during the recording
  showText(trialResult, "Testing…");
  try {
    const path = `drafts/${draft.id}/trials`;
    const [upload] = await encodeFiles(files);
    const { heard: hitCount, best_score: bestScore } = await sendRequest("POST", path, upload);
    const summary = hitCount ? `✓ Detected ${formatCount(hitCount, "time")}` : "✕ Not detected";
    showText(trialResult, `${summary}. The best score was ${bestScore.toFixed(2)}.`);
  } catch (error) {
    showText(trialResult, `✕ ${error.message}`);
  }
}

// Makes `button` start and stop a recording, which is passed to `handleFiles`.
function bindRecordButton(button, handleFiles) {
  const idleText = button.textContent;

  async function startRecording() {
    button.onclick = null;
    const microphone = await navigator.mediaDevices
      .getUserMedia(MICROPHONE_CONSTRAINTS)
      .catch((error) => {
        button.onclick = startRecording;
        throw new Error(`the microphone cannot be used: ${error.message}`);
      });
    const recorder = new MediaRecorder(microphone);
    const stopTimer = setTimeout(() => recorder.stop(), MAX_RECORDING_MS);
    recorder.ondataavailable = ({ data }) => {
      clearTimeout(stopTimer);
      for (const track of microphone.getTracks()) track.stop();
      button.textContent = idleText;
      button.ariaPressed = null;
      button.onclick = startRecording;
      recordingCount += 1;
      handleFiles([new File([data], `Recording ${recordingCount}`, { type: data.type })]);
    };
    recorder.start();
    button.textContent = "● Stop recording";
    button.ariaPressed = true;
    button.onclick = () => recorder.stop();
  }

  button.onclick = startRecording;
}

function bindFileInput(input, handleFiles) {
  input.onchange = () => {
    const files = [...input.files];
    input.value = "";
    if (files.length) handleFiles(files);
  };
}

async function createDraft({ keyword, text, language, verifier }) {
  setDraft(null);
  showText(draftResult, "Learning…");
  const requestVersion = draftVersion;
  try {
    const newDraft = await sendRequest("POST", "drafts", {
      name: keyword.value,
      takes: await encodeFiles(takes.map(({ file }) => file)),
      text: text.value || null,
      language: language.value,
      verifier: verifier.checked,
    });
    if (requestVersion === draftVersion) setDraft(newDraft);
  } catch (error) {
    showText(draftResult, `✕ ${error.message}`);
  }
}

async function enableKeyword() {
  const streams = getCheckedValues(streamCheckboxes);
  if (!streams.length) throw new Error("select at least one stream");
  await sendRequest("POST", "keywords", { draft: draft.id, streams });
  showToast(`${draft.name} is enabled on ${formatCount(streams.length, "stream")}.`);
  draftForm.reset();
  setTakes([]);
}

bindRecordButton(getElement("record-take"), addTakes);
bindRecordButton(getElement("record-trial"), testDraft);
bindFileInput(getElement("upload-takes"), addTakes);
bindFileInput(getElement("upload-trial"), testDraft);
draftForm.oninput = () => setDraft(null);
addSubmitHandler(draftForm, createDraft);
addSubmitHandler(activationForm, enableKeyword);
