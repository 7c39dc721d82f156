import { type Case, note, type Setup } from "../cases.ts";
import { measurePeerCase } from "./cases.ts";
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

export function tryCase(peer: LlamaCpp, work: Case, setup: Setup): Promise<Trial[]> {
  const settings = work.batch === 1 ? SINGLE_SETTINGS : BATCH_SETTINGS;
  return tryAll(work.name, settings, (setting) => measurePeerCase(peer, work, setting, setup));
}

/**
 * A server run takes minutes, so only the best of `earlier` for each cache layout is tried, and then the better of
 * those two with fewer slots.
 */
export async function tryConversations(peer: LlamaCpp, earlier: Trial[], setup: Setup): Promise<Trial[]> {
  const serve = (settings: Setting[]) => tryAll("conversations", settings, (each) => measureServer(peer, each, setup));
  const slots = setup.requests.length;
  const layouts = await serve(
    [false, true].map((unified) => ({
      ...fastest(earlier.filter(({ setting }) => setting.unified === unified)).setting,
      slots,
    })),
  );
  const fewer = await serve([2, 4].map((share) => ({ ...fastest(layouts).setting, slots: Math.ceil(slots / share) })));
  return [...layouts, ...fewer];
}
