// Text from a submission or a model only ever goes into textContent.
"use strict";

const REFRESH_MS = 2000;
const root = document.body.dataset.root;
const dialog = document.querySelector("dialog");
const chat = document.querySelector("#chat form");
const airflow = window.parent === window ? null : window.parent.document;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

async function post(verb, body, errorLine) {
  errorLine.hidden = true;
  try {
    const answer = await fetch(`${root}/api/submissions/${encodeURIComponent(dialog.dataset.submission)}/${verb}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-Slipway-Request": "1" },
      body: JSON.stringify(body),
    });
    const result = await answer.json();
    if (answer.ok) return result;
    errorLine.textContent = `${result.message} ${result.remedy}`;
  } catch {
    errorLine.textContent = "Airflow did not answer. Try again.";
  }
  errorLine.hidden = false;
  return null;
}

function followTheme() {
  const dark = airflow ? airflow.documentElement.classList.contains("dark") : null;
  const theme = airflow ? (dark ? "dark" : "light") : localStorage.getItem("theme");
  document.documentElement.className = ["dark", "light"].includes(theme) ? theme : "";
}

async function refresh() {
  try {
    if (document.hidden) return;
    const answer = await fetch(location.href);
    if (!answer.ok) throw new Error(answer.statusText);
    if (answer.redirected) return location.replace(answer.url);
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const part of document.querySelectorAll("[data-live]")) {
      const update = fresh.getElementById(part.id);
      const selecting = !getSelection().isCollapsed && getSelection().containsNode(part, true);
      if (!part.isEqualNode(update) && !selecting) part.replaceWith(update);
    }
    if (chat) chat.parentElement.hidden = fresh.getElementById("chat").hidden;
    document.getElementById("stale").hidden = true;
  } catch {
    document.getElementById("stale").hidden = false;
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

function confirmAction(button) {
  dialog.dataset.verb = button.dataset.action;
  dialog.querySelector("h2").textContent = `${button.textContent} ${dialog.dataset.submission}?`;
  dialog.querySelector(".consequence").textContent = button.dataset.consequence;
  dialog.querySelector(".error").hidden = true;
  dialog.showModal();
}

async function act(event) {
  if (event.submitter.value !== "confirm") return;
  event.preventDefault();
  event.submitter.disabled = true;
  const started = await post(dialog.dataset.verb, {}, dialog.querySelector(".error"));
  event.submitter.disabled = false;
  if (!started) return;
  dialog.close();
  if (dialog.dataset.verb === "resubmit") location.assign(`${root}/runs/${encodeURIComponent(started.run_id)}`);
}

const turns = [];

async function say(event) {
  event.preventDefault();
  const { message, ...scene } = Object.fromEntries(new FormData(chat));
  const turn = { sender: "user", message };
  const button = chat.querySelector(".send button");
  button.disabled = true;
  const prediction = await post("chat", { ...scene, chat_history: [...turns, turn] }, chat.querySelector(".error"));
  button.disabled = false;
  if (!prediction) return;
  chat.elements.message.value = "";
  turns.push(turn, { sender: "bot", message: prediction.model_output.trim() });
  const reply = element("div", "turn bot", prediction.model_output.trim() || "(an empty reply)");
  const candidates = reply.appendChild(element("table", "candidates"));
  for (const { score, text } of prediction.candidates) {
    candidates.insertRow().append(element("td", "number", score.toFixed(2)), element("td", "", text.trim()));
  }
  chat.querySelector(".turns").append(element("div", "turn user", message), reply);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (button) confirmAction(button);
  const link = event.target.closest("a[data-airflow]");
  if (link && airflow) {
    // Airflow's own pages belong in its window, not in the frame that it shows ours in.
    event.preventDefault();
    Object.assign(airflow.createElement("a"), { href: link.href }).click();
  }
});
dialog?.addEventListener("submit", act);
chat?.addEventListener("submit", say);
followTheme();
if (airflow) new MutationObserver(followTheme).observe(airflow.documentElement, { attributes: true });
if (document.querySelector("[data-live]")) setTimeout(refresh, REFRESH_MS);
