// The page's state, and its requests. File names and messages are only ever assigned as text.

import {showImages} from "./viewer.js";

const RETRY_MILLISECONDS = 1000;
const getElement = (id) => document.getElementById(id);
const owner = (localStorage.owner ??= crypto.randomUUID());

let photos = [];
let suffixes = []; // of the files to take from a dropped directory
let selectedId = sessionStorage.selectedId;
let isConnected = true;
let isSaving = false;
let uploadCount = 0; // of the files that are queued or in transit
let uploadQueue = Promise.resolve();
const errors = new Map(); // the affected file names by message, since the user's last action
const preview = {isLoading: false, id: null, beforePath: null, afterPath: null, beforeUrl: null};

const getSelected = () => photos.find((photo) => photo.id === selectedId) ?? photos[0];
const isPending = (photo) => photo.state === "pending" || photo.state === "draft";
const hasPreview = (photo) => photo?.state === "done" || photo?.state === "draft";

class ServerError extends Error {}

async function sendRequest(path, options = {}) {
  const response = await fetch(path, {...options, headers: {"X-Owner": owner}});
  if (!response.ok) throw new ServerError(await response.text());
  return response;
}

function recordError(error, name) {
  const message = error instanceof TypeError ? "the transfer failed: try again" : error.message;
  errors.set(message, [...(errors.get(message) ?? []), name]);
}

// Controls

function createControl({name, label, default: defaultValue, limits, description}) {
  const isSlider = limits.length > 0;
  const control = getElement(isSlider ? "slider" : "checkbox").content.cloneNode(true);
  const inputs = [...control.querySelectorAll("input")];
  const storage = name === "strip_metadata" ? localStorage : sessionStorage; // a privacy choice outlives the tab
  const property = isSlider ? "value" : "checked";
  Object.assign(control.querySelector("span"), {textContent: label, title: description});
  inputs.at(-1).name = name;
  for (const input of inputs) {
    if (isSlider) Object.assign(input, {min: limits[0], max: limits[1], defaultValue, ariaLabel: label});
    input[property] = Number(storage[name] ?? defaultValue);
    input.addEventListener("input", () => {
      if (!input.validity.valid) return; // a number is still being typed
      for (const other of inputs) if (other !== input) other.value = input.value;
      storage[name] = Number(input[property]);
      updatePage();
    });
    input.addEventListener("change", () => (input[property] = inputs.at(-1)[property]));
  }
  return control;
}

function formatControls() {
  const inputs = [...getElement("controls").querySelectorAll("[name]")];
  return new URLSearchParams(inputs.map((input) => [input.name, input.type === "range" ? input.value : +input.checked]));
}

function resetSliders() {
  for (const input of document.querySelectorAll("[type=range]")) {
    input.value = input.defaultValue;
    input.dispatchEvent(new Event("input"));
  }
}

// Rendering

function formatLabel({name, state, progress}) {
  if (!isPending({state})) return state === "failed" ? `${name} (failed)` : name;
  return `${name} (${progress === null ? "queued" : `${Math.round(100 * progress)}%`})`;
}

function formatError([message, names]) {
  return `${names.slice(0, 3).join(", ")}${names.length > 3 ? ` and ${names.length - 3} more` : ""}: ${message}`;
}

function updateStatus() {
  const pending = photos.filter(isPending);
  const lines = [
    !isConnected && "The server does not answer: check that `adllie ui` is running. This page reconnects by itself.",
    ...[...errors].map(formatError),
    isSaving && "Preparing the download.",
    uploadCount && `Adding files: ${uploadCount} left.`,
    pending.length && `${photos.length - pending.length} of ${photos.length} done. Processing ${formatLabel(pending[0])}.`,
    getSelected()?.state === "draft" && "Until this photo is done, its preview is a draft.",
    ...photos.map((photo) => photo.message),
  ];
  const hint = photos.length ? "Drag the divider to compare: before on the left, after on the right." : "";
  const text = lines.filter(Boolean).join("\n") || hint;
  const status = getElement("status");
  if (status.textContent !== text) status.textContent = text; // a screen reader announces every assignment
  status.classList.toggle("error", !isConnected || errors.size > 0 || photos.some((photo) => photo.state === "failed"));
}

// Options are updated in place, so that a poll does not move the list's scroll position.
function updateList() {
  const list = getElement("photos");
  const previousId = list.value;
  list.hidden = !photos.length;
  list.length = photos.length;
  photos.forEach((photo, index) => Object.assign(list[index], {value: photo.id, text: formatLabel(photo)}));
  if (!photos.length || (previousId === getSelected().id && list.value === previousId)) return;
  list.value = getSelected().id;
  list.scrollTop = ((list.selectedIndex + 0.5) * list.scrollHeight) / list.length - list.clientHeight / 2;
}

async function fetchBlob(path) {
  return (await sendRequest(path)).blob();
}

// One request runs at a time, and the next uses the latest values. `state` and `reference` only mark a path as new.
async function updatePreview() {
  const photo = getSelected();
  if (!hasPreview(photo) || photo.id !== preview.id) {
    Object.assign(preview, {id: photo?.id, beforePath: null, afterPath: null});
    showImages([]);
  }
  if (!hasPreview(photo) || preview.isLoading || !isConnected) return;
  const path = `photos/${photo.id}/preview?state=${photo.state}${getElement("full-size").checked ? "&full_size" : ""}`;
  const beforePath = `${path}&strength=0`;
  const afterPath = `${path}&${formatControls()}&reference=${photos.find(hasPreview).id}`;
  if (afterPath === preview.afterPath) return;
  preview.isLoading = getElement("frame").ariaBusy = true;
  try {
    const [before, after] = await Promise.all([
      beforePath === preview.beforePath ? null : fetchBlob(beforePath),
      fetchBlob(afterPath),
    ]);
    if (photo.id === preview.id) {
      const beforeUrl = before ? URL.createObjectURL(before) : preview.beforeUrl;
      Object.assign(preview, {beforePath, afterPath, beforeUrl});
      showImages([beforeUrl, URL.createObjectURL(after)], photo.size);
    }
  } catch (error) {
    if (!(error instanceof ServerError)) return; // the next poll retries
    preview.afterPath = afterPath;
    if (photo.id === preview.id) recordError(error, photo.name);
  } finally {
    preview.isLoading = getElement("frame").ariaBusy = false;
  }
  updatePage();
}

function updatePage() {
  getElement("introduction").hidden = photos.length > 0;
  getElement("preview").hidden = getElement("remove").disabled = !photos.length;
  getElement("save").disabled = isSaving || getSelected()?.state !== "done";
  getElement("save-all").disabled = isSaving || uploadCount > 0 || photos.some(isPending) || !photos.some(hasPreview);
  updateList();
  updateStatus();
  updatePreview();
}

// Actions

function selectPhoto(id) {
  selectedId = sessionStorage.selectedId = id;
  updatePage();
}

// Files are sent one at a time, after those of any earlier drop. The first that is accepted becomes the selection.
function addFiles(files) {
  let firstId;
  uploadCount += files.length;
  for (const file of files) {
    uploadQueue = uploadQueue.then(async () => {
      try {
        const response = await sendRequest(`photos?name=${encodeURIComponent(file.name)}`, {method: "POST", body: file});
        const result = await response.json();
        photos = result.photos;
        if (!firstId) selectPhoto((firstId = result.id));
      } catch (error) {
        recordError(error, file.name);
      }
      uploadCount -= 1;
      updatePage();
    });
  }
  updatePage();
}

async function listFiles(entry) {
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const reader = entry.createReader();
  const children = [];
  for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
    children.push(...batch.filter((child) => !child.name.startsWith(".")));
  }
  children.sort((first, second) => first.name.localeCompare(second.name, undefined, {numeric: true}));
  const isSupported = (child) => child.isDirectory || suffixes.some((suffix) => child.name.toLowerCase().endsWith(suffix));
  for (const child of children.filter((child) => !isSupported(child))) {
    recordError(new Error("skipped, as the name is not that of a supported photo"), child.name);
  }
  return (await Promise.all(children.filter(isSupported).map(listFiles))).flat();
}

async function listDroppedFiles(item) {
  const entry = item.webkitGetAsEntry();
  if (!entry?.isDirectory) return [item.getAsFile()];
  try {
    const files = await listFiles(entry);
    if (!files.length) throw new Error("this directory has no photos");
    return files;
  } catch (error) {
    recordError(error, entry.name);
    return [];
  }
}

async function removeSelected() {
  const photo = getSelected();
  const index = photos.indexOf(photo);
  selectPhoto((photos[index + 1] ?? photos[index - 1] ?? photo).id);
  try {
    ({photos} = await (await sendRequest(`photos/${photo.id}`, {method: "DELETE"})).json());
  } catch (error) {
    recordError(error, photo.name);
  }
  updatePage();
}

async function downloadFile(path, name) {
  isSaving = true;
  updatePage();
  try {
    const url = URL.createObjectURL(await fetchBlob(`${path}?${formatControls()}`));
    Object.assign(document.createElement("a"), {href: url, download: name}).click();
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  } catch (error) {
    recordError(error, name);
  }
  isSaving = false;
  updatePage();
}

// The second click of a double click is ignored: on Remove, it would delete the next photo too.
function bindButton(id, action) {
  getElement(id).addEventListener("click", (event) => {
    if (event.detail > 1) return;
    if (!uploadCount) errors.clear();
    action();
  });
}

bindButton("add", () => getElement("upload").click());
bindButton("remove", removeSelected);
bindButton("reset", resetSliders);
bindButton("save", () => downloadFile(`photos/${getSelected().id}/result`, getSelected().outputName));
bindButton("save-all", () => downloadFile("archive", "enhanced.zip"));
getElement("photos").addEventListener("change", (event) => selectPhoto(event.target.value));
getElement("full-size").addEventListener("change", updatePage);
getElement("zoom-actual").addEventListener("click", () => {
  getElement("full-size").checked = true;
  updatePage();
});
getElement("upload").addEventListener("change", (event) => {
  addFiles([...event.target.files]);
  event.target.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", async (event) => {
  event.preventDefault();
  if (!uploadCount) errors.clear();
  const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
  addFiles((await Promise.all(items.map(listDroppedFiles))).flat());
});

for (let query = ""; ; query = isConnected ? "?wait" : "") {
  try {
    const state = await (await sendRequest(`state${query}`)).json();
    ({photos, suffixes} = state);
    if (!getElement("controls").children.length) getElement("controls").append(...state.controls.map(createControl));
    isConnected = true;
  } catch {
    isConnected = false;
  }
  updatePage();
  if (!isConnected) await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
}
