// One job, followed live: its state, timeline and log, and what can be done with it.

import { WAIT_SECONDS, get, poll, post, resource } from "./api.js";
import { badge, card, h, loading, show, slot } from "./dom.js";
import { between, bytes } from "./format.js";
import { rangesCard, resultCards } from "./results.js";

const PAUSE_MS = 100;
const KEPT_LOG_CHUNKS = 2000;
const isFinished = (job) => !["queued", "running"].includes(job.state);

function actions(job, path, problem) {
  const button = (text, kind, act) => h("button", {
    class: kind,
    onclick: async ({ currentTarget }) => {
      if (currentTarget.ariaDisabled) return;
      currentTarget.ariaDisabled = "true";
      show(problem);
      await act().catch((error) => show(problem, h("p", { class: "problem", role: "alert" }, error.message)));
      currentTarget.ariaDisabled = null;
    },
  }, text);
  const download = async () => h("a", { href: (await get(`${path}/artifact-link`)).url, download: true }).click();
  const retry = async () => (location.hash = `#/jobs/${encodeURIComponent((await post(`${path}/retry`)).id)}`);
  if (!isFinished(job)) return button("Cancel", "danger", () => post(`${path}/cancel`));
  if (job.state !== "succeeded") return button("Retry", "primary", retry);
  return button(["Download", job.artifact && ` (${bytes(job.artifact.size)})`], "primary", download);
}

function heading(job, buttons) {
  const facts = Object.entries({
    Target: job.target,
    Precision: job.precision,
    Worker: job.worker,
    Device: job.device,
    Attempts: job.attempts,
    Priority: job.priority,
    Waited: job.cached ? null : between(job.created_at, job.started_at),
    "Build time": job.cached ? "cached" : between(job.started_at, job.finished_at),
    Id: h("code", {}, job.id),
  }).filter(([, value]) => value != null);
  const stage = job.state === "running" && job.stage && h("span", { class: "muted" }, job.stage);
  return [
    h("div", { class: "title" }, h("h1", {}, job.name), h("div", { class: "state" }, badge(job.state), stage), buttons),
    h("dl", { class: "facts" }, facts.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)))),
    job.error && job.state === "failed" && h("div", { class: "problem" },
      h("strong", {}, job.error.code), h("pre", {}, job.error.message), job.error.hint && h("p", {}, job.error.hint)),
  ];
}

function timeline(job) {
  const entry = (event) => h("li", { class: event.kind },
    h("strong", {}, event.kind),
    h("time", { datetime: event.at, title: new Date(event.at).toLocaleString() }, new Date(event.at).toLocaleTimeString()),
    event.detail && h("small", { class: "cause" }, event.detail));
  return h("ol", { class: "timeline" }, job.events.map(entry));
}

function liveLog(path, signal, refused) {
  const log = h("pre", { class: "log", role: "log", "aria-label": "Log", tabindex: 0, "data-empty": "Waiting for output…" });
  let after = 0;
  poll(signal, PAUSE_MS, async () => {
    const page = await get(`${path}/logs`, { query: { after, wait: WAIT_SECONDS }, signal });
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    if (page.lines.length) log.append(`${page.lines.join("\n")}\n`);
    if (log.childNodes.length > KEPT_LOG_CHUNKS) log.firstChild.remove();
    if (following) log.scrollTop = log.scrollHeight;
    if (page.finished) log.dataset.empty = "This job has no log.";
    after = page.next;
    return !page.finished;
  }, refused);
  return log;
}

export function jobView(id, signal, refused) {
  const path = `jobs/${id}`;
  const top = h("div", { class: "stack" }, loading());
  const [events, problem, ranges, results] = [slot(), h("div"), slot(), h("div", { class: "stack" })];
  const changes = resource(path, signal, { wait: WAIT_SECONDS });
  poll(signal, PAUSE_MS, async () => {
    const job = await changes();
    document.title = `${job.name}: ${job.state} · Enginesmith`;
    show(top, heading(job, actions(job, path, problem)));
    show(events, timeline(job));
    show(ranges, rangesCard(job));
    if (job.state === "succeeded") show(results, resultCards(job, await get(`${path}/report`, { signal })));
    return !isFinished(job);
  }, refused);
  return [
    top,
    problem,
    h("div", { class: "columns" }, card("Timeline", events), card("Input ranges", ranges)),
    results,
    card("Log", liveLog(path, signal, refused)),
  ];
}
