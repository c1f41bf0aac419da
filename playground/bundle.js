// The part of build.py that needs Node.js: bundle the page, and pack its Python.
import { readFileSync } from "node:fs";
import { build } from "esbuild";
import { loadPyodide } from "pyodide";
import { environment } from "./src/environment.js";

const [libraries, site] = process.argv.slice(2);

await build({
  entryPoints: ["src/page.js", "src/worker.js", "src/page.css"],
  alias: { "menu.json": `${libraries}/menu.json` },
  external: ["./pyodide.mjs"],
  outdir: site,
  bundle: true,
  format: "esm",
  minify: true,
});

const pyodide = await loadPyodide({ env: environment });
pyodide.mountNodeFS("/libraries", libraries);
pyodide.mountNodeFS("/site", site);
pyodide.runPython(readFileSync("pack.py", "utf8"));
