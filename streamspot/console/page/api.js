// Sends requests to the monitor's HTTP API.

// Other methods have no timeout, because they may train a detector.
const GET_TIMEOUT_MS = 8000;

// Builds a query string from the parameters that have a value.
export function buildQuery(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
}

// Returns the response's JSON body, or throws an Error whose message can be shown to the operator.
export async function sendRequest(method, path, body) {
  const options = { method };
  if (method === "GET") options.signal = AbortSignal.timeout(GET_TIMEOUT_MS);
  if (body) {
    options.headers = { "Content-Type": "application/json" };
    options.body = JSON.stringify(body);
  }
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("the monitor does not respond");
  });
  const content = await response.json().catch(() => null);
  if (!response.ok) {
    throw new Error(content?.detail ?? `the monitor returned HTTP status ${response.status}`);
  }
  if (content === null && response.status !== 204) {
    throw new Error("the monitor's response is incomplete");
  }
  return content;
}

// Wraps the async function `task` so that only one call runs at a time.
// All calls that arrive during a run are combined into one further run.
export function coalesceCalls(task) {
  let currentRun = null;
  let isRequested = false;

  async function runWhileRequested() {
    try {
      while (isRequested) {
        isRequested = false;
        await task().catch((error) => {
          if (!isRequested) throw error; // otherwise the next run replaces this result
        });
      }
    } finally {
      currentRun = null;
    }
  }

  return () => {
    isRequested = true;
    currentRun ??= runWhileRequested();
    return currentRun;
  };
}
