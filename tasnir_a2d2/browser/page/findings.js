// The findings of a `check` report.

import { ask, dataset } from "./api.js";
import { byId, count, fill, html, span, toggle } from "./dom.js";
import * as state from "./state.js";

export const keys = { Escape: () => state.update(state.GRID) };

/** Make the entry of one finding. `subject` names its frame or file. */
export function finding({ severity, kind, message }, subject) {
  return html(
    "div",
    { className: "finding" },
    span(`badge ${severity}`, `${severity}: ${kind}`),
    subject,
    html("p", {}, message),
  );
}

export async function show() {
  const chosen = state.get("kind");
  const { kinds, findings, total } = await ask("findings", { kind: chosen });
  const choose = (kind) => () => state.update({ kind });
  const subject = ({ key, is_frame }) =>
    is_frame ? html("a", { href: state.frameLink(key) }, key) : span("", key);
  fill(
    byId("findings-view"),
    html(
      "div",
      { className: "bar" },
      html("strong", {}, dataset.report),
      span("spacer"),
      kinds.length > 1 &&
        html(
          "div",
          { className: "switches" },
          toggle("All", !chosen, choose(null)),
          kinds.map(([kind, number]) =>
            toggle(`${kind} ${count(number)}`, kind === chosen, choose(kind)),
          ),
        ),
    ),
    html(
      "div",
      { id: "findings" },
      findings.map((one) => finding(one, subject(one))),
      !total && html("p", { className: "note" }, "The check found nothing."),
      total > findings.length &&
        html(
          "p",
          { className: "note" },
          `These are the first ${count(findings.length)} of ${count(total)}. The grid's filter finds all frames.`,
        ),
    ),
  );
}
