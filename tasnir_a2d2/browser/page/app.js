// The entry point: it shows the screen that the address names, and passes keys to it.

import { dataset } from "./api.js";
import { byId, counted, fill, html, say } from "./dom.js";
import * as drive from "./drive.js";
import * as findings from "./findings.js";
import * as frame from "./frame.js";
import * as grid from "./grid.js";
import * as state from "./state.js";

const SCREENS = new Map([
  ["grid", grid],
  ["frame", frame],
]);
if (dataset.drives.length) SCREENS.set("drive", drive);
if (dataset.report) SCREENS.set("findings", findings);
const TABS = { grid: "Frames", drive: "Drive", findings: "Findings" };
const SAME_KEYS = { p: "ArrowLeft", n: "ArrowRight", P: "ArrowLeft", N: "ArrowRight", "=": "+" };

const currentName = () => (SCREENS.has(state.get("view")) ? state.get("view") : "grid");

function show() {
  const name = currentName();
  for (const other of SCREENS.keys()) byId(`${other}-view`).hidden = other !== name;
  const tabs = Object.entries(TABS).filter(([tab]) => SCREENS.has(tab));
  fill(
    byId("tabs"),
    tabs.length > 1 &&
      tabs.map(([tab, title]) => {
        const href = state.link({ ...state.GRID, view: tab === "grid" ? null : tab });
        const isCurrent = tab === (name === "frame" ? "grid" : name);
        return html("a", { href, ariaCurrent: isCurrent ? "page" : null }, title);
      }),
  );
  document.title = `${(name === "frame" && state.get("key")) || dataset.name} · a2d2 browse`;
  say(byId("failure"), null);
  SCREENS.get(name).show();
}

function onKey(event) {
  const isTyping = event.target.matches("input:not([type=range]), select");
  const isCommand = event.ctrlKey || event.metaKey || event.altKey;
  if (isTyping || isCommand || document.querySelector("dialog[open]")) return;
  const actions = { "?": () => byId("help").showModal(), ...SCREENS.get(currentName()).keys };
  if (/^[1-9]$/.test(event.key)) {
    document.querySelector("main:not([hidden]) .switches")?.children[event.key - 1]?.click();
  } else if (actions[SAME_KEYS[event.key] ?? event.key]) {
    event.preventDefault();
    actions[SAME_KEYS[event.key] ?? event.key]();
  }
}

byId("home").href = "#";
byId("source").textContent = `${dataset.name} · ${counted(dataset.frames, "frame")}`;
byId("source").title = dataset.roots.join("\n");
byId("show-help").onclick = () => byId("help").showModal();
fill(
  byId("notes"),
  html("h3", {}, "How the data was read"),
  [...dataset.roots, ...dataset.notes].map((note) => html("p", { className: "faint" }, note)),
);
addEventListener("keydown", onKey);
// A list that keeps the focus would take the arrow keys.
addEventListener("change", ({ target }) => target.matches("select") && target.blur());
addEventListener("unhandledrejection", ({ reason }) => say(byId("failure"), reason.message));
state.onChange(show);
show();
