// A draft is a spec's text, its chosen net and its fields. The address holds the one that is open.
// Each that was edited is also stored under a key of its own, so opening another replaces nothing.
const PREFIX = "archdsl draft ";
const FIELD = "set.";
// Browsers refuse to change the address many times a second.
const ADDRESS_DELAY_MS = 400;

let addressTimer;
// What this tab last read or wrote under its key.
let seen = null;

export function linkTo({ text, net, fields }) {
  const typed = Object.entries(fields).map(([name, value]) => [FIELD + name, value]);
  const parts = [["spec", text], ["net", net], ...typed].filter(([name, value]) => value || name === "spec");
  return new URL(`#${new URLSearchParams(parts)}`, location.href).href;
}

function linked() {
  const parts = new URLSearchParams(location.hash.slice(1));
  if (!parts.has("spec")) return null;
  const typed = [...parts].filter(([name]) => name.startsWith(FIELD));
  const fields = Object.fromEntries(typed.map(([name, value]) => [name.slice(FIELD.length), value]));
  return { text: parts.get("spec"), net: parts.get("net") ?? "", fields };
}

// The newest first. There are none if the browser forbids storage.
export function stored() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    return keys.map((key) => ({ key, ...JSON.parse(localStorage[key]) })).sort((a, b) => b.time - a.time);
  } catch {
    return [];
  }
}

// The draft of this entry in the browser's history, or else the link's, or else the last one edited.
export function current() {
  clearTimeout(addressTimer);
  const all = stored();
  const own = all.find(({ key }) => key === history.state);
  // Another tab may have the last one open, so an edit here makes a copy.
  return own ?? { draft: linked() ?? all[0]?.draft };
}

// Marks this entry of the history, or a new one, as showing a draft.
export function enter(draft, key, isNew) {
  clearTimeout(addressTimer);
  const state = key ?? `${PREFIX}${Date.now()} ${Math.random()}`;
  history[isNew ? "pushState" : "replaceState"](state, "", linkTo(draft));
  seen = key ? localStorage.getItem(key) : null;
}

export function save(draft) {
  const readdress = () => history.replaceState(history.state, "", linkTo(draft));
  clearTimeout(addressTimer);
  try {
    // If another tab has changed this draft, both versions are kept.
    if (!history.state || localStorage.getItem(history.state) !== seen) enter(draft);
    seen = localStorage[history.state] = JSON.stringify({ draft, time: Date.now() });
    addressTimer = setTimeout(readdress, ADDRESS_DELAY_MS);
  } catch {
    // With storage full or forbidden, the address is the only copy, and must not lose to an older one.
    history.replaceState(null, "", linkTo(draft));
  }
}

export function forget() {
  localStorage.removeItem(history.state);
}
