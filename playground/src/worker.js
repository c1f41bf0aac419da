// Runs archdsl, off the page's thread. `archdsl/editor/playground.py` has the questions.
import startRuff, { PositionEncoding, Workspace } from "@astral-sh/ruff-wasm-web";
import { environment, home } from "./environment.js";

async function download(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`cannot load ${name}: ${response.status}`);
  return response.arrayBuffer();
}

function install(pyodide, archive) {
  pyodide.unpackArchive(archive, "zip", { extractDir: home });
  pyodide.pyimport("importlib").invalidate_caches();
}

async function start() {
  postMessage({ progress: "Loading Python…" });
  const { loadPyodide } = await import("./pyodide.mjs");
  const [pyodide, checker] = await Promise.all([loadPyodide({ env: environment }), download("checker.zip")]);
  postMessage({ progress: "Starting archdsl…" });
  install(pyodide, checker);
  // archdsl trusts its parser's tables only in folders that no other user could write to.
  for (const folder of ["/", home, `${home}/cache`, `${home}/cache/archdsl`]) pyodide.FS.chmod(folder, 0o755);
  return { pyodide, playground: pyodide.pyimport("archdsl.editor.playground").Playground() };
}

const started = start();
let hasFormulas, ruff;

// What only some questions need is loaded when the first of them comes.
async function prepare(question, pyodide) {
  if (question === "costs" && !hasFormulas) {
    postMessage({ progress: "Loading SymPy…" });
    install(pyodide, await download("formulas.zip"));
    hasFormulas = true;
  }
  if (question === "program" && !ruff) {
    postMessage({ progress: "Loading Ruff…" });
    await startRuff({ module_or_path: await download("ruff_wasm_bg.wasm") });
    ruff = new Workspace({}, PositionEncoding.Utf16);
  }
}

onmessage = async ({ data: request }) => {
  try {
    const { pyodide, playground } = await started;
    await prepare(request.question, pyodide);
    postMessage({ working: true });
    const answer = JSON.parse(playground.answer(JSON.stringify(request)));
    if (request.question === "program" && answer.text) answer.text = ruff.format(answer.text);
    postMessage({ answer });
  } catch (error) {
    postMessage({ failure: String(error.message ?? error).trim().split("\n").pop() });
  }
};
