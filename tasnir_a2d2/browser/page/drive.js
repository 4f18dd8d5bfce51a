// The page of a drive: its cameras at one time, above a timeline with the signals and the track.

import { address, ask, dataset, latestOnly, POLL_MS, preload, sideFor } from "./api.js";
import {
  byId,
  clamp,
  fill,
  html,
  number,
  onDrag,
  option,
  span,
  svg,
  tenths,
  toggle,
} from "./dom.js";
import * as state from "./state.js";

const PLAY_MS = 100; // playing shows at most ten moments a second

let drive = null; // the server's description of the drive that is shown
let loaded = ""; // the request that gave it
let seconds = 0;
let playing = null; // a new object for each press of Play

const hasLidar = () => dataset.layers.some(({ name }) => name === "lidar");
const showsLidar = () => state.get("show") === "lidar" && hasLidar();

function lane(title, ...shapes) {
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${drive.seconds} 1`, preserveAspectRatio: "none" },
    shapes,
  );
  return [span("name", span("faint clipped", title), html("output")), chart];
}

function spans(className, parts, y, height) {
  const thinnest = drive.seconds / 600;
  return parts.map(([from, to]) =>
    svg("rect", { class: className, x: from, width: Math.max(to - from, thinnest), y, height }),
  );
}

/** Join points to the outline of an SVG path. A null interrupts the line. */
const path = (points) =>
  points.map((point, i) => (point ? `${points[i - 1] ? "L" : "M"}${point}` : "")).join("");

function signalLane({ title, values }) {
  const known = values.filter((value) => value !== null);
  const [low, high] = [Math.min(0, ...known), Math.max(1e-9, ...known)];
  const y = (value) => 0.9 - (0.8 * (value - low)) / (high - low);
  const x = (i) => (i * drive.seconds) / (values.length - 1);
  const points = values.map((value, i) => value !== null && [x(i), y(value)]);
  const area = [
    [0, y(0)],
    ...values.map((value, i) => [x(i), y(value ?? 0)]),
    [drive.seconds, y(0)],
  ];
  return lane(
    title,
    svg("path", { class: "area", d: path(area) }),
    svg("path", { class: "line", d: path(points) }),
  );
}

function showTimeline() {
  const rows = drive.cameras.length;
  const recorded = drive.cameras.map(({ spans: parts }, i) =>
    spans("all", parts, (i + 0.15) / rows, 0.7 / rows),
  );
  const scrubber = html("div", { id: "scrubber" }, html("i", { id: "cursor" }));
  onDrag(
    scrubber,
    (_, share) => goTo(share * drive.seconds),
    () => state.record({ t: seconds.toFixed(3) }),
  );
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) =>
    span("", `${tenths(share * drive.seconds)} s`),
  );
  fill(
    byId("timeline"),
    lane(
      drive.selected ? "cameras, selection" : "cameras",
      recorded,
      spans("selected", drive.selected ?? [], 0, 1),
    ),
    drive.signals.map(signalLane),
    span("faint clipped", drive.note),
    html("footer", {}, ticks),
    scrubber,
  );
  byId("timeline").firstChild.title = drive.cameras.map(({ name }) => name).join("\n");
}

function showTrack() {
  const known = drive.track.filter(Boolean);
  if (!known.length) return fill(byId("track"), span("faint", "This drive has no track."));
  const [xs, ys] = [0, 1].map((axis) => known.map((point) => point[axis]));
  const [left, right, bottom, top] = [
    Math.min(...xs),
    Math.max(...xs),
    Math.min(...ys),
    Math.max(...ys),
  ];
  const extent = Math.max(right - left, top - bottom, 1);
  const margin = extent / 12;
  const viewBox = [
    left - margin,
    -top - margin,
    right - left + 2 * margin,
    top - bottom + 2 * margin,
  ];
  const line = svg("path", { class: "line", d: path(drive.track.map((p) => p && [p[0], -p[1]])) });
  const chart = svg("svg", { viewBox: viewBox.join(" ") }, line, svg("path", { id: "car" }));
  chart.onclick = ({ clientX, clientY }) => {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(chart.getScreenCTM().inverse());
    const distances = drive.track.map((p) => (p ? Math.hypot(p[0] - x, p[1] + y) : Infinity));
    jumpTo((distances.indexOf(Math.min(...distances)) * drive.seconds) / (distances.length - 1));
  };
  fill(byId("track"), span("faint", `${drive.track_title}, ${number(extent)} m across`), chart);
}

async function camera(name, key) {
  const title = span("badge", name);
  if (!key)
    return html("div", { className: "camera" }, span("faint", "no frame at this time"), title);
  const side = sideFor(innerWidth / Math.min(drive.cameras.length, 3));
  const url = address("picture", { key, side, layer: showsLidar() ? "lidar" : null });
  const image = await preload(url).catch(({ message }) =>
    html("p", { className: "error" }, message),
  );
  return html("a", { className: "camera", title: key, href: state.frameLink(key) }, image, title);
}

const showMoment = latestOnly(async () => {
  const { scene, cameras } = drive;
  const moment = await ask("moment", { scene, seconds });
  const tiles = await Promise.all(cameras.map(({ name }) => camera(name, moment.keys[name])));
  if (scene !== drive.scene) return;
  fill(byId("cameras"), tiles);
  const outputs = [...byId("timeline").querySelectorAll("output")].slice(1);
  outputs.forEach((output, i) => (output.value = tenths(moment.values[i])));
});

function goTo(time) {
  seconds = clamp(time || 0, 0, drive.seconds);
  byId("clock").textContent = `${seconds.toFixed(2)} s of ${drive.seconds.toFixed(1)} s`;
  byId("cursor").style.left = `${(100 * seconds) / drive.seconds}%`;
  const at = drive.track[Math.round((seconds / drive.seconds) * (drive.track.length - 1))];
  byId("car")?.setAttribute("d", at ? `M${at[0]},${-at[1]}h0.0001` : "");
  return showMoment();
}

function jumpTo(time) {
  if (!drive) return;
  setPlaying(null);
  goTo(time);
  state.record({ t: seconds.toFixed(3) });
}

function setPlaying(run) {
  playing = run;
  byId("play").textContent = run ? "Pause" : "Play";
}

/** Play in real time. Frames are skipped if they cannot be drawn that fast. */
async function playOrPause() {
  if (playing || !drive) return jumpTo(seconds);
  const run = {};
  setPlaying(run);
  if (seconds >= drive.seconds) seconds = 0;
  let before = performance.now();
  while (playing === run && !byId("drive-view").hidden) {
    const passed = performance.now() - before;
    before += passed;
    await Promise.all([
      goTo(seconds + passed / 1000),
      new Promise((done) => setTimeout(done, PLAY_MS)),
    ]);
    if (playing === run && seconds >= drive.seconds) jumpTo(seconds);
  }
  if (playing === run) setPlaying(null);
}

/** Mark the selection on the timeline as soon as its columns are computed. */
function markLater(request) {
  setTimeout(async () => {
    const { pending, selected } = await ask("drive", request);
    if (loaded !== JSON.stringify(request)) return;
    if (pending) return markLater(request);
    drive.selected = selected;
    showTimeline();
    goTo(seconds);
  }, POLL_MS);
}

export const show = latestOnly(async () => {
  const scene = state.get("drive") ?? dataset.drives[0];
  const request = { ...state.query(), drive: scene };
  byId("scene").value = scene;
  const switchLidar = () =>
    state.update({ show: showsLidar() ? null : "lidar", t: seconds.toFixed(3) }, { replace: true });
  fill(byId("drive-layers"), hasLidar() && toggle("Lidar", showsLidar(), switchLidar));
  if (loaded !== JSON.stringify(request)) {
    setPlaying(null);
    fill(
      byId("cameras"),
      html("p", { className: "note" }, "The times of the frames are being read."),
    );
    drive = await ask("drive", request).catch((error) => {
      for (const id of ["cameras", "timeline", "track"]) fill(byId(id));
      [drive, loaded] = [null, ""];
      throw error;
    });
    loaded = JSON.stringify(request);
    if (drive.pending) markLater(request);
    byId("cameras").dataset.count = drive.cameras.length;
    showTimeline();
    showTrack();
  }
  if (state.get("at")) {
    const moment = await ask("moment", { scene, key: state.get("at") });
    state.record({ at: null, t: moment.seconds.toFixed(3) });
  }
  await goTo(Number(state.get("t") ?? drive.first));
});

export const keys = {
  ArrowLeft: () => jumpTo(seconds - drive?.step),
  ArrowRight: () => jumpTo(seconds + drive?.step),
  " ": playOrPause,
  Escape: () => state.update(state.GRID),
};

fill(
  byId("scene"),
  dataset.drives.map((name) => option(name)),
);
byId("scene").onchange = ({ target }) => state.update({ drive: target.value, t: null });
byId("play").onclick = playOrPause;
byId("earlier").onclick = keys.ArrowLeft;
byId("later").onclick = keys.ArrowRight;
