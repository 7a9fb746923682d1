// The plot of latency against input size.

import { svg } from "./dom.js";
import { count, milliseconds } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [480, 240, 58, 452, 34, 196];
const LOG_SPREAD = 30;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** Round ticks that take in `values`, and the pixel at which a value lies. Values far apart get a log scale. */
function axis(values, start, end) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const steps = (count, tick) => Array.from({ length: count + 1 }, (_, index) => tick(index));
  const pixel = (fraction) => (start + (end - start) * fraction).toFixed(1);
  if (least > 0 && most > LOG_SPREAD * least) {
    const [low, high] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
    return [steps(high - low, (index) => 10 ** (low + index)), (value) => pixel((Math.log10(value) - low) / (high - low))];
  }
  const span = most || 1;
  const power = 10 ** Math.floor(Math.log10(span / 5));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => span / size <= 5);
  const ticks = steps(Math.ceil(span / step), (index) => index * step);
  return [ticks, (value) => pixel(value / ticks.at(-1))];
}

/** A line for each list of {size, p50, p99}. The table beside the plot names the points, so that no labels collide. */
export function latencyPlot(series, sizeName, failedSizes = []) {
  const all = series.flat();
  const [xTicks, x] = axis([...all.map((point) => point.size), ...failedSizes], LEFT, RIGHT);
  const [yTicks, y] = axis(all.flatMap((point) => [point.p50, point.p99]), BOTTOM, TOP);
  const text = (left, top, anchor, content) => svg("text", { x: left, y: top, "text-anchor": anchor }, content);
  const vertical = (kind, size, y1, y2) => svg("line", { class: kind, x1: x(size), x2: x(size), y1, y2 });
  const mark = (point) => [
    vertical("whisker", point.size, y(point.p50), y(point.p99)),
    svg("circle", { cx: x(point.size), cy: y(point.p50), r: 4 },
      svg("title", {}, `${sizeName} ${count(point.size)}: p50 ${milliseconds(point.p50)} ms`)),
  ];
  const line = (points, index) => svg("g", { class: `series-${index}` },
    svg("polyline", { points: points.toSorted((a, b) => a.size - b.size).map((point) => `${x(point.size)},${y(point.p50)}`).join(" ") }),
    points.map(mark));
  return svg("svg", { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `Latency against ${sizeName}` },
    yTicks.map((tick) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y(tick), y2: y(tick) }),
      text(LEFT - 12, Number(y(tick)) + 4, "end", compact.format(tick)),
    ]),
    xTicks.filter(Number.isInteger).map((tick) => text(x(tick), BOTTOM + 22, "middle", compact.format(tick))),
    text(LEFT - 12, TOP - 18, "end", "ms"),
    text((LEFT + RIGHT) / 2, HEIGHT - 4, "middle", sizeName),
    failedSizes.map((size) => vertical("failed", size, TOP, BOTTOM)),
    series.map(line));
}
