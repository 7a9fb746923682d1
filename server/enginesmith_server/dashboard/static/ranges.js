// The sizes that a job's inputs may take: ranges, steps, relations and bands.

import { callout, empty, h, table } from "./dom.js";
import { count } from "./format.js";

function steps({ step, remainders }) {
  return String(remainders) === "0" ? `multiples of ${step}` : `sizes that leave ${remainders.join(" or ")} when divided by ${step}`;
}

function axis(dim) {
  if (!dim.symbol) return h("span", { class: "axis" }, count(dim.min));
  const details = [dim.follows && dim.follows !== dim.symbol && `= ${dim.follows}`, dim.step && steps(dim.step), `opt ${count(dim.opt)}`];
  return h("span", { class: "axis free" }, `${dim.symbol} ${count(dim.min)}..${count(dim.max)}`, h("small", {}, details.filter(Boolean).join(", ")));
}

function bands(profiles) {
  const band = ([symbol, range]) => h("span", { class: "axis free" },
    `${symbol} ${count(range.min)}..${count(range.max)}`, range.opt != null && h("small", {}, `opt ${count(range.opt)}`));
  return table([
    ["Profile", (profile) => String(profiles.indexOf(profile))],
    ["Bands; an input must fit one profile", (profile) => h("div", { class: "axes" }, Object.entries(profile).map(band))],
  ], profiles);
}

export function rangesCard({ inputs, unchecked }, profiles, failures) {
  if (!inputs.length) return empty("No ranges", "The model's inputs could not be read.");
  return [
    unchecked && callout("failed", "Unchecked. ", "Prepare took this range as given, so the engine may be wrong at some sizes in it."),
    failures.length > 0 && callout("failed", "Not all of this range works. ", `It failed at ${failures.map((run) => run.label).join(", ")}.`),
    table([
      ["Input", (input) => [input.name, h("small", {}, input.dtype)], "name"],
      ["Axes", (input) => h("div", { class: "axes" }, input.dims.length ? input.dims.map(axis) : "scalar")],
    ], inputs),
    profiles.length > 1 && bands(profiles),
  ];
}
