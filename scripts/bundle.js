// Bundles what tsc wrote, for the command line and the engine's threads. Node takes far longer to find and open a
// module than to run it. Nothing is minified, so stack traces keep their names.
import { readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { build } from "rolldown";

const FOLDER = "dist/bundle";
/** CommonJS loads sooner. The other commands can't be that, since some of their dependencies are only ES modules. */
const ENTRIES = {
  "cli.js": "cli/entry.js",
  "generate.cjs": "cli/generate-entry.js",
  "engine-worker.cjs": "engine/worker/main.js",
  "tokenizer-worker.cjs": "engine/text/tokenizer-worker.js",
  "compiler-worker.cjs": "engine/sampling/compiler-worker.js",
  "image-worker.cjs": "engine/media/image-worker.js",
};
/** Other dependencies stay outside. These are on the way to the first token, and `require` cannot load tinyqueue. */
const INLINED = ["commander", "@huggingface/jinja", "@huggingface/tokenizers", "tinyqueue"];
const { dependencies } = JSON.parse(readFileSync("package.json", "utf8"));
const PACKAGES = Object.keys(dependencies).filter((name) => !INLINED.includes(name));

function writeLicenses({ moduleIds }) {
  return INLINED.filter((name) => moduleIds.some((id) => id.includes(join("node_modules", name))))
    .map((name) => `/* This file includes ${name}.\n\n${readFileSync(`node_modules/${name}/LICENSE`, "utf8")}*/`)
    .join("\n");
}

// Each is built alone, since sharing chunks would cut them into more files.
const bundles = await build(
  Object.entries(ENTRIES).map(([file, source]) => {
    const [name, extension] = file.split(".");
    const [format, folder] = extension === "cjs" ? ["cjs", "__dirname"] : ["esm", "import.meta.dirname"];
    return {
      input: `./dist/${source}`,
      platform: "node",
      // A module that nothing is used from is left out, and so are its imports.
      treeshake: { moduleSideEffects: false },
      external: (id) => PACKAGES.some((each) => id === each || id.startsWith(`${each}/`)),
      // `packagePath` finds the root from its own folder, which is one level deeper here.
      transform: { define: { "import.meta.dirname": `(${folder} + "/..")` } },
      output: {
        format,
        strict: true,
        dir: FOLDER,
        entryFileNames: file,
        chunkFileNames: `${name}-[name].${extension}`,
        comments: false,
        postFooter: writeLicenses,
      },
    };
  }),
);

const current = bundles.flatMap(({ output }) => output.map(({ fileName }) => fileName));
for (const name of readdirSync(FOLDER)) if (!current.includes(name)) rmSync(join(FOLDER, name));
