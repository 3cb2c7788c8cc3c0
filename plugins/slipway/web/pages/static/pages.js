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
  dialog.querySelector("form").key = newKey();
  say(dialog.querySelector(".error"), "");
  dialog.showModal();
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
    const answer = await (await request(path, fields, { method: form.dataset.method, key: form.key })).json();
    const query = answer.run_id ? `?${new URLSearchParams({ after: answer.run_id })}` : "";
    if (form.dataset.then) return location.assign(`${root}/${form.dataset.then}${query}`);
    form.closest("dialog").close();
    if (answer.run_id) {
      history.replaceState(null, "", query);
      document.getElementById("requested").replaceChildren(element("p", "card note pending", "Your request was sent."));
    }
    if (answer.key) showKey(answer.key, form);
    if ("is_set" in answer) showHubToken(answer, form);
    refresh();
  } catch (error) {
    say(form.querySelector(".error"), error.message);
  }
  Object.assign(button, { ariaDisabled: null, textContent: "Confirm" });
}

function showKey(key, form) {
  const place = document.getElementById("new-key");
  place.hidden = false;
  place.querySelector("pre").textContent = key;
  getSelection().selectAllChildren(place.querySelector("pre"));
  form.reset();
}

function showHubToken({ is_set, works, account }, form) {
  const said = works ? `Your token works${account ? `, as ${account}` : ""}.` : is_set ? "The Hub refuses your token." : "You have set no token.";
  say(document.getElementById("hub-token"), said);
  form?.reset();
}

async function checkHubToken() {
  try {
    showHubToken(await (await request("hub-token", undefined, { method: "GET" })).json());
  } catch (error) {
    say(document.getElementById("hub-token"), error.message);
  }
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
logs?.addEventListener("toggle", () => logs.open && loadLogs());
if (logs?.open) loadLogs(); // It was opened before this script arrived.
document.getElementById("check-token")?.addEventListener("click", checkHubToken);
followTheme();
if (airflow) new MutationObserver(followTheme).observe(airflow.documentElement, { attributes: true });
if (document.querySelector("[data-live]")) timer = setTimeout(refresh, REFRESH_MS);
