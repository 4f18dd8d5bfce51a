// The controls that choose frames: the lists in the sidebar, the histograms and the expression.

import { dataset } from "./api.js";
import {
  byId,
  clamp,
  count,
  fill,
  html,
  number,
  onDrag,
  option,
  span,
  svg,
  swatch,
} from "./dom.js";
import * as state from "./state.js";

const TITLES = { finding: "Findings", split: "Split", camera: "Camera", scene: "Scene" };
const MAX_SUGGESTIONS = 60;

export const filter = (changes) => state.update({ ...changes, page: null });

/** Make one row of a list, with a bar for all frames and a bar for the selected ones. */
function row(name, { value, selected, all, color }, largest) {
  const chosen = state.getAll(name);
  const bar = (className, frames) =>
    html("i", { className, style: { width: `${(100 * frames) / largest}%` } });
  const isCounted = all !== undefined;
  return html(
    "button",
    {
      className: selected === 0 ? "row empty" : "row",
      ariaPressed: String(chosen.includes(value)),
      title: isCounted ? `${value}: ${count(selected)} of ${count(all)} frames` : value,
      onclick: () => filter({ [name]: state.toggled(state.getAll(name), value) }),
    },
    color && swatch(color),
    span("clipped", value),
    isCounted && [
      span("value", count(selected)),
      span("meter", bar("all", all), bar("selected", selected)),
    ],
  );
}

function list(name, title, rows, action) {
  const largest = Math.max(1, ...rows.map(({ all }) => all ?? 0));
  const body = html(
    "div",
    { className: "rows" },
    rows.map((one) => row(name, one, largest)),
  );
  return html("section", { id: `${name}-list` }, html("h2", {}, title, action), body);
}

function computeButton(text, column) {
  const onclick = () => state.update({ compute: column }, { replace: true });
  return html("button", { className: "plain", title: "Read this from the frames of the chosen splits, cameras and scenes", onclick }, text);
}

export function showFacets({ facets, classes }) {
  const lists = Object.entries(TITLES).filter(([name]) => facets[name]);
  let rows = dataset.classes.map(({ name, color }, i) => ({ value: name, color, ...classes?.[i] }));
  if (classes) rows = rows.filter(({ all }) => all).sort((a, b) => b.all - a.all);
  const action = !classes && rows.length > 0 && computeButton("Count", dataset.classes[0].column);
  const scrolled = [...byId("facets").querySelectorAll(".rows")].map((body) => body.scrollTop);
  fill(
    byId("facets"),
    lists.map(([name, title]) => list(name, title, facets[name])),
    rows.length > 0 && list("class", "Frames with class", rows, action),
  );
  byId("facets")
    .querySelectorAll(".rows")
    .forEach((body, i) => (body.scrollTop = scrolled[i]));
}

/** Add a range of one column to the expression, in place of an earlier range from a histogram. */
function keepRange({ column, edges }, first, last) {
  const range = `${column} >= ${edges[first]} and ${column} < ${edges[last + 1]}`;
  const text = state.get("where") ?? "";
  const earlier = new RegExp(`(?<!\\w)${column} >= [-+.e\\d]+ and ${column} < [-+.e\\d]+$`);
  const before = /\bor\b/i.test(text) ? `(${text})` : text;
  const where = earlier.test(text)
    ? text.replace(earlier, () => range)
    : `${before && `${before} and `}${range}`;
  filter({ where });
}

function bars(histogram) {
  const { edges, all, selected } = histogram;
  const largest = Math.max(1, ...all);
  const bar = (className, frames, i) => {
    // The square root keeps a small selection visible beside all frames.
    const height = frames && Math.max(Math.sqrt(frames / largest), 0.04);
    return svg("rect", { class: className, x: i + 0.08, width: 0.84, y: 1 - height, height });
  };
  const range = svg("rect", { class: "range", height: 1, width: 0 });
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${all.length} 1`, preserveAspectRatio: "none" },
    all.map((frames, i) => {
      const title = `${edges[i]} to ${edges[i + 1]}: ${count(selected[i])} of ${count(frames)}`;
      return svg(
        "g",
        {},
        svg("title", {}, title),
        bar("all", frames, i),
        bar("selected", selected[i], i),
      );
    }),
    range,
  );
  const bins = (...shares) =>
    shares.map((s) => clamp(Math.floor(s * all.length), 0, all.length - 1)).sort((a, b) => a - b);
  const mark = (...shares) => {
    const [first, last] = bins(...shares);
    range.setAttribute("x", first);
    range.setAttribute("width", last - first + 1);
  };
  onDrag(chart, mark, (...shares) => keepRange(histogram, ...bins(...shares)));
  const unknown = histogram.missing > 0 && span("", `${count(histogram.missing)} with no value`);
  return [
    chart,
    html("footer", {}, span("", number(edges[0])), unknown, span("", number(edges.at(-1)))),
  ];
}

export function showHistograms({ histograms, numeric }) {
  const shown = histograms.map(({ column }) => column);
  fill(
    byId("histograms"),
    histograms.map((histogram, place) => {
      const onchange = ({ target }) =>
        state.update({ histogram: shown.with(place, target.value), compute: target.value });
      const choice = html(
        "select",
        { ariaLabel: "Column of the histogram", onchange },
        numeric.map((name) => option(name)),
      );
      choice.value = histogram.column;
      let body = computeButton("Compute", histogram.column);
      if (histogram.edges)
        body = histogram.all.length ? bars(histogram) : span("faint", "No frame has a value.");
      return html("figure", { className: "card" }, choice, body);
    }),
  );
}

let columns = [];

/** Offer these columns for sorting and for completing the expression. */
export function showColumns(names) {
  columns = names;
  fill(
    byId("sort"),
    names.map((name) => option(name, `Sort by ${name}`)),
  );
}

const input = byId("where");
const typedWord = () => input.value.slice(0, input.selectionStart).match(/[\p{L}\d_]*$/u)[0];

function matchingColumns() {
  const word = typedWord().toLowerCase();
  const matches = columns.filter((name) => name.includes(word) && name !== word);
  return matches.sort((a, b) => b.startsWith(word) - a.startsWith(word));
}

function complete(name) {
  input.setRangeText(
    `${name} `,
    input.selectionStart - typedWord().length,
    input.selectionStart,
    "end",
  );
  suggest();
}

function suggest() {
  const names = typedWord() || !input.value ? matchingColumns() : [];
  const chip = (name) =>
    html("button", { type: "button", tabIndex: -1, onclick: () => complete(name) }, name);
  const more = names.length - MAX_SUGGESTIONS;
  fill(
    byId("suggestions"),
    names.slice(0, MAX_SUGGESTIONS).map(chip),
    more > 0 && span("faint", `and ${more} more`),
  );
  byId("suggestions").hidden = !names.length;
}

input.placeholder = `for example: ${dataset.example}`;
input.oninput = input.onfocus = suggest;
input.onblur = () => (byId("suggestions").hidden = true);
input.onkeydown = (event) => {
  const [first] = typedWord() ? matchingColumns() : [];
  if (event.key === "Escape") input.blur();
  if (event.key === "Tab" && !event.shiftKey && first) {
    event.preventDefault();
    complete(first);
  }
};
byId("suggestions").onpointerdown = (event) => event.preventDefault(); // the input keeps the focus
byId("search").onsubmit = (event) => {
  event.preventDefault();
  input.blur();
  filter({ where: input.value.trim() || null });
};
