import { execFileSync } from "node:child_process";

/** Worker threads and the command line run the compiled sources, so they must be current. */
export default function setup() {
  execFileSync("npx", ["tsc", "--noCheck"], { stdio: "inherit" });
}
