import { execFile, execFileSync } from "node:child_process";
import { cpSync, existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { promisify } from "node:util";
import { packagePath } from "../../src/paths.ts";
import { tinyModel } from "../support/tiny-model.ts";

const NOBODY = 65534;
/** A compiler launcher, such as ccache, could not write to its folder. */
const OWN_VARIABLES = /^(npm_|LLMBENCH_|CMAKE_|XDG_|NODE_PATH$|INIT_CWD$)/;

/** What a commit of the working tree would hold, so that nothing built or ignored can reach a package. */
function copySources(folder: string): void {
  const listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
  const files = execFileSync("git", listing, { cwd: packagePath(), encoding: "utf8" }).split("\0");
  for (const file of files) if (file && existsSync(packagePath(file))) cpSync(packagePath(file), join(folder, file));
}

/** Someone who is not root, with an empty home, the sources, and a project that holds only a tiny model. */
export class Stranger {
  readonly home = mkdtempSync(join(tmpdir(), "llmbench stranger "));
  readonly sources = join(this.home, "llmbench");
  readonly project = join(this.home, "project");
  readonly bin = join(this.project, "node_modules/.bin/llmbench");
  readonly #ids = process.getuid() === 0 ? { uid: NOBODY, gid: NOBODY } : {};
  readonly #env = {
    ...Object.fromEntries(Object.entries(process.env).filter(([name]) => !OWN_VARIABLES.test(name))),
    HOME: this.home,
    // npm puts the checkout's tools on the path.
    PATH: process.env.PATH.split(delimiter)
      .filter((folder) => !folder.endsWith("node_modules/.bin"))
      .join(delimiter),
    HF_HUB_OFFLINE: "1",
    npm_config_registry: execFileSync("npm", ["config", "get", "registry"], { encoding: "utf8" }).trim(),
    npm_config_audit: "false",
  };

  constructor() {
    copySources(this.sources);
    mkdirSync(this.project);
    writeFileSync(join(this.project, "package.json"), '{ "type": "module" }');
    this.#own(this.home);
    this.copy(tinyModel("llama3"), "model");
  }

  #own(path: string): void {
    if (this.#ids.uid) execFileSync("chown", ["-R", `${NOBODY}:${NOBODY}`, path]);
  }

  /** Copies a file or folder into the project. */
  copy(from: string, name: string): void {
    cpSync(from, join(this.project, name), { recursive: true });
    this.#own(join(this.project, name));
  }

  /** Runs a program in the project. The promise has the `child`, and rejects with its stderr unless it exits with 0. */
  run(program: string, args: string[], env: NodeJS.ProcessEnv = {}) {
    return promisify(execFile)(program, args, { cwd: this.project, env: { ...this.#env, ...env }, ...this.#ids });
  }

  llmbench(line: string) {
    return this.run(this.bin, line.split(" "));
  }

  read(name: string): string {
    return readFileSync(join(this.project, name), "utf8");
  }

  leave(): void {
    rmSync(this.home, { recursive: true, force: true });
  }
}
