// The chat on a submission's page. Its history lasts as long as the browser's tab, and its login.
import { element, events, keeping, request, say } from "./api.js";
import { asDataUrl, shownPicture } from "./pictures.js";

const section = document.getElementById("chat");
const form = section.querySelector("form");
const [shown, errorLine] = [form.querySelector(".turns"), form.querySelector(".error")];
const path = `submissions/${section.dataset.submission}/chat`;
const persona = [...form.querySelectorAll("#persona [name]")];
let user = section.dataset.user;
const kept = keeping(user, path);
let exchanges = kept.read()?.exchanges ?? [];
let edits = kept.read()?.edits ?? {};
let waiting = null;

function userTurn({ said, images = [] }) {
  return element("div", "turn user", ...images.map(shownPicture), said);
}

function botTurn({ model_output, model_input, candidates, reasoning, shortened }) {
  const turn = element("div", "turn bot", element("p", "", model_output.trim() || "(an empty reply)"));
  const add = (title, content) => turn.append(element("details", "", element("summary", "", title), content));
  if (shortened) turn.append(element("p", "muted", "The conversation was too long, so the model saw only a part of it."));
  if (reasoning) add("Its reasoning", element("pre", "", reasoning));
  if (candidates.length > 1) {
    const rows = candidates.map(({ score, text }) => element("tr", "", element("td", "number", score.toFixed(2)), element("td", "", text.trim())));
    add(`All ${candidates.length} candidates`, element("table", "candidates", ...rows));
  }
  add("The prompt that it got", element("pre", "prompt", model_input));
  return turn;
}

function remember() {
  kept.write({ exchanges, edits });
}

async function stream(conversation, signal, onText) {
  for await (const { text, prediction, error } of events(await request(`${path}/stream`, conversation, { signal }))) {
    if (prediction) return prediction;
    if (error) throw new Error(error);
    onText(text);
  }
  throw new Error("The reply broke off. Send it again.");
}

async function send(event) {
  event.preventDefault();
  if (waiting) return;
  const { message, best, images: _, ...scene } = Object.fromEntries(new FormData(form));
  const earlier = exchanges.flatMap(({ said, images, prediction }) => [
    { sender: "user", message: said, images },
    { sender: "bot", message: prediction.model_output.trim() },
  ]);
  const [mine, text] = [userTurn({ said: message }), element("p")];
  const writing = element("div", "turn bot writing", text);
  const { signal } = (waiting = new AbortController());
  shown.append(mine, writing);
  say(errorLine, "");
  form.elements.send.ariaDisabled = "true";
  form.elements.message.value = "";
  try {
    const images = await Promise.all([...(form.elements.images?.files ?? [])].map(async (file) => ({ url: await asDataUrl(file) })));
    mine.prepend(...images.map(shownPicture));
    const conversation = { ...scene, chat_history: [...earlier, { sender: "user", message, images }] };
    const prediction = best
      ? await (await request(path, conversation, { signal })).json()
      : await stream(conversation, signal, (part) => (text.textContent = (text.textContent + part).trimStart()));
    exchanges.push({ said: message, images, prediction });
    if (form.elements.images) form.elements.images.value = "";
    writing.replaceWith(botTurn(prediction));
    remember();
  } catch (error) {
    mine.remove();
    writing.remove();
    if (signal.aborted) return;
    form.elements.message.value = [message, form.elements.message.value].filter(Boolean).join(" ");
    say(errorLine, error.message);
  } finally {
    waiting = form.elements.send.ariaDisabled = null;
  }
}

function startAgain() {
  waiting?.abort();
  exchanges = [];
  remember();
  shown.replaceChildren();
  say(errorLine, "");
  form.elements.message.focus();
}

form.addEventListener("submit", send);
form.addEventListener("paste", ({ clipboardData: { files } }) => {
  if (form.elements.images && files.length) form.elements.images.files = files;
});
form.elements.clear.addEventListener("click", startAgain);
document.addEventListener("refreshed", ({ detail }) => {
  const fresh = detail.getElementById("chat");
  section.hidden = fresh.hidden;
  if (fresh.dataset.user === user) return;
  keeping((user = fresh.dataset.user), path);
  edits = {};
  form.reset();
  startAgain();
});
form.addEventListener("input", ({ target }) => {
  if (persona.includes(target)) edits[target.name] = target.value;
  remember();
});
for (const control of persona) control.value = edits[control.name] ?? control.value;
for (const exchange of exchanges) shown.append(userTurn(exchange), botTurn(exchange.prediction));
