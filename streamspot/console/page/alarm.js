// Alerts the operator with a beep and a desktop notification. Both are optional.

import { getElement, showToast } from "./dom.js";

const MIN_BEEP_INTERVAL_MS = 1000;
const BEEP_DURATION_S = 0.45;

const soundCheckbox = getElement("sound");
const notifyCheckbox = getElement("notify");
let audioContext;
let lastBeepMs = -Infinity;

function playBeep() {
  if (audioContext?.state !== "running") return;
  if (performance.now() - lastBeepMs < MIN_BEEP_INTERVAL_MS) return;
  lastBeepMs = performance.now();
  const startS = audioContext.currentTime;
  const endS = startS + BEEP_DURATION_S;
  const oscillator = new OscillatorNode(audioContext, { frequency: 880 });
  const gainNode = new GainNode(audioContext);
  gainNode.gain.setValueAtTime(0.3, startS).exponentialRampToValueAtTime(0.01, endS);
  oscillator.frequency.setValueAtTime(1175, startS + 0.12);
  oscillator.connect(gainNode).connect(audioContext.destination);
  oscillator.start();
  oscillator.stop(endS);
}

export function raiseAlarm(title, body) {
  if (soundCheckbox.checked) playBeep();
  if (!notifyCheckbox.checked || document.hasFocus()) return;
  try {
    const notification = new Notification(title, { body, tag: "streamspot", renotify: true });
    notification.onclick = () => focus();
  } catch {
    notifyCheckbox.checked = false; // mobile browsers do not let a page create notifications
  }
}

function updateAudioBanner() {
  getElement("audio-banner").hidden = !soundCheckbox.checked || audioContext.state === "running";
}

// Starts the audio context. Browsers allow this only after a click or a key press.
function resumeAudio() {
  if (soundCheckbox.checked) audioContext ??= new AudioContext();
  updateAudioBanner();
  return audioContext?.resume().then(updateAudioBanner);
}

soundCheckbox.onchange = async () => {
  localStorage.sound = soundCheckbox.checked;
  await resumeAudio();
  if (soundCheckbox.checked) playBeep();
};
notifyCheckbox.onchange = async () => {
  if (notifyCheckbox.checked && (await window.Notification?.requestPermission()) !== "granted") {
    notifyCheckbox.checked = false;
    showToast("the browser blocks notifications from this page", "error");
  }
  localStorage.notify = notifyCheckbox.checked;
};
soundCheckbox.checked = localStorage.sound === "true";
notifyCheckbox.checked =
  localStorage.notify === "true" && window.Notification?.permission === "granted";
addEventListener("click", resumeAudio);
addEventListener("keydown", resumeAudio);
resumeAudio();
