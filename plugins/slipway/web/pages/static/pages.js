// On every page: the theme, updates, buttons that ask first, and logs.
import { NO_ANSWER, element, newKey, request, root, say } from "./api.js";
import { Idiomorph } from "./idiomorph.js";

const REFRESH_MS = 2000;
const airflow = window.parent === window ? null : window.parent.document;
const logs = document.getElementById("logs");
let refreshes = 0;
let timer;

function followTheme() {
  const dark = airflow ? airflow.documentElement.classList.contains("dark") : null;
  const theme = airflow ? (dark ? "dark" : "light") : localStorage.getItem("theme");
  document.documentElement.className = ["dark", "light"].includes(theme) ? theme : "";
}

async function fetchPage(url) {
  const answer = await fetch(url).catch(() => null);
  const page = new DOMParser().parseFromString((await answer?.text().catch(() => "")) ?? "", "text/html");
  if (answer?.ok && page.body.dataset.root) return { page, redirect: answer.redirected && answer.url };
  const said = [...page.querySelectorAll("[data-problem] p:not(:has(a))")].map((line) => line.textContent);
  throw new Error(said.join(" ") || NO_ANSWER);
}

/** Changes only what differs, so that the focus, a selection and an open dialog stay. */
function update(old, fresh) {
  const beforeNodeMorphed = (node, to) => !(node.isEqualNode(to) || (node.open && node.nodeName === "DIALOG"));
  Idiomorph.morph(old, fresh, { callbacks: { beforeNodeMorphed } });
}

async function refresh() {
  const turn = ++refreshes;
  clearTimeout(timer);
  try {
    if (document.hidden) return;
    const { page, redirect } = await fetchPage(location.href);
    if (turn !== refreshes) return; // A request was sent meanwhile, which this answer does not know of.
    if (redirect) return document.querySelector("dialog[open]") || location.replace(redirect + location.search);
    for (const part of document.querySelectorAll("[data-live]")) update(part, page.getElementById(part.id));
    document.dispatchEvent(new CustomEvent("refreshed", { detail: page }));
    say(document.getElementById("stale"), "");
  } catch (error) {
    say(document.getElementById("stale"), `This page is not updating. ${error.message}`);
  } finally {
    if (turn === refreshes) timer = setTimeout(refresh, REFRESH_MS);
  }
}

function ask(button) {
  const dialog = document.getElementById(button.dataset.opens);
  // One key for each time that it is opened, so that sending it again starts no second run.
  const form = dialog.querySelector("form");
  form.key = newKey();
  form.reset();
  say(dialog.querySelector(".error"), "");
  dialog.showModal();
}

/** What a dialog says, and the values that it was filled with. */
function premises(form) {
  const said = [...form.querySelectorAll("h2, p:not(.error), .check")].map((each) => each.textContent);
  const filled = [...form.querySelectorAll("input[value]:not([value=''])")].map((each) => [each.name, each.defaultValue]);
  const chosen = [...form.querySelectorAll("option[selected]")].map((each) => each.value);
  return JSON.stringify([form.dataset.path, said, filled, chosen]);
}

/** Someone else may have acted while the dialog was open. A second press must not undo what they did. */
async function requireUnchanged(form) {
  const { page, redirect } = await fetchPage(location.href);
  const fresh = page.getElementById(form.parentElement.id)?.querySelector("form");
  if (redirect || (fresh && premises(fresh) === premises(form))) return;
  throw new Error("Things have changed since you opened this, so nothing was done. Go back to see how.");
}

async function send(form) {
  const button = form.querySelector(".primary");
  if (button.ariaDisabled === "true") return;
  const fields = Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
  for (const { name } of form.querySelectorAll("[data-clears]")) fields[name] ??= null;
  const path = form.dataset.path.replace(/{(\w+)}/g, (_, name) => {
    const value = fields[name];
    delete fields[name];
    return encodeURIComponent(value);
  });
  for (const [name, value] of Object.entries(fields)) {
    const [, group, member] = name.match(/^(\w+)\.(.+)$/) ?? [];
    if (group && delete fields[name]) fields[group] = { ...fields[group], [member]: value };
  }
  Object.assign(button, { ariaDisabled: "true", textContent: "Sending…" });
  try {
    if (form.closest("[data-live]")) await requireUnchanged(form);
    // A file is the whole body, so the other fields go in the address.
    const { file, ...others } = fields;
    const target = file ? `${path}?${new URLSearchParams({ ...others, filename: file.name })}` : path;
    const answer = await (await request(target, file ?? fields, { method: form.dataset.method, key: form.key })).json();
    if (file) say(document.getElementById("file-warnings"), answer.warnings.join(" "));
    const query = answer.run_id ? `?${new URLSearchParams({ after: answer.run_id })}` : "";
    if (form.dataset.then) return location.assign(`${root}/${form.dataset.then}${query}`);
    form.closest("dialog").close();
    if (answer.run_id) {
      history.replaceState(null, "", query);
      document.getElementById("requested").replaceChildren(element("p", "card note pending", "Your request was sent."));
    }
    form.dispatchEvent(new CustomEvent("answered", { detail: answer, bubbles: true }));
    form.reset();
    refresh();
  } catch (error) {
    say(form.querySelector(".error"), error.message);
  }
  Object.assign(button, { ariaDisabled: null, textContent: "Confirm" });
}

async function loadLogs() {
  const place = logs.querySelector("[data-loaded]");
  if (!place.hasChildNodes()) place.append(element("p", "muted", "Loading…"));
  const again = Object.assign(element("button", "", "Load again"), { type: "button", onclick: loadLogs });
  const hadFocus = place.contains(document.activeElement);
  try {
    place.replaceChildren((await fetchPage(logs.dataset.loads)).page.getElementById("log-lines"), again);
  } catch (error) {
    place.replaceChildren(element("p", "error", error.message), again);
  }
  if (hadFocus) again.focus();
}

document.addEventListener("click", (event) => {
  const opener = event.target.closest("[data-opens]");
  if (opener) ask(opener);
  event.target.closest("[data-closes]")?.closest("dialog").close();
  const link = event.target.closest("a[data-airflow]");
  if (link && airflow) {
    // Airflow's own pages belong in its window, not in the frame that it shows ours in.
    event.preventDefault();
    Object.assign(airflow.createElement("a"), { href: link.href }).click();
  }
});
document.addEventListener("submit", (event) => {
  if (!event.target.dataset.path) return;
  event.preventDefault();
  send(event.target);
});
// An open dialog is not updated, so it is brought up to date as it closes.
document.addEventListener("close", ({ target }) => target.closest("[data-live]") && refresh(), true);
logs?.addEventListener("toggle", () => logs.open && loadLogs());
if (logs?.open) loadLogs(); // It was opened before this script arrived.
followTheme();
if (airflow) new MutationObserver(followTheme).observe(airflow.documentElement, { attributes: true });
if (document.querySelector("[data-live]")) timer = setTimeout(refresh, REFRESH_MS);
