// From the arguments and flags of `compare` to the two servers or engines that it measures.
import { parseServerCommand } from "../../bench/run/command-line.ts";
import type { Role } from "../../bench/run/compare.ts";
import type { RunOptions, ServerBenchmarkOptions } from "../../bench/run/options.ts";
import { type SideTarget, serverAt, serverToStart } from "../../bench/run/sides.ts";
import { namesCommand } from "../flags/gate.ts";
import type { KeepFlags } from "../flags/results.ts";
import { type EngineSideFlags, engineOf } from "./compare-engines.ts";

export interface LiveFlags extends KeepFlags, Omit<ServerBenchmarkOptions, "url">, RunOptions, EngineSideFlags {
  candidateModel?: string;
  startTimeout: number;
  /** The model. */
  engine?: string;
}

/** URLs and commands, or with `--engine` builds. An absent build is this one. */
export type SideArguments = Record<Role, string | undefined>;

/** Checks both sides before either is started. `keptPath` says where a server's log goes. */
export function chooseTargets(
  sides: SideArguments,
  flags: LiveFlags,
  keptPath: (name: string) => string,
): Record<Role, SideTarget> {
  function choose(role: Role): SideTarget {
    const ownModel = role === "candidate" ? flags.candidateModel : undefined;
    if (flags.engine !== undefined) return engineOf(role, sides[role], ownModel || flags.engine, flags);
    const side = sides[role] as string;
    const options = { ...flags, model: ownModel || flags.model };
    if (!namesCommand(side)) return serverAt({ ...options, url: side });
    const command = parseServerCommand(side, `the ${role}'s command`);
    return serverToStart(
      command,
      { logPath: keptPath(`${role}.log`), startTimeoutMs: 1000 * flags.startTimeout },
      options,
    );
  }
  return { baseline: choose("baseline"), candidate: choose("candidate") };
}
