// Asks for a blind battle, and sends the vote.
import { request, say } from "./api.js";

const section = document.getElementById("battle");
const [form, replies, errorLine, status] = ["form", "#replies", "[role=alert]", "[role=status]"].map((part) => section.querySelector(part));
let [battle, isBusy] = [null, false];

async function attempt(meanwhile, action) {
  if (isBusy) return;
  isBusy = true;
  say(errorLine, "");
  say(status, meanwhile);
  try {
    say(status, await action());
  } catch (error) {
    say(status, "");
    say(errorLine, error.message);
  }
  isBusy = false;
}

async function begin() {
  replies.hidden = true;
  const chat_history = [{ sender: "user", message: form.elements.message.value }];
  battle = await (await request(`${section.dataset.path}/battles`, { chat_history })).json();
  const [a, b] = replies.querySelectorAll(".reply p");
  [a.textContent, b.textContent] = [battle.a, battle.b].map(({ content }) => content?.trim() || "(an empty reply)");
  replies.hidden = false;
  return "";
}

async function vote(winner) {
  await request(`battles/${battle.id}/vote`, { winner });
  replies.hidden = true;
  form.elements.message.select();
  form.elements.message.focus();
  const opponents = await request(`battles/${battle.id}`, undefined, { method: "GET" }).then((answer) => answer.json(), () => null);
  return `Your vote is counted.${opponents ? ` A was ${opponents.a}, and B was ${opponents.b}.` : ""}`;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  attempt("Two members are answering…", begin);
});
replies.addEventListener("click", ({ target }) => target.value && attempt("Sending…", () => vote(target.value)));
