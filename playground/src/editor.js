import { autocompletion } from "@codemirror/autocomplete";
import { HighlightStyle, StreamLanguage, syntaxHighlighting } from "@codemirror/language";
import { setDiagnostics } from "@codemirror/lint";
import { EditorState, StateEffect, StateField } from "@codemirror/state";
import { Decoration, EditorView, WidgetType, hoverTooltip, lineNumbers } from "@codemirror/view";
import { tags } from "@lezer/highlight";
import { minimalSetup } from "codemirror";
import grammar from "../../editors/vscode/grammar.json";
import { element } from "./dom.js";

// VS Code's scopes, by their start, as CodeMirror's tags.
const TAGS = {
  comment: "comment",
  string: "string",
  "entity.name.tag": "labelName",
  "entity.name": "typeName",
  "keyword.operator": "operator",
  keyword: "keyword",
  constant: "number",
  variable: "number",
};
const rules = grammar.patterns.map(({ name, match }) => ({
  tag: TAGS[Object.keys(TAGS).find((scope) => name.startsWith(scope))],
  pattern: new RegExp(match, "y"),
}));

const language = StreamLanguage.define({
  languageData: { commentTokens: { line: "#" } },
  token(stream) {
    for (const { tag, pattern } of rules) {
      pattern.lastIndex = stream.pos;
      if (pattern.test(stream.string)) {
        stream.pos = pattern.lastIndex;
        return tag;
      }
    }
    stream.next();
    return null;
  },
});
const colours = HighlightStyle.define(Object.values(TAGS).map((tag) => ({ tag: tags[tag], class: tag })));

class Hint extends WidgetType {
  constructor(text) {
    super();
    this.text = text;
  }

  eq(other) {
    return other.text === this.text;
  }

  toDOM() {
    return element("span", { className: "hint", ariaHidden: true }, this.text);
  }
}

const setHints = StateEffect.define();
const hints = StateField.define({
  create: () => Decoration.none,
  update: (shown, { effects, changes }) => effects.find((each) => each.is(setHints))?.value ?? shown.map(changes),
  provide: (field) => EditorView.decorations.from(field),
});

const COMPLETION_TYPES = { argument: "property", block: "class", layer: "class" };

export class Editor {
  #view;
  #extensions;

  // `onPaste` gets text that looks like JSON, in place of the editor.
  constructor(parent, { ask, onEdit, onPaste }) {
    async function complete(context) {
      const word = context.matchBefore(/[\p{L}_][\p{L}\d_]*/u);
      if (context.matchBefore(/#.*/) || !(word || context.explicit)) return null;
      const found = (await ask("completions", context.pos))?.completions ?? [];
      const options = found.map(([label, kind, detail]) => ({
        label,
        type: COMPLETION_TYPES[kind] ?? kind,
        detail: detail.replace(label, ""),
        boost: Number(kind === "argument"),
      }));
      return { from: word?.from ?? context.pos, options, validFor: /^\w*$/ };
    }

    async function explain(_, pos) {
      const text = (await ask("hover", pos))?.text?.replace(/```\n?|`/g, "");
      return text ? { pos, create: () => ({ dom: element("div", { className: "about" }, text) }) } : null;
    }

    function paste({ clipboardData }) {
      const text = clipboardData.getData("text");
      const isJson = /^\s*\{/.test(text);
      if (isJson) onPaste(text);
      return isJson;
    }

    this.#extensions = [
      minimalSetup,
      lineNumbers(),
      language,
      syntaxHighlighting(colours),
      hints,
      autocompletion({ override: [complete] }),
      hoverTooltip(explain),
      EditorView.lineWrapping,
      EditorView.contentAttributes.of({ "aria-label": "The spec" }),
      EditorView.domEventHandlers({ paste }),
      EditorView.updateListener.of((update) => update.docChanged && onEdit()),
    ];
    this.#view = new EditorView({ parent });
  }

  get text() {
    return this.#view.state.doc.toString();
  }

  open(doc) {
    this.#view.setState(EditorState.create({ doc, extensions: this.#extensions }));
  }

  select([anchor, head]) {
    const inside = (at) => Math.min(at, this.#view.state.doc.length);
    this.#view.dispatch({ selection: { anchor: inside(anchor), head: inside(head) }, scrollIntoView: true });
    this.#view.focus();
  }

  edit(edits) {
    this.#view.dispatch({ changes: edits.map(([[from, to], insert]) => ({ from, to, insert })) });
    this.#view.focus();
  }

  showHints(found) {
    const marks = found.map(([at, text]) => Decoration.widget({ widget: new Hint(text), side: 1 }).range(at));
    this.#view.dispatch({ effects: setHints.of(Decoration.set(marks)) });
  }

  showProblems(problems) {
    const end = this.#view.state.doc.length;
    const marks = problems.map(({ range: [from, to], severity, message }) => ({
      from: Math.min(from, end),
      to: Math.min(to, end),
      severity,
      message,
    }));
    this.#view.dispatch(setDiagnostics(this.#view.state, marks));
  }
}
