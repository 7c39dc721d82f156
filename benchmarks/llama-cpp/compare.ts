import { CASES, note, type Setup } from "../cases.ts";
import { measureCase } from "./cases.ts";
import type { LlamaCpp } from "./install.ts";
import { measureServer } from "./server.ts";
import { BATCH_SETTINGS, describeSetting, fastest, type Setting, SINGLE_SETTINGS, type Trial } from "./settings.ts";

async function tryAll(
  name: string,
  settings: Setting[],
  measure: (setting: Setting) => number | Promise<number>,
): Promise<Trial[]> {
  const trials: Trial[] = [];
  for (const setting of settings) {
    const tokensPerS = await measure(setting);
    note(`llama.cpp: ${name}: ${tokensPerS.toFixed(1)} tokens/s with ${describeSetting(setting)}`);
    trials.push({ setting, tokensPerS });
  }
  return trials;
}

/** llama.cpp's best setting for each case, then for the conversations. */
export async function measureLlamaCpp(peer: LlamaCpp, setup: Setup): Promise<Trial[]> {
  const cases: Trial[][] = [];
  for (const work of CASES) {
    const settings = work.batch === 1 ? SINGLE_SETTINGS : BATCH_SETTINGS;
    cases.push(await tryAll(work.name, settings, (setting) => measureCase(peer, work, setting, setup)));
  }

  // A server run takes minutes, so only the best batched setting of each cache layout goes on, and then the better
  // of those two with fewer slots.
  const serve = (settings: Setting[]) => tryAll("conversations", settings, (each) => measureServer(peer, each, setup));
  const slots = setup.requests.length;
  const layouts = await serve(
    [false, true].map((unified) => ({
      ...fastest(cases.flat().filter(({ setting }) => setting.unified === unified)).setting,
      slots,
    })),
  );
  const fewer = await serve([2, 4].map((share) => ({ ...fastest(layouts).setting, slots: Math.ceil(slots / share) })));
  return [...cases, [...layouts, ...fewer]].map(fastest);
}
