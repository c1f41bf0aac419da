import menu from "menu.json";
import { Checker } from "./checker.js";
import { byId, copy, download, element } from "./dom.js";
import * as drafts from "./drafts.js";
import { Editor } from "./editor.js";
import { showTable, views } from "./views.js";

const INPUT = "<input>";
const PAUSE_MS = 250;

// Replaced at each change, so an answer about any other is known to be out of date.
let draft;
let netName = "";
let tab = "table";
let pause;

const checker = new Checker((text) => {
  byId("progress").hidden = !text;
  byId("progress-text").textContent = text;
});
const editor = new Editor(byId("editor"), {
  ask,
  onEdit: () => change({ text: editor.text }),
  onPaste: (config) => openAnswer("from_config", config),
});

async function ask(question, ...args) {
  const asked = draft;
  const answer = await checker.ask(question, asked, ...args);
  return asked === draft ? answer : null;
}

function change(part) {
  draft = { ...draft, ...part };
  drafts.save(draft);
  byId("forget").hidden = false;
  check();
}

function open({ draft: opened, key }, isNew) {
  editor.open(opened?.text ?? Object.values(menu.lessons)[0]);
  draft = { net: "", fields: {}, ...opened, text: editor.text };
  drafts.enter(draft, key, isNew);
  byId("forget").hidden = !key;
  byId("fields").replaceChildren();
  check();
}

async function openAnswer(question, given, net = "") {
  const answer = await checker.ask(question, draft, given);
  if (answer?.refusal) showProblems([], answer.refusal);
  else if (answer) open({ draft: { text: answer.text, net } }, true);
}

async function check() {
  clearTimeout(pause);
  // Their edits are for the text as it was.
  for (const fix of document.querySelectorAll(".fix")) fix.disabled = true;
  const answer = await ask("check");
  if (!answer) return;
  const { table, problems = [], hints = [], refusal } = answer;
  if (answer.fields) showFields(answer);
  editor.showHints(hints);
  showProblems(problems, refusal);
  if (table) showTable(table);
  byId("table").classList.toggle("stale", !table);
  byId("summary").textContent = table?.summary ?? "No totals until the errors are fixed";
  if (refusal) return byId(tab).classList.add("stale");
  // These take longer, so they wait for a pause in typing.
  pause = setTimeout(async () => {
    const found = problems.some(({ severity }) => severity === "error") && (await ask("fixes"));
    if (found?.problems) showProblems(found.problems);
    fillTab();
  }, PAUSE_MS);
}

function showFields({ nets, net, fields }) {
  netName = net;
  byId("net").replaceChildren(...nets.map((name) => new Option(name, name, false, name === net)));
  byId("net-label").hidden = nets.length < 2;
  // A field is kept while its name stays, so that typing in it is not interrupted.
  const inputs = () => [...byId("fields").querySelectorAll("input")];
  const names = Object.keys(fields);
  if (String(inputs().map((input) => input.dataset.name)) !== String(names)) {
    byId("fields").replaceChildren(...names.map(field));
  }
  for (const input of inputs()) input.placeholder = fields[input.dataset.name];
}

function field(name) {
  const input = element("input", {
    value: Object.hasOwn(draft.fields, name) ? draft.fields[name] : "",
    spellcheck: false,
    autocapitalize: "off",
    oninput: () => change({ fields: { ...draft.fields, [name]: input.value } }),
  });
  input.dataset.name = name;
  return element("label", {}, name === INPUT ? "input" : name, input);
}

function showProblems(problems, refusal) {
  editor.showProblems(problems);
  const items = problems.map(({ range, severity, message, fixes }) => {
    const text = element("button", { className: "message", onclick: () => editor.select(range) }, message);
    const buttons = fixes.map(({ name, edits }) =>
      element("button", { className: "fix", onclick: () => editor.edit(edits) }, `Fix: ${name}`),
    );
    return element("li", { className: severity }, text, ...buttons);
  });
  if (refusal) items.push(element("li", { className: "error" }, refusal));
  byId("problems").replaceChildren(...items);
}

async function fillTab() {
  const [view, place] = [views[tab], byId(tab)];
  if (!view.show) return;
  place.classList.add("stale");
  const answer = await ask(...view.request());
  if (!answer) return;
  if (answer.refusal) place.replaceChildren(element("pre", { className: "refusal" }, answer.refusal));
  else view.show(answer);
  place.classList.remove("stale");
}

function choose(name) {
  tab = name;
  for (const each of Object.keys(views)) {
    Object.assign(byId(`${each}-tab`), { ariaSelected: each === name, tabIndex: each === name ? 0 : -1 });
    byId(each).hidden = byId(`${each}-options`).hidden = each !== name;
  }
  fillTab();
}

async function saved() {
  const view = views[tab];
  const [question, ...args] = view.request();
  const answer = await checker.ask(question, draft, ...args);
  if (!answer || answer.refusal) throw new Error(answer?.refusal);
  return view.saved(answer);
}

// Each option's value is its place among the actions.
let actions = [];

function fillMenu() {
  actions = [];
  const option = (label, action) => new Option(label, actions.push(action) - 1);
  const group = (label, options) => (options.length ? [element("optgroup", { label }, ...options)] : []);
  const title = ({ draft: { text, net }, time }) =>
    `${new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "short" })}  ${net || text.slice(0, 30)}`;
  const lessons = Object.entries(menu.lessons);
  byId("menu").replaceChildren(
    new Option("Open…", ""),
    ...group("Lessons", lessons.map(([name, text]) => option(name, () => open({ draft: { text } }, true)))),
    ...group("Your drafts", drafts.stored().map((each) => option(title(each), () => open(each, true)))),
    ...group("Bundled nets", menu.nets.map((net) => option(net, () => openAnswer("bundled", net, net)))),
  );
}

function selectSpan({ target }) {
  const span = target.closest(":not(.stale *)[data-span]")?.dataset.span;
  if (span) editor.select(span.split(" ").map(Number));
}

Object.assign(byId("menu"), {
  onfocus: fillMenu,
  onchange: ({ target }) => actions[target.value]?.(),
});
byId("net").onchange = ({ target }) => change({ net: target.value });
byId("share").onclick = ({ target }) => copy(drafts.linkTo(draft), target);
byId("save").onclick = () => download(draft.text, `${netName || "net"}.arch`);
byId("forget").onclick = () => {
  drafts.forget();
  byId("forget").hidden = true;
};
byId("copy").onclick = ({ target }) => copy(saved().then(({ text }) => text), target);
byId("download").onclick = () =>
  saved().then(
    ({ text, suffix }) => download(text, `${netName}.${suffix}`),
    () => byId("problems").scrollIntoView(),
  );
byId("picture-style").onchange = byId("costs-input").onchange = fillTab;
byId("results").onclick = selectSpan;
byId("results").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  selectSpan(event);
};
Object.keys(views).forEach((name, at, names) => {
  byId(`${name}-tab`).onclick = () => choose(name);
  byId(`${name}-tab`).onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return;
    choose(names.at((at + step) % names.length));
    byId(`${tab}-tab`).focus();
  };
});
addEventListener("popstate", () => open(drafts.current()));

open(drafts.current());
choose(tab);
fillMenu();
