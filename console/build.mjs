// Builds the console into the directory that snapd embeds. With --check it changes nothing, and fails if that is stale.
import { readFileSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const here = import.meta.dirname;
const { dependencies } = JSON.parse(readFileSync(`${here}/package.json`));
const licences = Object.keys(dependencies).map(
  (name) => `${name}\n\n${readFileSync(`${here}/node_modules/${name}/LICENSE`)}`,
);

const { outputFiles } = await build({
  absWorkingDir: here,
  entryPoints: [
    { in: "src/main.tsx", out: "console" },
    { in: "src/styles/main.css", out: "console" },
    "src/index.html",
    "src/icon.svg",
  ],
  loader: { ".html": "copy", ".svg": "copy" },
  entryNames: "[name]",
  footer: { js: `/*! This file contains:\n\n${licences.join("\n")}*/` },
  legalComments: "none",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2023",
  outdir: "../internal/server/console/dist",
  write: false,
});

for (const { path, contents } of outputFiles) {
  if (!process.argv.includes("--check")) {
    writeFileSync(path, contents);
  } else if (!readFileSync(path).equals(contents)) {
    console.error(`the embedded ${basename(path)} is stale; run \`make console\``);
    process.exitCode = 1;
  }
}
