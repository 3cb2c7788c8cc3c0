// What the pages' scripts share. Text from a submission or a model only ever goes into textContent.

export const root = document.body.dataset.root;
export const NO_ANSWER = "Airflow does not answer. Check your connection, or try again shortly.";

export function element(tag, className = "", ...children) {
  const made = Object.assign(document.createElement(tag), className ? { className } : {});
  made.append(...children);
  return made;
}

/** Shows a message, or hides its place if there is none. */
export function say(place, message) {
  if (place.textContent !== message) place.textContent = message;
  place.hidden = !message;
}

/** What a page keeps for as long as the browser's tab lasts. Another user who logs in there finds none of it. */
export function keeping(user, name) {
  if (sessionStorage.getItem("slipway-user") !== user) {
    for (const key of Object.keys(sessionStorage)) if (key.startsWith("slipway/")) sessionStorage.removeItem(key);
    sessionStorage.setItem("slipway-user", user);
  }
  const key = `slipway/${name}`;
  return {
    read: () => JSON.parse(sessionStorage.getItem(key)),
    write(value) {
      try {
        sessionStorage.setItem(key, JSON.stringify(value));
      } catch {
        // The storage is full. Only a reload loses anything.
      }
    },
  };
}

/** Keys sort by time, as the ids of runs should. */
export function newKey() {
  const random = crypto.getRandomValues(new Uint32Array(1))[0];
  return Date.now().toString(16).padStart(11, "0") + random.toString(16).padStart(8, "0");
}

/** Resolves to a successful answer. Otherwise it throws an error whose message is fit to show. */
export async function request(path, body, { method = "POST", key, signal } = {}) {
  const isFile = body instanceof File;
  const headers = { "Content-Type": isFile ? "application/octet-stream" : "application/json", "X-Slipway-Request": "1", ...(key && { "Idempotency-Key": key }) };
  const answer = await fetch(`${root}/api/${path}`, { method, headers, signal, body: isFile ? body : JSON.stringify(body) }).catch(() => null);
  if (answer?.ok) return answer;
  const problem = await answer?.json().catch(() => null);
  throw new Error(problem?.remedy ? `${problem.message} ${problem.remedy}` : NO_ANSWER);
}

/** The server-sent events of an answer. It just ends if the connection breaks. */
export async function* events(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
  }
}
