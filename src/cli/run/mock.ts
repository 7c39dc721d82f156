import { once } from "node:events";
import { counted, grouped } from "../../bench/words.ts";
import { type MockStats, startMock } from "../../mock/mock.ts";
import type { MockSettings } from "../../mock/settings.ts";
import { EXIT } from "../exit.ts";
import { interruptible } from "../interrupt.ts";
import { log } from "../log.ts";

function summary({ requests, lateness: { writes, everyWriteMs } }: MockStats): string {
  const served = `Took ${counted(requests, "request")}.`;
  if (!everyWriteMs) return served;
  const [median, p99, max] = [everyWriteMs.p50, everyWriteMs.p99, everyWriteMs.max].map((ms) => grouped(ms, 2));
  return `${served} Its ${counted(writes, "write")} ran late by ${median} ms (median), ${p99} ms (p99), ${max} ms at most.`;
}

/** Serves until Ctrl-C. The address alone goes to stdout, for scripts. */
export async function runMock(settings: MockSettings): Promise<number> {
  const stopped = once(interruptible(), "abort");
  const mock = await startMock(settings);
  console.log(mock.url);
  log.info(`The mock is ready. Try: llmbench stress --url ${mock.url} -c 100`);
  await stopped;
  log.info(summary(mock.stats()));
  await mock.close();
  return EXIT.done;
}
