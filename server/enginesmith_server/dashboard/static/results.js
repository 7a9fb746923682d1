// What a build found: ranges, memory, latency across the range, and the slowest layers.

import { card, empty, h, table } from "./dom.js";
import { bytes, count, milliseconds } from "./format.js";
import { latencyPlot } from "./plot.js";

const SHOWN_LAYERS = 10;

function steps({ step, remainders }) {
  return String(remainders) === "0" ? `multiples of ${step}` : `sizes that leave ${remainders.join(" or ")} when divided by ${step}`;
}

export function rangesCard({ inputs, unchecked }) {
  if (!inputs.length) return empty("No ranges", "The model's inputs could not be read.");
  const details = (dim) => [dim.follows && dim.follows !== dim.symbol && `= ${dim.follows}`, dim.step && steps(dim.step), `opt ${count(dim.opt)}`].filter(Boolean).join(", ");
  const axis = (dim) => dim.symbol
    ? h("span", { class: "axis free" }, `${dim.symbol} ${count(dim.min)}..${count(dim.max)}`, h("small", {}, details(dim)))
    : h("span", { class: "axis" }, count(dim.min));
  const warning = unchecked && h("p", { class: "problem" },
    h("strong", {}, "Unchecked. "), "Prepare took this range as given, so the engine may be wrong at some sizes in it.");
  return [warning, table([
    ["Input", (input) => [input.name, h("small", {}, input.dtype)], "name"],
    ["Axes", (input) => h("div", { class: "axes" }, input.dims.length ? input.dims.map(axis) : "scalar")],
  ], inputs)];
}

function memory({ estimated_memory: estimate, builder_memory: built }) {
  if (!estimate && !built) return empty("No figures", "This bundle records no memory figures.");
  const figures = table([
    ["At max", (part) => part[0].toUpperCase() + part.slice(1)],
    ["Our estimate", (part) => bytes(estimate?.[part]), "number"],
    built && ["Builder's figure", (part) => bytes(built[part]), "number"],
  ].filter(Boolean), ["weights", "activations", "scratch"]);
  return [figures, built && h("p", { class: "caption" }, "TensorRT's figure for activations includes its scratch.")];
}

/** With one free axis, size is that axis; with several, the count of input values. */
function latency(manifest, captures) {
  const symbols = Object.keys(manifest.profiles[0]);
  const carrier = manifest.inputs.find((input) => input.shape.includes(symbols[0]));
  const values = (shape) => shape.reduce((product, size) => product * size, 1);
  const sizeOf = (shapes) => symbols.length === 1
    ? shapes[carrier.name][carrier.shape.indexOf(symbols[0])]
    : Object.values(shapes).reduce((sum, shape) => sum + values(shape), 0);
  const points = (captures?.samples ?? []).filter((sample) => sample.latency_ms)
    .map((sample) => ({ label: sample.label, size: sizeOf(sample.input_shapes), ...sample.latency_ms }));
  if (!points.length) return empty("Not measured", manifest.not_measured ?? "The job was submitted with --no-benchmark.");
  return [
    latencyPlot(points, symbols.length === 1 ? symbols[0] : "input values"),
    h("p", { class: "caption" }, `The line is p50, and each whisker reaches p99. ${captures.backend} on ${captures.device}.`),
  ];
}

function layers(manifest, captures) {
  const slowest = captures?.layers.slice(0, SHOWN_LAYERS) ?? [];
  if (!slowest.length) return empty("Not measured", manifest.not_measured ?? "The bundle has no layer profile.");
  return table([
    ["Layer", (layer) => layer.name, "name"],
    ["Type", (layer) => layer.type, "wide"],
    ["Time, ms", (layer) => milliseconds(layer.ms), "number"],
    ["Share", (layer) => [
      h("meter", { class: "wide", max: slowest[0].percent, value: layer.percent, "aria-hidden": "true" }),
      h("span", { class: "share" }, `${layer.percent.toFixed(1)}%`),
    ], "number"],
  ], slowest);
}

function sparseLayers(rows) {
  return table([
    ["Layer", (layer) => layer.name, "name"],
    ["Rows", (layer) => count(layer.rows), "number"],
    ["Capacity", (layer) => count(layer.max_rows), "number wide"],
    ["Fill", (layer) => `${Math.round(100 * layer.fill)}%`, "number"],
    ["Method", (layer) => layer.method, "wide"],
    ["Multiply-adds", (layer) => count(layer.multiply_adds), "number"],
    ["Over the pairs'", (layer) => `${(layer.multiply_adds / Math.max(layer.needed, 1)).toFixed(1)}×`, "number wide"],
    ["Bytes", (layer) => bytes(layer.bytes_moved), "number wide"],
  ], rows);
}

export function resultCards(job, { manifest, captures }) {
  const notices = job.notices.map((notice) => h("li", {}, notice));
  return [
    notices.length > 0 && card("Notices", h("ul", { class: "notices" }, notices)),
    h("div", { class: "columns" }, card("Latency against input size", latency(manifest, captures)), card("Memory", memory(manifest))),
    manifest.sparse_layers?.length > 0 && card("Sparse layers, at the tuned size", sparseLayers(manifest.sparse_layers)),
    card("Slowest layers", layers(manifest, captures)),
  ];
}
