// Runs a comparison, and shows each round as it ends.
import { element, events, keeping, request, say } from "./api.js";

const [form, errorLine, result, rounds] = ["compare", "error", "result", "rounds"].map((id) => document.getElementById(id));
const [heading, bar, figures] = ["h2", "progress", "dl"].map((tag) => result.querySelector(tag));
const percent = (share) => `${Math.round(100 * share)}%`;
const kept = () => keeping(form.dataset.user, `compare${location.search}`);
// A reload of Airflow's page starts its frame afresh, without the address of the comparison.
const latest = keeping(form.dataset.user, "latest-comparison");
let running = null;

function showRound({ message, a, b, lead }) {
  const cell = (side, { text, score }, won) =>
    element(
      "td",
      "reply",
      element("span", `badge ${won ? "deployed" : "torndown"}`, `${side} ${score?.toFixed(2) ?? ""}${won ? ", wins" : ""}`),
      element("p", "", text.trim() || "(an empty reply)"),
    );
  rounds.tBodies[0].append(element("tr", "", element("td", "lead", message), cell("A", a, lead > 0), cell("B", b, lead < 0)));
  rounds.hidden = false;
  heading.textContent = `Comparing: ${++bar.value} of ${bar.max}`;
}

function showResult({ a, b, ties, win_rate, interval, winner, judge, reward_repo }) {
  const about = ({ submission_id, wins, median_latency_s, gpu_seconds_per_reply: cost }) =>
    `${submission_id}: ${judge ? `${wins} wins, ` : ""}median latency ${median_latency_s.toFixed(2)} s${cost ? `, ${cost.toPrecision(3)} GPU seconds a reply at capacity` : ""}`;
  const judged = judge && {
    "A's win rate": `${percent(win_rate)} (95% interval: ${interval.map(percent).join(" to ")}), with ${ties} ties as halves`,
    "Judged by": `${reward_repo}, in ${judge}`,
  };
  const rows = { "Model A": about(a), "Model B": about(b), ...judged };
  heading.textContent = winner ? `${winner} wins` : judge ? "No winner: the interval includes 50%" : "Side by side, since neither has a reward model";
  figures.append(...Object.entries(rows).flatMap(([name, text]) => [element("dt", "", name), element("dd", "", text)]));
  result.className = `card verdict ${winner ? "deployed" : "torndown"}`;
  bar.hidden = true;
}

function begin(count) {
  Object.assign(bar, { max: count, value: 0, hidden: false });
  Object.assign(result, { className: "card verdict pending", hidden: false });
  heading.textContent = "Comparing";
  figures.replaceChildren();
  rounds.tBodies[0].replaceChildren();
  rounds.hidden = true;
  say(errorLine, "");
}

/** The address names the comparison. Its seeds are fixed, so whoever opens it gets the same. */
async function compare(event) {
  event?.preventDefault();
  if (running) return;
  const asked = Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
  const { signal } = (running = new AbortController());
  history.replaceState(null, "", `?${new URLSearchParams(asked)}`);
  begin(asked.count);
  form.elements.start.ariaDisabled = "true";
  form.elements.stop.hidden = false;
  try {
    for await (const { round, comparison, problem } of events(await request("compare", asked, { signal }))) {
      if (comparison) {
        kept().write(comparison);
        latest.write(location.search);
        return showResult(comparison);
      }
      if (problem) throw new Error(`${problem.message} ${problem.remedy}`);
      showRound(round);
    }
    throw new Error("The comparison broke off. Start it again.");
  } catch (error) {
    result.hidden = true;
    say(errorLine, signal.aborted ? "" : error.message);
  } finally {
    running = form.elements.start.ariaDisabled = null;
    form.elements.stop.hidden = true;
  }
}

form.addEventListener("submit", compare);
form.elements.stop.addEventListener("click", () => running?.abort());
const earlier = kept().read();
if (earlier) {
  begin(earlier.rounds.length);
  earlier.rounds.forEach(showRound);
  showResult(earlier);
} else if (!location.search && latest.read()) location.replace(latest.read());
else if (new URLSearchParams(location.search).has("count") && !document.getElementById("missing")) compare();
