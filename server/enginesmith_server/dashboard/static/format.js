// Times, sizes and counts as people read them.

import { h } from "./dom.js";

export function duration(seconds) {
  if (seconds == null) return null;
  if (seconds < 10) return `${Math.max(seconds, 0).toFixed(1)} s`;
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

export const between = (start, end) => (start && end ? duration((new Date(end) - new Date(start)) / 1000) : null);

function elapsed(moment) {
  const seconds = (Date.now() - new Date(moment)) / 1000;
  for (const [size, unit] of [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]]) {
    if (seconds >= Math.max(size, 5)) return `${Math.floor(seconds / size)} ${unit} ago`;
  }
  return "just now";
}

export const ago = (moment) =>
  h("time", { datetime: moment, class: "ago", title: new Date(moment).toLocaleString() }, elapsed(moment));

export function refreshTimes() {
  for (const time of document.querySelectorAll("time.ago")) time.textContent = elapsed(time.dateTime);
}

export function bytes(count) {
  if (count == null) return null;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const milliseconds = (value) => value.toFixed(value >= 1000 ? 0 : value >= 1 ? 2 : 4);

export const count = (number) => number.toLocaleString("en");
