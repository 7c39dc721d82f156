import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { packagePath } from "../../paths.ts";
import { type Content, html, Markup } from "./markup.ts";

function source(path: string): Markup {
  return new Markup(readFileSync(path, "utf8"));
}

function fromUplot(name: string): Markup {
  return source(createRequire(import.meta.url).resolve(`uplot/dist/${name}`));
}

export interface Heading {
  /** The command, or the kind of page. */
  kind: string;
  title: string;
  /** What ran, a line each. */
  lines: string[];
}

/** One file that needs nothing else. Its policy lets it load nothing, and run no script but its own. */
export function page({ kind, title, lines }: Heading, body: Content): string {
  const scripts = [
    fromUplot("uPlot.iife.min.js"),
    ...["draw", "scatter"].map((name) => source(packagePath(`dist/bench/html/browser/${name}.js`))),
  ];
  const hashes = scripts.map(({ text }) => `'sha256-${createHash("sha256").update(text).digest("base64")}'`);
  return html`<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src ${hashes.join(" ")}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>${title} - llmbench ${kind}</title>
<style>${fromUplot("uPlot.min.css")}${source(packagePath("src/bench/html/page.css"))}</style>
</head>
<body>
<header><p class="brand">llmbench ${kind}</p><h1>${title}</h1>${lines.map((line) => line && html`<p>${line}</p>`)}</header>
<main>${body}</main>
<script>${scripts[0]}</script>
${scripts.slice(1).map((script) => html`<script type="module">${script}</script>`)}
</body>
</html>
`.text;
}
