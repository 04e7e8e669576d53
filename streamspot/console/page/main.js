// Starts the page: signs in, switches between views, and keeps the connection to the monitor.

import { raiseAlarm } from "./alarm.js";
import { sendRequest } from "./api.js";
import { addSubmitHandler, getElement, setText, showText, showToast, updateTitle } from "./dom.js";
import * as feed from "./feed.js";
import { formatTime } from "./format.js";
import * as keyword from "./keyword.js";
import * as labels from "./labels.js";
import { renderSiteStatus } from "./streams.js";

const HEARTBEAT_TIMEOUT_MS = 4000; // the monitor sends a `site` event every second
const RECONNECT_DELAY_MS = 1500;

let eventSource;
let connectionTimer; // waits either for the next heartbeat or for the next connection attempt
let lastHeartbeatMs;
let isSignedIn = true;

function showCurrentView() {
  const links = [...document.querySelectorAll("nav a")];
  const currentLink = links.find((link) => link.hash === location.hash) ?? links[0];
  const viewId = isSignedIn ? `view-${currentLink.hash.slice(1)}` : "view-sign-in";
  for (const link of links) link.ariaCurrent = isSignedIn && link === currentLink ? "page" : null;
  for (const view of document.querySelectorAll("main > section")) view.hidden = view.id !== viewId;
  if (viewId === "view-labels") labels.refresh();
}

// Shows why the page receives no alerts. An empty `text` clears the error.
function setConnectionError(text) {
  const banner = getElement("connection-banner");
  if (text && banner.hidden) raiseAlarm("No connection to the monitor", text);
  showText(banner, text);
  document.body.classList.toggle("disconnected", Boolean(text));
  updateTitle({ connection: text ? "✕ No connection" : "" });
}

function handleDisconnect() {
  eventSource?.close();
  const since = lastHeartbeatMs ? ` since ${formatTime(lastHeartbeatMs)}` : "";
  setConnectionError(
    `✕ No connection to the monitor${since}. This page receives no alerts. Trying again…`,
  );
  clearTimeout(connectionTimer);
  connectionTimer = setTimeout(connectToMonitor, RECONNECT_DELAY_MS);
}

function restartHeartbeatTimer() {
  clearTimeout(connectionTimer);
  connectionTimer = setTimeout(handleDisconnect, HEARTBEAT_TIMEOUT_MS);
}

function handleSiteStatus(site) {
  lastHeartbeatMs = Date.now();
  restartHeartbeatTimer();
  setConnectionError("");
  renderSiteStatus(site);
  feed.retryFailedRefresh();
  const streamNames = site.streams.map(({ status }) => status.stream);
  for (const view of [feed, labels, keyword]) view.setStreams(streamNames);
}

function openEventSource() {
  eventSource = new EventSource("api/news");
  eventSource.onerror = handleDisconnect;
  const loadMissedChanges = () => Promise.all([feed.catchUp(), labels.refresh()]);
  eventSource.addEventListener("site", loadMissedChanges, { once: true });
  const handlers = {
    hit: feed.handleHit,
    changed: feed.refresh,
    labels: labels.refresh,
    site: handleSiteStatus,
  };
  for (const [eventName, handler] of Object.entries(handlers)) {
    eventSource.addEventListener(eventName, (event) => handler(JSON.parse(event.data)));
  }
}

async function connectToMonitor() {
  restartHeartbeatTimer();
  const session = await sendRequest("GET", "session").catch(() => null);
  if (!session) {
    handleDisconnect();
    return;
  }
  eventSource?.close();
  getElement("sign-out").hidden = !(session.needs_password && session.signed_in);
  if (isSignedIn !== session.signed_in) {
    isSignedIn = session.signed_in;
    showCurrentView();
  }
  document.body.classList.toggle("signed-out", !isSignedIn);
  if (isSignedIn) {
    openEventSource();
    return;
  }
  getElement("sign-in").elements.password.focus();
  clearTimeout(connectionTimer);
  setConnectionError(lastHeartbeatMs ? "✕ You are signed out. This page receives no alerts." : "");
}

addSubmitHandler(getElement("sign-in"), async ({ password }) => {
  await sendRequest("POST", "session", { password: password.value });
  password.value = "";
  setConnectionError("");
  await connectToMonitor();
});
getElement("sign-out").onclick = async () => {
  await sendRequest("DELETE", "session");
  location.reload();
};
addEventListener("hashchange", showCurrentView);
addEventListener("unhandledrejection", (event) => {
  // A plain Error is a message for the operator. Other types are bugs, and are logged too.
  if (event.reason.name === "Error") event.preventDefault();
  showToast(event.reason.message, "error");
});
new ResizeObserver(([{ contentRect }]) => {
  const { style } = document.documentElement;
  style.setProperty("--top-bar-height", `${contentRect.height}px`);
  style.setProperty("--header-height", `${document.querySelector("header").offsetHeight}px`);
}).observe(getElement("top-bar"));
setInterval(() => setText(getElement("clock"), formatTime(Date.now())), 250);
connectToMonitor().then(showCurrentView);
