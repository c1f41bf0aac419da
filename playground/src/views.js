// The four tabs. Each has `show`, which fills it, and `saved`, which gives what is copied or downloaded.
import { byId, element } from "./dom.js";

const SUFFIXES = { markdown: "md", csv: "csv", latex: "tex", svg: "svg", tikz: "tex", text: "txt" };
const chosen = (name) => byId(name).value;
const file = (text, format) => ({ text, suffix: SUFFIXES[format] });

export function showTable({ heading, rows, total, notes }) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((text) => element(tag, {}, text)));
  const body = rows.map(({ cells, range }) => {
    const row = line("td", cells);
    if (range) Object.assign(row, { tabIndex: 0 }).dataset.span = range.join(" ");
    return row;
  });
  const parts = [
    element("thead", {}, line("th", heading)),
    element("tbody", {}, ...body),
    element("tfoot", {}, line("th", total)),
  ];
  byId("table").replaceChildren(element("table", {}, ...parts), ...notes.map((text) => element("p", {}, text)));
}

const showText = (id) => (answer) => byId(id).replaceChildren(element("pre", {}, answer.text));

export const views = {
  // The table comes with each check.
  table: {
    request: () => ["table", chosen("table-format")],
    saved: (answer) => file(answer.text, chosen("table-format")),
  },
  picture: {
    request: () => ["picture", ...chosen("picture-style").split(" ")],
    // archdsl's template has escaped every text in it.
    show: (answer) => (byId("picture").innerHTML = answer.shown),
    saved: (answer) => file(answer[chosen("picture-format")], chosen("picture-format")),
  },
  program: {
    request: () => ["program"],
    show: showText("program"),
    saved: (answer) => ({ text: answer.text, suffix: "py" }),
  },
  costs: {
    request: () => ["costs", chosen("costs-input")],
    show: showText("costs"),
    saved: (answer) => file(answer[chosen("costs-format")], chosen("costs-format")),
  },
};
