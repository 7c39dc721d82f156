// The engine's thread, but it verifies every draft whatever that costs. So no test depends on measured times.
import { DraftPolicy } from "../../../dist/engine/speculation/draft-policy.js";

let asked = 0;
Object.defineProperties(DraftPolicy.prototype, {
  // Now and then a step has no drafts, and on a GPU overlaps the one before.
  isActive: { get: () => ++asked % 11 < 8 },
  fixedMs: { value: 0 },
  estimateCosts: { value: () => ({ stepMs: 1e3, tokenMs: 1e12, rowMs: 0 }) },
  findTokenLimit: { value: () => Infinity },
  findCatchUpMs: { value: () => Infinity },
});
await import("../../../dist/engine/worker/main.js");
