// The submission form. It only gathers values: the server judges them, as it would a run's.
import { element, keeping, newKey, request, root } from "./api.js";

const PAUSE_MS = 350;
const STOP_WORDS = "generation_params.stopping_words";
const FORMATTERS = ["formatter", "reward_formatter"];
const ESCAPES = { "\n": "\\n", "\t": "\\t", "\r": "\\r", "\\": "\\\\" };

const form = document.getElementById("submission");
const [words, summary, preview, noPreview] = ["stop-words", "summary", "preview", "no-preview"].map((id) => document.getElementById(id));
const [asked, presets, presetWords] = ["values", "presets", "stopWords"].map((name) => JSON.parse(form.dataset[name]));
const [draft, discard] = [keeping(form.dataset.user, `new${location.search}`), document.getElementById("discard")];
const values = draft.read()?.values ?? asked;
// Templates that were written here. Looking at a preset does not lose them.
const ownTemplates = draft.read()?.ownTemplates ?? {};
const controls = [...form.elements].filter((control) => control.name);
// A control changes some characters, such as a carriage return. Until it is edited, what it was given is sent.
const given = new Map();
// Until they are edited, the stop words show the formatter's default, and are not sent.
let wordsAreChosen = STOP_WORDS in values;
let earlierFailure = draft.read()?.isCorrected ? null : JSON.parse(form.dataset.earlier);
let [key, checks, timer, busy] = [newKey(), 0, null, false];
// The arena that a first press of Submit said it would make.
let newArena = null;

function fill(control, value) {
  if (control.options && ![...control.options].some((option) => option.value === value)) control.add(new Option(value, value));
  control.value = value;
  given.set(control, value);
}

function valueOf(control) {
  return given.get(control) ?? control.value;
}

function addStopWord(word) {
  const input = Object.assign(element("input"), { ariaLabel: "Stop word", spellcheck: false, autocomplete: "off" });
  const remove = Object.assign(element("button", "", "Remove"), { type: "button" });
  input.value = word.replace(/[\n\t\r\\]/g, (character) => ESCAPES[character]);
  remove.onclick = () => {
    remove.parentElement.remove();
    document.getElementById("add-stop-word").focus();
    changed(STOP_WORDS);
  };
  words.append(element("div", "send", input, remove));
  return input;
}

function stopWords() {
  const unescaped = (text) => text.replace(/\\[ntr\\]/g, (pair) => Object.keys(ESCAPES).find((each) => ESCAPES[each] === pair));
  return [...words.querySelectorAll("input")].map((input) => unescaped(input.value)).filter(Boolean);
}

function showDefaultWords() {
  if (wordsAreChosen) return;
  words.replaceChildren();
  if (!["", "native"].includes(form.elements.formatter.value)) presetWords.forEach(addStopWord);
}

function partsOf(path) {
  return controls.filter((control) => control.name.startsWith(`${path}.`)).map((control) => [control.name.split(".")[1], control]);
}

function formatterOf(path) {
  const [choice, parts] = [form.elements[path].value, partsOf(path)];
  const preset = presets[choice];
  if (choice !== "custom" && (!preset || parts.every(([name, control]) => valueOf(control) === String(preset[name])))) return choice;
  return { ...preset, ...Object.fromEntries(parts.map(([name, control]) => [name, valueOf(control)])) };
}

function conf() {
  const filled = (pairs) => Object.fromEntries(pairs.filter(([, value]) => value !== ""));
  const top = controls.filter(({ name }) => !name.includes(".")).map((control) => [control.name, valueOf(control)]);
  const params = filled(partsOf("generation_params").map(([name, control]) => [name, valueOf(control)]));
  return filled([
    ...top.map(([name, value]) => [name, FORMATTERS.includes(name) ? formatterOf(name) : value]),
    ["generation_params", { ...params, ...(wordsAreChosen && { stopping_words: stopWords() }) }],
  ]);
}

function showTemplates() {
  for (const path of FORMATTERS) {
    const choice = form.elements[path].value;
    form.querySelector(`[data-templates="${path}"]`).hidden = choice !== "custom" && !presets[choice];
    for (const [name, control] of partsOf(path)) control.parentElement.hidden = choice === "native" && name.endsWith("_template");
  }
  const kwargs = form.elements.chat_template_kwargs;
  kwargs.parentElement.hidden = !FORMATTERS.some((path) => form.elements[path].value === "native") && form.elements.formatter.value !== "" && ["", kwargs.placeholder].includes(kwargs.value);
}

function choosePreset(path) {
  const choice = form.elements[path].value;
  const chosen = choice === "custom" ? ownTemplates[path] : presets[choice];
  for (const [name, control] of partsOf(path)) {
    if (chosen || !control.value) fill(control, String((chosen ?? presets.pygmalion)[name]));
  }
}

function keepOwnTemplates() {
  for (const path of FORMATTERS.filter((each) => form.elements[each].value === "custom")) {
    ownTemplates[path] = Object.fromEntries(partsOf(path).map(([name, control]) => [name, valueOf(control)]));
  }
}

function keepDraft() {
  const typed = Object.fromEntries(controls.map((control) => [control.name, valueOf(control)]));
  keepOwnTemplates();
  draft.write({ values: { ...typed, ...(wordsAreChosen && { [STOP_WORDS]: stopWords() }) }, ownTemplates, isCorrected: !earlierFailure });
  discard.hidden = false;
}

function placeOf(field) {
  const path = (field ?? "").replace(/\[.*/, "");
  const fields = [...form.querySelectorAll("[data-field]")];
  return [path, `generation_params.${path}`, path.split(".")[0]].map((name) => fields.find((each) => each.dataset.field === name && !each.closest("[hidden]"))).find(Boolean);
}

function show({ ok, errors, warnings, prompt_preview }, passed) {
  for (const place of form.querySelectorAll(".findings")) place.replaceChildren();
  for (const control of controls) control.ariaInvalid = null;
  summary.replaceChildren();
  const isStillEmpty = !form.elements.model_repo.value && !passed;
  const earlier = earlierFailure ? [[{ ...earlierFailure, message: `Last time: ${earlierFailure.message}` }, "error"]] : [];
  const findings = [...errors.map((each) => [each, "error"]), ...warnings.map((each) => [each, "warning"]), ...(passed ? [] : earlier)];
  for (const [{ field, message }, tone] of findings) {
    if (field === "model_repo" && isStillEmpty) continue;
    const place = placeOf(field);
    (place?.querySelector(".findings") ?? summary).append(element("p", tone, message));
    if (place?.closest("details")) place.closest("details").open = true;
    if (place && tone === "error") place.querySelector("[name]")?.setAttribute("aria-invalid", "true");
  }
  const wrong = errors.length === 1 ? "One field needs fixing." : `${errors.length} fields need fixing.`;
  const right = earlierFailure ? "What failed last time has not been changed." : "The fields are right.";
  const verdict = ok ? (passed ?? right) : isStillEmpty && errors.length === 1 ? "Name a repo to begin." : wrong;
  summary.prepend(element("p", ok && (passed || !earlierFailure) ? "good" : verdict === wrong ? "error" : "muted", verdict));
  preview.textContent = prompt_preview ?? "";
  preview.hidden = !(noPreview.hidden = prompt_preview != null);
  noPreview.textContent = ok ? "A model's own template runs only in its pods. Once it is deployed, the chat shows each prompt." : "It appears once the fields are right.";
}

/** `passed` is what to say if all is well. It is given for a check that was asked for, which also moves the focus to an error. */
async function check(route, passed) {
  clearTimeout(timer);
  const turn = ++checks;
  try {
    const found = await (await request(route, conf())).json();
    if (turn !== checks) return false;
    show(found, passed);
    if (passed) form.querySelector(".findings .error")?.closest("[data-field]").querySelector("input, select, textarea")?.focus();
    return found.ok && found;
  } catch (error) {
    if (turn === checks) summary.replaceChildren(element("p", "error", error.message));
    return false;
  }
}

function changed(path) {
  wordsAreChosen ||= path === STOP_WORDS;
  showDefaultWords();
  // A repo and its revision fail together.
  const repoOf = (field) => field.replace(/_revision$/, "_repo");
  if (earlierFailure && placeOf(repoOf(earlierFailure.field)) === placeOf(repoOf(path))) earlierFailure = null;
  keepDraft();
  key = newKey();
  checks++;
  clearTimeout(timer);
  timer = setTimeout(check, PAUSE_MS, "validate");
}

async function whileBusy(button, text, work) {
  if (busy || button.disabled) return;
  const before = button.textContent;
  busy = true;
  Object.assign(button, { ariaDisabled: "true", textContent: text });
  if (await work()) return; // The next page is loading.
  Object.assign(button, { ariaDisabled: null, textContent: before });
  busy = false;
}

async function submit() {
  const found = await check("validate", "Submitting…");
  if (!found) return false;
  if (found.warnings.some(({ code }) => code === "new_arena") && newArena !== found.submission.arena) {
    newArena = found.submission.arena;
    summary.replaceChildren(element("p", "warning", `There is no arena ${newArena} yet. To make it, press Submit again.`));
    return false;
  }
  try {
    const { run_id } = await (await request("submissions", conf(), { key })).json();
    draft.write(null);
    location.assign(`${root}/runs/${encodeURIComponent(run_id)}`);
    return true;
  } catch (error) {
    summary.replaceChildren(element("p", "error", error.message));
    return false;
  }
}

form.addEventListener("input", ({ target }) => {
  given.delete(target);
  const [group, part] = target.name.split(".");
  if (FORMATTERS.includes(target.name)) choosePreset(group);
  if (part?.endsWith("_template")) form.elements[group].value = "custom";
  showTemplates();
  changed(target.name || STOP_WORDS);
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  whileBusy(document.getElementById("send"), "Submitting…", submit);
});
// A submission costs GPU time, so Enter in a field does not send it.
form.addEventListener("keydown", (event) => event.key === "Enter" && event.target.nodeName === "INPUT" && event.preventDefault());
document.getElementById("check").addEventListener("click", ({ target }) =>
  whileBusy(target, "Checking…", async () => void (await check("preflight", "The repo can be served."))),
);
document.getElementById("add-stop-word").addEventListener("click", () => {
  wordsAreChosen = true;
  addStopWord("").focus();
});
discard.addEventListener("click", () => {
  draft.write(null);
  location.reload();
});
// Coming back to it would show it still busy.
window.addEventListener("pageshow", (event) => event.persisted && location.reload());

for (const control of controls.filter(({ name }) => name in values)) {
  // A default stays a placeholder, so that what was chosen stands out.
  if (values[control.name] === control.placeholder && control.nodeName === "INPUT") continue;
  fill(control, values[control.name]);
  if (control.closest("details") && control.value && !control.name.startsWith("reward_formatter.")) control.closest("details").open = true;
}
values[STOP_WORDS]?.forEach(addStopWord);
discard.hidden = !draft.read();
keepOwnTemplates();
showDefaultWords();
showTemplates();
check("validate");
