// The page of one frame: its image with layers, the values under the pointer, and its details.

import { address, ask, dataset, latestOnly, picture, POLL_MS, preload, sideFor } from "./api.js";
import {
  byId,
  count,
  fill,
  html,
  legend,
  number,
  option,
  say,
  span,
  swatch,
  tenths,
  toggle,
} from "./dom.js";
import { finding } from "./findings.js";
import * as state from "./state.js";
import { Zoom } from "./zoom.js";

const DEFAULT_LAYERS = dataset.scores ? ["errors"] : ["label", "boxes"];
const REST_MS = 200; // after this pause, a zoom goes into the address
const stage = byId("stage");

let frame = null; // the server's description of the frame that is shown
let knownZoom; // the zoom in the address that this page has applied or written
let resting = 0;
let isPointing = false;

const zoom = new Zoom(stage, () => {
  byId("fit").textContent = `${Math.round(100 * zoom.scale)}%`;
  clearTimeout(resting);
  resting = setTimeout(() => {
    if (byId("frame-view").hidden || frame?.key !== state.get("key")) return;
    knownZoom = zoom.view[0] > 1 ? zoom.view.map((v) => v.toFixed(4)).join("_") : null;
    state.record({ zoom: knownZoom });
    showPicture();
  }, REST_MS);
});

/** Until the user switches a layer, a frame opens with the layer that its thumbnail had. */
function chosenLayers() {
  const inGrid = dataset.layers.find(({ name }) => name === state.get("show"));
  return state.get("layers")?.split("-") ?? (inGrid ? [inGrid.name] : DEFAULT_LAYERS);
}

const ownLayers = () => dataset.layers.filter(({ name }) => frame.layers.includes(name));
const activeLayers = () => ownLayers().filter(({ name }) => chosenLayers().includes(name));
const pointColor = () =>
  frame.colorings.includes(state.get("color")) ? state.get("color") : "depth";

function switchLayer({ name, opaque }) {
  const covered = dataset.layers.filter((other) => opaque && other.opaque && other.name !== name);
  const names = state
    .toggled(chosenLayers(), name)
    .filter((n) => n && !covered.some((c) => c.name === n));
  state.update({ layers: names.join("-") }, { replace: true });
}

function pictureAddress(key) {
  return address("picture", {
    key,
    layer: chosenLayers().filter((name) => dataset.layers.some((layer) => layer.name === name)),
    color: pointColor(),
    opacity: state.get("opacity"),
    only: state.get("only"),
    side: zoom.view[0] > 1 ? null : sideFor(Math.max(...zoom.size) * zoom.fittingScale),
  });
}

const showPicture = latestOnly(async () => {
  if (!frame) return;
  const [url, shown] = [pictureAddress(frame.key), byId("picture")];
  if (shown.src === url && !shown.hidden) return;
  const result = await preload(url).catch((error) => error);
  const failed = result instanceof Error;
  say(byId("picture-error"), failed ? result.message : null);
  shown.hidden = failed;
  if (failed) return;
  result.id = "picture";
  result.style.cssText = shown.style.cssText;
  shown.replaceWith(result);
});

function showFromAbove() {
  const layer = activeLayers().some(({ name }) => name === "errors") ? "errors" : null;
  const url = (pixels) =>
    address("picture", { key: frame.key, above: "true", layer, side: sideFor(pixels) });
  if (!frame.from_above || byId("above").href === url(1400)) return;
  byId("above").href = url(1400);
  fill(byId("above"), picture(url(380), "The view from above"));
}

function showControls() {
  const active = activeLayers();
  fill(
    byId("layers"),
    ownLayers().map((layer, i) =>
      toggle(layer.title, active.includes(layer), () => switchLayer(layer), `Key ${i + 1}`),
    ),
  );
  fill(
    byId("color"),
    frame.colorings.map((name) => option(name, `by ${name}`)),
  );
  byId("color").value = pointColor();
  byId("color").hidden = !active.some(({ name }) => name === "lidar");
  byId("opacity").value = state.get("opacity") ?? dataset.opacity;
  byId("opacity").hidden = !active.some(({ blended }) => blended);
  const explained = active.filter(({ name }) => name !== "lidar" || pointColor() === "depth");
  fill(
    byId("frame-legend"),
    explained.map(
      (layer) =>
        (layer.scale || layer.entries) && span("group", html("b", {}, layer.title), legend(layer)),
    ),
  );
  for (const row of byId("details").querySelectorAll("button.row")) {
    row.ariaPressed = String(row.value === state.get("only"));
  }
}

const section = (title, rows) =>
  rows.length > 0 && html("section", {}, html("h2", {}, title), rows);

const fact = (name, value) =>
  html("div", { className: "row", title: name }, span("clipped", name), span("value", value));

function classRow({ id, name, color, share }) {
  const onclick = () => {
    const only = state.get("only") === String(id) ? null : id;
    const layers = chosenLayers().includes("prediction")
      ? chosenLayers()
      : [...new Set([...chosenLayers(), "label"])];
    state.update({ only, layers: layers.join("-") }, { replace: true });
  };
  const percent = share < 0.001 ? "< 0.1%" : `${(100 * share).toFixed(1)}%`;
  const properties = { className: "row", value: id, title: "Show only this class", onclick };
  return html("button", properties, swatch(color), span("clipped", name), span("value", percent));
}

function showDetails() {
  const { problems, findings, facts, classes, boxes, bus } = frame;
  fill(
    byId("details"),
    section(
      "Problems",
      problems.map((text) => html("p", { className: "error" }, text)),
    ),
    section(
      "Findings",
      findings.map((one) => finding(one)),
    ),
    section(
      "From above",
      frame.from_above
        ? [html("a", { id: "above", target: "_blank", title: "Open it larger" })]
        : [],
    ),
    section(
      "Frame",
      facts.map(([name, value]) => fact(name, number(value))),
    ),
    section(
      "Bus",
      bus.main.map(([name, value]) => fact(name, tenths(value))),
    ),
    bus.all.length > 0 &&
      html(
        "details",
        { open: byId("details").querySelector("details")?.open },
        html("summary", {}, `All ${bus.all.length} signals, in SI units`),
        bus.all.map(([name, value]) => fact(name, value)),
      ),
    section("Classes", classes.map(classRow)),
    section(
      "Boxes",
      boxes.map(([category, metres]) => fact(category, `${tenths(metres)} m`)),
    ),
  );
}

const findPlace = (key) => ask("place", { ...state.query(), key }).catch(() => ({}));

function showPlace({ place, total, page, previous, next, pending }) {
  if (pending) setTimeout(show, POLL_MS);
  byId("place").textContent = place ? `${count(place)} of ${count(total)}` : "";
  byId("previous").disabled = !previous;
  byId("next").disabled = !next;
  byId("back").href = state.link({ ...state.GRID, ...(page && { page: page > 1 ? page : null }) });
}

/** Take the zoom from the address, unless the user's own newer one has not been written there yet. */
function applyZoom() {
  const text = state.get("zoom");
  const view = (text ?? "").split("_").map(Number);
  if (text === knownZoom) zoom.set(zoom.view);
  else zoom.set(view.length === 3 && view.every(Number.isFinite) ? view : [1, 0.5, 0.5]);
  knownZoom = text;
}

export const show = latestOnly(async () => {
  const key = state.get("key");
  if (byId("frame-view").hidden) return;
  byId("key").textContent = byId("key").title = key;
  const place = findPlace(key);
  const isNew = frame?.key !== key;
  if (isNew) {
    byId("pointer").hidden = true;
    stage.classList.add("loading");
    try {
      frame = await ask("frame", { key });
    } catch (error) {
      frame = null;
      byId("picture").hidden = true;
      for (const id of ["details", "layers", "frame-legend"]) fill(byId(id));
      showPlace(await place);
      throw error;
    }
    showDetails();
  }
  zoom.size = frame.size;
  applyZoom();
  byId("to-drive").hidden = !frame.drive;
  byId("to-drive").href = state.link({ ...state.GRID, view: "drive", drive: frame.drive, at: key });
  showControls();
  showFromAbove();
  showPlace(await place);
  await showPicture();
  stage.classList.remove("loading");
  const { next } = await place;
  if (isNew && next && key === state.get("key")) new Image().src = pictureAddress(next);
});

// Each step starts from the address, so that quick key presses are not lost while a frame loads.
let steps = Promise.resolve();
function step(direction) {
  steps = steps.then(async () => {
    const key = (await findPlace(state.get("key")))[direction];
    if (key && !byId("frame-view").hidden) state.update({ key }, { replace: true });
  });
}

const showPixel = latestOnly(async (event) => {
  if (!frame) return;
  const [u, v] = zoom.pixelAt(event).map(Math.floor);
  const isInside = u >= 0 && v >= 0 && u < frame.size[0] && v < frame.size[1];
  const pixel = isInside && (await ask("pixel", { key: frame.key, u, v }).catch(() => null));
  byId("pointer").hidden = !pixel || !isPointing;
  if (!pixel) return;
  fill(
    byId("pointer"),
    pixel.name && html("strong", {}, swatch(pixel.color), pixel.name),
    [["pixel", `${u}, ${v}`], ...pixel.values].map(([name, value]) => fact(name, number(value))),
  );
});

stage.addEventListener("pointermove", (event) => {
  const [box, tip] = [stage.getBoundingClientRect(), byId("pointer")];
  const beside = (at, room) => (at > room - 220 ? `calc(${at - 14}px - 100%)` : `${at + 14}px`);
  tip.style.translate = `${beside(event.clientX - box.left, box.width)} ${beside(event.clientY - box.top, box.height)}`;
  isPointing = true;
  showPixel(event);
});
stage.addEventListener("pointerleave", () => {
  isPointing = false;
  byId("pointer").hidden = true;
});

export const keys = {
  ArrowLeft: () => step("previous"),
  ArrowRight: () => step("next"),
  Escape: () => byId("back").click(),
  "+": () => zoom.zoomBy(1.5),
  "-": () => zoom.zoomBy(1 / 1.5),
  0: () => zoom.zoomBy(0),
};

byId("previous").onclick = keys.ArrowLeft;
byId("next").onclick = keys.ArrowRight;
byId("fit").onclick = keys[0];
byId("color").onchange = ({ target }) => state.update({ color: target.value }, { replace: true });
byId("opacity").oninput = ({ target }) =>
  state.update({ opacity: target.value }, { replace: true });
