import { Command } from "commander";
import { expect, test } from "vitest";
import { parseSyntheticDataset } from "../../src/bench/datasets/synthetic.ts";
import { adviseOnMistakenFlags } from "../../src/cli/flags/mistaken.ts";
import { PEER_FLAGS } from "../../src/cli/flags/peers.ts";
import { duration } from "../../src/cli/flags/values.ts";
import { addStressCommand } from "../../src/cli/stress.ts";

function stress() {
  const program = new Command().exitOverride();
  addStressCommand(program);
  return program.commands[0];
}

test("the advice for another tool's flag names only flags and datasets that stress takes", () => {
  const own = stress().options.map(({ long }) => long);
  for (const [flag, advice] of Object.entries(PEER_FLAGS)) {
    expect(own, flag).not.toContain(flag);
    expect(own, advice).toEqual(expect.arrayContaining(advice.match(/--[a-z-]+/g)));
    for (const dataset of advice.match(/random:\S+(?=\.$)/) ?? []) parseSyntheticDataset(dataset);
  }
});

test("one message translates every flag of a vllm bench serve command", () => {
  const args = "--base-url http://localhost:8000 --model m --request-rate=4 --random-input-len 512".split(" ");
  const command = stress();
  adviseOnMistakenFlags(command, args);
  expect(() => command.parse(args, { from: "user" })).toThrow(
    "stress has no --base-url. Use --url.\nstress has no --request-rate. Use --rate.\n" +
      "stress has no --random-input-len. Use --dataset random:in=512,out=128.",
  );
});

test("a duration takes units", () => {
  expect(["90", "250ms", "1.1s", "2m", "2 min", "1h30m", "1H"].map(duration("s"))).toEqual([
    90, 0.25, 1.1, 120, 120, 5400, 3600,
  ]);
  expect(["20", "1.1s"].map(duration("ms"))).toEqual([20, 1100]);
  for (const text of ["", "0", "0s", "-1s", "5x", "s", "1m30", "1e999"])
    expect(() => duration("s")(text), text).toThrow("a unit");
});
