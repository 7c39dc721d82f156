import { pathToFileURL } from "node:url";
import { onTestFinished, test } from "vitest";
import { Stranger } from "./stranger.ts";
import { expectThroughput, expectTypedImport } from "./uses.ts";

test("installed from a git URL, throughput runs and the library imports, with types", async () => {
  const stranger = new Stranger();
  onTestFinished(() => stranger.leave());
  const git = (line: string) => stranger.run("git", ["-C", stranger.sources, ...line.split(" ")]);
  await git("init");
  await git("add --all");
  await git("-c user.name=Stranger -c user.email=stranger@example.com commit --quiet --message Release");
  await stranger.run("npm", ["install", `git+${pathToFileURL(stranger.sources)}`]);
  await expectThroughput(stranger, "run");
  await expectTypedImport(stranger);
});
