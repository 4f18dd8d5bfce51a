// Building elements and formatting values. Strings always become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

/** Make an HTML element. `properties` are set on the object, and empty children are left out. */
export function html(tag, { style, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.style, style);
  return fill(element, ...children);
}

export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, ...children);
}

/** Replace the children of an element. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Show a message in an element, or hide the element if there is none. */
export function say(element, message) {
  element.textContent = message ?? "";
  element.hidden = !message;
}

export const span = (className, ...children) => html("span", { className }, ...children);

export const swatch = (color) =>
  html("i", { className: "swatch", style: { background: `rgb(${color})` } });

export const toggle = (text, isOn, onclick, title = "") =>
  html("button", { type: "button", ariaPressed: String(isOn), onclick, title }, text);

export const option = (value, text = value) => html("option", { value }, text);

/** Make the key of a layer: named colours, or a colour scale between two values. */
export function legend({ entries = [], scale }) {
  const ramp = scale && `linear-gradient(to right, ${scale.colors.map((c) => `rgb(${c})`)})`;
  return [
    entries.map(([name, color]) => span("", swatch(color), name)),
    scale &&
      span(
        "",
        scale.low,
        html("i", { className: "ramp", style: { background: ramp } }),
        scale.high,
      ),
  ];
}

export const count = (value) => value.toLocaleString("en-US");

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Format a measured value with about three significant digits. */
export function number(value) {
  if (value === null || value === undefined) return "–";
  if (typeof value !== "number") return String(value);
  return Math.abs(value) >= 100 ? count(Math.round(value)) : String(Number(value.toPrecision(3)));
}

export const tenths = (value) => (value === null ? "–" : (Math.round(10 * value) / 10).toFixed(1));

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Report where the pointer is across an element, from 0 to 1, while its button is held. */
export function onDrag(element, move, release = () => {}) {
  const share = (event) => {
    const box = element.getBoundingClientRect();
    return clamp((event.clientX - box.left) / box.width, 0, 1);
  };
  element.onpointerdown = (down) => {
    if (down.button) return;
    const start = share(down);
    element.setPointerCapture(down.pointerId);
    element.onpointermove = (event) => move(start, share(event));
    element.onpointerup = (event) => release(start, share(event));
    element.onlostpointercapture = () => (element.onpointermove = element.onpointerup = null);
    move(start, start);
  };
}
