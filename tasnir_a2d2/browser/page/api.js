// Requests to the server. This module's own address holds the token that they need.

import { html } from "./dom.js";
import { withValues } from "./state.js";

/** The pause between the requests for something that is still being computed. */
export const POLL_MS = 400;

export function address(name, values = {}) {
  const url = new URL(`../${name}`, import.meta.url);
  withValues(url.searchParams, values);
  return url.href;
}

async function request(url) {
  const response = await fetch(url).catch(() => {
    throw new Error("The server does not answer. Is `a2d2 browse` still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export const ask = async (name, values) => (await request(address(name, values))).json();

/** Find out why an image did not load, since an <img> does not show the server's message. */
const causeOf = (url) =>
  request(url).then(
    () => "The image did not load.",
    (e) => e.message,
  );

/** Return the side at which an image is sharp in this many CSS pixels, in steps that can be cached. */
export const sideFor = (pixels) =>
  Math.min(Math.ceil((pixels * devicePixelRatio) / 64) * 64, 4096) || 64;

/** Make an image that the server's message replaces if it cannot be drawn. */
export function picture(url, alt = "") {
  const image = html("img", { src: url, alt, fetchPriority: "low", decoding: "async" });
  image.onerror = async () => {
    const cause = await causeOf(url);
    const withoutFolder = cause.replace(/^[^:]*\//, ""); // a long path would fill a tile
    image.replaceWith(html("p", { className: "error", title: cause }, withoutFolder));
  };
  return image;
}

/** Load an image before it is shown, so that nothing flickers. It throws the server's message. */
export async function preload(url) {
  const image = html("img", { src: url, alt: "", draggable: false });
  await image.decode().catch(async () => {
    throw new Error(await causeOf(url));
  });
  return image;
}

/** Wrap an async function so that one call runs at a time. Of the waiting calls, the last runs. */
export function latestOnly(work) {
  let running = null;
  let waiting = null;
  async function drain() {
    try {
      while (waiting) {
        const values = waiting;
        waiting = null;
        await work(...values);
      }
    } finally {
      running = null;
    }
  }
  return (...values) => {
    waiting = values;
    return (running ??= drain());
  };
}

/** What never changes: the data set's name, classes, layers and drives. */
export const dataset = await ask("dataset");
if (dataset.scores)
  dataset.layers.find(({ name }) => name === "errors").entries = dataset.scores.legend;
