// Updates the DOM. Names from users are only ever written as text, never as HTML.

const TOAST_DURATION_MS = { progress: 60000, error: 12000, success: 5000 };

// A background tab shows only the start of its title, so the most severe part comes first.
const titleParts = { connection: "", failedStreams: "", openHits: "" };
let toastTimer;

export function getElement(id) {
  return document.getElementById(id);
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Sets the text of each descendant of `root` whose data-field attribute is a key of `fields`.
export function setFields(root, fields) {
  for (const [name, text] of Object.entries(fields)) {
    setText(root.querySelector(`[data-field=${name}]`), text);
  }
}

// Shows `text` in `node`, or hides the node if `text` is empty.
export function showText(node, text) {
  node.hidden = !text;
  setText(node, text);
}

function removeNode(node) {
  // Chromium never frees a row whose lazy image has not loaded yet.
  node.querySelector("img")?.removeAttribute("src");
  node.remove();
}

// Gives `parent` one copy of the template for each item, and calls `updateNode(node, item)`.
// The nodes of unchanged keys are reused, so they keep the focus.
export function renderList(parent, templateId, items, getKey, updateNode) {
  const keys = new Set(items.map(getKey));
  const nodesByKey = new Map();
  for (const node of parent.querySelectorAll(":scope > [data-key]")) {
    if (keys.has(node.dataset.key)) nodesByKey.set(node.dataset.key, node);
    else removeNode(node);
  }
  const template = getElement(templateId).content.firstElementChild;
  let nextNode = parent.querySelector(":scope > [data-key]");
  for (const item of items) {
    const node = nodesByKey.get(getKey(item)) ?? template.cloneNode(true);
    node.dataset.key = getKey(item);
    if (node === nextNode) nextNode = node.nextElementSibling;
    else parent.insertBefore(node, nextNode);
    updateNode(node, item);
  }
}

// Replaces the options of `select` with `names`. The first option means "all", and is kept.
export function setOptions(select, names) {
  const [allOption, ...namedOptions] = select.options;
  if (namedOptions.map((option) => option.value).join("\n") === names.join("\n")) return;
  const options = names.map((name) => new Option(name, name, false, name === select.value));
  select.replaceChildren(allOption, ...options);
}

export function renderStreamCheckboxes(fieldset, names, isChecked) {
  renderList(fieldset, "stream-checkbox", names, String, (node, name) => {
    setFields(node, { name });
    const checkbox = node.firstElementChild;
    checkbox.value = name;
    checkbox.checked = isChecked(name);
  });
}

export function getCheckedValues(fieldset) {
  return [...fieldset.querySelectorAll(":checked")].map((checkbox) => checkbox.value);
}

export function updateTitle(changedParts) {
  Object.assign(titleParts, changedParts);
  const title = [...Object.values(titleParts), "streamspot"].filter(Boolean).join(" · ");
  if (document.title !== title) document.title = title;
}

// Shows a temporary message. `kind` is a key of TOAST_DURATION_MS.
export function showToast(text, kind = "success") {
  const toast = getElement("toast");
  const isError = kind === "error";
  toast.textContent = isError ? `✕ ${text[0].toUpperCase()}${text.slice(1)}` : text;
  toast.classList.toggle("error", isError);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setText(toast, ""), TOAST_DURATION_MS[kind]);
}

// Calls `handler(form.elements)` on submit, and ignores further submits until it has finished.
export function addSubmitHandler(form, handler) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    try {
      await handler(form.elements);
    } finally {
      form.ariaBusy = "false";
    }
  });
}

// The "All" and "None" buttons of a group of checkboxes.
for (const button of document.querySelectorAll("[data-select]")) {
  button.onclick = () => {
    const fieldset = button.closest("fieldset");
    for (const checkbox of fieldset.querySelectorAll("input")) {
      checkbox.checked = button.dataset.select === "all";
    }
    fieldset.dispatchEvent(new Event("input"));
  };
}
