// The list of jobs. Its filters and its page are part of the address.

import { poll, resource } from "./api.js";
import { badge, card, empty, h, show, slot, table } from "./dom.js";
import { ago, between } from "./format.js";

const PAGE_SIZE = 25;
const REFRESH_MS = 2000;
const TYPING_PAUSE_MS = 250;
const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

export const jobLink = (job) => h("a", { href: `#/jobs/${encodeURIComponent(job.id)}`, title: job.name }, job.name);

export const noJobsYet = () => empty("No jobs yet", "Submit one with ",
  h("code", {}, `enginesmith compile --server ${location.origin}`), ".");

export const jobTable = (jobs) => table([
  ["Job", jobLink, "name"],
  ["State", (job) => badge(job.state)],
  ["Target", (job) => job.target, "nowrap"],
  ["Precision", (job) => job.precision, "wide"],
  ["Worker", (job) => job.worker, "wide"],
  ["Build time", (job) => (job.cached ? "cached" : between(job.started_at, job.finished_at)), "number wide"],
  ["Submitted", (job) => ago(job.created_at), "number wide"],
], jobs);

const addressOf = (query) => `#/jobs?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;

function pager(filters, cursor, next) {
  const link = (text, href) => href && h("a", { class: "button", href }, text);
  return (cursor || next) && h("nav", { class: "pager", "aria-label": "Pages" },
    link("Newest", cursor && addressOf(filters)),
    link("Older", next && addressOf({ ...filters, cursor: next })));
}

export function jobsView(parameters, signal, refused) {
  const results = slot();
  const options = (values, chosen) => values.map((value) => h("option", { selected: value === chosen }, value));
  const select = (label, any, values, chosen) =>
    h("select", { "aria-label": label }, h("option", { value: "" }, any), options(values, chosen));
  const search = h("input", {
    type: "search", "aria-label": "Search", placeholder: "Search by name or id", maxlength: 200, value: parameters.get("q"),
  });
  const state = select("State", "Any state", STATES, parameters.get("state"));
  const target = select("Target", "Any target", parameters.getAll("target"), parameters.get("target"));
  let listing, typing;

  function list(cursor) {
    listing?.abort();
    listing = new AbortController();
    const stop = AbortSignal.any([signal, listing.signal]);
    if (stop.aborted) return;
    const filters = { q: search.value.trim(), state: state.value, target: target.value };
    history.replaceState(null, "", addressOf({ ...filters, cursor }));
    const page = resource("jobs", stop, { ...filters, cursor, limit: PAGE_SIZE });
    const nothing = Object.values(filters).some(Boolean) || cursor
      ? () => empty("No jobs match", "Try another search, or ", h("a", { href: "#/jobs" }, "clear the filters"), ".")
      : noJobsYet;
    poll(stop, REFRESH_MS, async () => {
      const { jobs, next_cursor: next } = await page();
      show(results, jobs.length ? jobTable(jobs) : nothing(), pager(filters, cursor, next));
    }, refused);
  }

  poll(signal, REFRESH_MS, async () => {
    const known = (await resource("targets", signal)()).map((each) => each.target);
    target.append(...options(known.filter((name) => name !== target.value)));
    return false;
  }, refused);
  list(parameters.get("cursor"));

  const changed = (event) => {
    event.preventDefault();
    clearTimeout(typing);
    typing = setTimeout(list, event.target === search ? TYPING_PAUSE_MS : 0);
  };
  const form = h("form", { class: "filters", role: "search", oninput: changed, onsubmit: changed }, search, state, target);
  return [h("h1", {}, "Jobs"), form, card(null, results)];
}
