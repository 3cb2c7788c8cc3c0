// Shows a new key once, and what the Hub says of the user's token.
import { element, request, say } from "./api.js";

const [newKey, copy, token] = ["new-key", "copy-key", "hub-token"].map((id) => document.getElementById(id));
const [secret, warnings] = ["pre", "ul"].map((tag) => newKey.querySelector(tag));
let shown = null;

function showKey(made) {
  shown = made;
  newKey.hidden = !made;
  secret.textContent = made?.key ?? "";
  copy.textContent = "Copy";
  warnings.replaceChildren(...(made?.warnings ?? []).map((text) => element("li", "warning", text)));
  if (made) getSelection().selectAllChildren(secret);
}

function showToken({ is_set, works, account }) {
  const unsure = "Your token is set, but the Hub did not say whether it works.";
  say(token, !is_set ? "You have set no token." : works ? `Your token works, as ${account}.` : works === null ? unsure : "The Hub refuses your token.");
}

async function checkToken() {
  try {
    showToken(await (await request("hub-token", undefined, { method: "GET" })).json());
  } catch (error) {
    say(token, error.message);
  }
}

document.addEventListener("answered", ({ detail: answer }) => {
  if (answer.key) showKey(answer);
  else if ("is_set" in answer) showToken(answer);
  else if (answer.name === shown?.name && answer.owner === shown.owner) showKey(null); // It was revoked.
});
copy.addEventListener("click", async () => {
  getSelection().selectAllChildren(secret);
  // Browsers give the clipboard only to pages on HTTPS or localhost.
  const isCopied = await navigator.clipboard?.writeText(secret.textContent).then(() => true, () => false);
  copy.textContent = isCopied ? "Copied" : "Selected: press Ctrl+C";
});
document.getElementById("check-token").addEventListener("click", checkToken);
