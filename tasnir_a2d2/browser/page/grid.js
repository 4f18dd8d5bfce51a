// The grid of thumbnails, with its sorting, its pages and the dialog that saves the selection.

import { address, ask, dataset, picture, POLL_MS } from "./api.js";
import { byId, count, counted, fill, html, legend, number, say, span, toggle } from "./dom.js";
import { filter, showColumns, showFacets, showHistograms } from "./filters.js";
import * as state from "./state.js";

let newest = 0; // the number of the last request; the answers to older ones are dropped
let answer = { page: 1, pages: 1 };
const shownParts = new Map();

/** Call `draw` only if its input changed, so that polling keeps the scrolling and the focus. */
function ifChanged(part, input, draw) {
  const text = JSON.stringify(input);
  if (shownParts.get(part) !== text) draw();
  shownParts.set(part, text);
}

const thumbnailLayers = () => dataset.layers.filter((layer) => layer.thumbnail);

const shownLayer = () => state.get("show") ?? (dataset.scores ? "errors" : "image");

function tile({ key, values, errors, warnings }, layer) {
  const [, group, last] = key.match(/^(.*\/)(.*)$/s);
  return html(
    "a",
    { className: "tile", title: key },
    html("div", { className: "image" }, picture(address("thumbnail", { key, layer }), key)),
    span(
      "badges",
      errors > 0 && span("badge error", counted(errors, "error")),
      warnings > 0 && span("badge warning", counted(warnings, "warning")),
      values.map(([name, value]) =>
        html(
          "span",
          { className: "badge", title: name },
          name === "score" && `${dataset.scores.name} `,
          number(value),
        ),
      ),
    ),
    span("caption", span("faint clipped", group), span("clipped", last)),
  );
}

function showTiles() {
  const layer = thumbnailLayers().find(({ name }) => name === shownLayer());
  const choose = (show) => () => state.update({ show });
  fill(
    byId("show"),
    thumbnailLayers().length > 0 && [
      toggle("Image", !layer, choose("image")),
      thumbnailLayers().map(({ name, title }) => toggle(title, name === layer?.name, choose(name))),
    ],
  );
  fill(byId("grid-legend"), layer && legend(layer));
  const frames = answer.frames ?? [];
  ifChanged(
    "keys",
    frames.map(({ key }) => key),
    () => (byId("results").scrollTop = 0),
  );
  ifChanged("tiles", [answer.frames, layer], () => {
    for (const image of byId("tiles").querySelectorAll("img")) {
      image.onerror = null;
      image.removeAttribute("src"); // this cancels its request
    }
    const note = answer.frames ? "No frame meets these conditions." : "The frames are being read.";
    const tiles = frames.map((frame) => tile(frame, layer?.name));
    fill(byId("tiles"), tiles.length ? tiles : html("p", { className: "note" }, note));
  });
  frames.forEach(({ key }, i) => (byId("tiles").children[i].href = state.frameLink(key)));
}

function showProgress(pending) {
  const [bar, text] = byId("pending").children;
  byId("pending").hidden = !pending;
  if (!pending) return;
  if (pending.share) bar.value = pending.share;
  else bar.removeAttribute("value");
  text.textContent = pending.text;
}

function showAnswer() {
  const { frames, total, page, pages, sort, descending } = answer;
  const all = counted(dataset.frames, "frame");
  byId("count").textContent = frames
    ? total < dataset.frames
      ? `${count(total)} of ${all}`
      : all
    : "";
  say(
    byId("damaged"),
    answer.damaged ? `${counted(answer.damaged, "damaged frame")} left out` : null,
  );
  ifChanged("columns", answer.columns, () => showColumns(answer.columns));
  byId("sort").value = sort;
  byId("order").textContent = descending ? "↓" : "↑";
  byId("order").title = byId("order").ariaLabel = descending ? "Descending" : "Ascending";
  byId("save").disabled = !total;
  byId("pager").hidden = pages < 2;
  if (document.activeElement !== byId("page")) byId("page").value = page;
  byId("pages").textContent = `of ${count(pages)}`;
  byId("previous-page").disabled = page === 1;
  byId("next-page").disabled = page === pages;
  showProgress(answer.pending);
  showTiles();
  if (!frames) return;
  ifChanged("facets", [answer.facets, answer.classes, state.query()], () => showFacets(answer));
  ifChanged("histograms", [answer.histograms, answer.numeric], () => showHistograms(answer));
}

async function refresh() {
  const request = ++newest;
  const others = ["page", "histogram", "compute"].map((name) => [name, state.getAll(name)]);
  // The server cannot report progress while it reads the bus files for the names of their columns.
  const slow = setTimeout(() => {
    if (request === newest && byId("pending").hidden) showProgress({ text: "Reading the data" });
  }, POLL_MS);
  const result = await ask("frames", { ...state.query(), ...Object.fromEntries(others) }).catch(
    (e) => e,
  );
  clearTimeout(slow);
  if (request !== newest || byId("grid-view").hidden) return;
  const failed = result instanceof Error;
  say(byId("where-error"), failed ? result.message : null);
  byId("results").classList.toggle("stale", failed);
  if (failed) {
    byId("count").textContent = "";
    byId("save").disabled = true;
    return showProgress(null);
  }
  answer = result;
  showAnswer();
  if (answer.pending) setTimeout(() => request === newest && refresh(), POLL_MS);
  else if (state.get("compute")) state.record({ compute: null });
}

export function show() {
  byId("where").value = state.get("where") ?? "";
  byId("clear").hidden = !state.FILTERS.some(state.get);
  refresh();
}

function turnTo(page) {
  if (page >= 1 && page <= answer.pages) state.update({ page: page > 1 ? page : null });
}

function copyable(title, text) {
  const button = html("button", {}, "Copy");
  button.onclick = () =>
    navigator.clipboard.writeText(text).then(() => (button.textContent = "Copied"));
  return [
    html("h3", {}, title),
    html("div", { className: "copyable" }, html("code", {}, text), button),
  ];
}

async function showSelection() {
  const { total, option: commandOption, python, note } = await ask("selection", state.query());
  const dialog = byId("selection");
  const file = html(
    "a",
    { className: "button primary", href: address("keys", state.query()) },
    "Download keys.txt",
  );
  dialog.querySelector("h2").textContent = `Save ${counted(total, "frame")}`;
  fill(
    dialog.lastElementChild,
    html("h3", {}, "As a file, with one key on each line"),
    html("div", { className: "copyable" }, html("code", {}, "--keys keys.txt"), file),
    commandOption && [
      copyable("As an option for any a2d2 command", commandOption),
      copyable("In Python", python),
    ],
    note && html("p", { className: "faint" }, note),
  );
  dialog.showModal();
}

export const keys = {
  ArrowLeft: () => turnTo(answer.page - 1),
  ArrowRight: () => turnTo(answer.page + 1),
  "/": () => byId("where").focus(),
};

if (dataset.aspect) byId("tiles").style.setProperty("--aspect", dataset.aspect);
byId("sort").onchange = ({ target }) => filter({ sort: target.value, order: null });
byId("order").onclick = () => filter({ order: answer.descending ? "ascending" : "descending" });
byId("clear").onclick = () => filter(Object.fromEntries(state.FILTERS.map((name) => [name, null])));
byId("save").onclick = showSelection;
byId("previous-page").onclick = keys.ArrowLeft;
byId("next-page").onclick = keys.ArrowRight;
byId("page").onchange = ({ target }) => turnTo(Math.min(parseInt(target.value), answer.pages));
