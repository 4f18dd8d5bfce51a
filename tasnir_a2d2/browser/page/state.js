// The state of the page. All of it is in the address, after the #, so links and Back work.

export const FILTERS = ["scene", "camera", "split", "class", "finding", "where"];

let listener = () => {};

const current = () => new URLSearchParams(location.hash.slice(1));

export const get = (name) => current().get(name);

export const getAll = (name) => current().getAll(name);

/** Return the values that choose and order the frames, as the server takes them. */
export const query = () =>
  Object.fromEntries([...FILTERS, "sort", "order"].map((name) => [name, getAll(name)]));

/** Set values in URL parameters. A list gives several values, and null removes the name. */
export function withValues(parameters, values) {
  for (const [name, value] of Object.entries(values)) {
    parameters.delete(name);
    for (const one of [value ?? []].flat()) parameters.append(name, one);
  }
  return parameters;
}

/** Return the address of the present state with some changes. */
export const link = (changes) => `#${withValues(current(), changes)}`.replaceAll("%2F", "/");

/** Change the state. With `replace`, the change adds no step to the browser's history. */
export function update(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link(changes));
  listener();
}

/** Write a change that is already shown into the address. */
export const record = (changes) => history.replaceState(null, "", link(changes));

/** Return a list with a value added or, if the list has it, removed. */
export const toggled = (values, value) =>
  values.includes(value) ? values.filter((other) => other !== value) : [...values, value];

export function onChange(callback) {
  listener = callback;
  addEventListener("hashchange", callback);
}

/** The changes that lead from any screen to the grid. */
export const GRID = {
  view: null,
  key: null,
  zoom: null,
  only: null,
  drive: null,
  t: null,
  kind: null,
};

export const frameLink = (key) => link({ ...GRID, view: "frame", key });
