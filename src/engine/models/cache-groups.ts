// Cuts a model's attention layers into cache groups. As in vLLM, all groups draw equal blocks from one pool, so a group
// whose layers do not fill a block wastes the rest.
import type { CacheLayer } from "./graph.ts";

/** Fewer groups make a step cheaper to schedule, which is worth this much more memory than the tightest cut takes. */
const MAX_PADDING = 1.05;

/**
 * Each group has layers of one shape and one window. The cut is judged by the memory of one context of `sessionLen`,
 * so a longer context favors less padding in the full-attention groups.
 * For example, 10 full and 52 sliding-window
 * layers become 2 + 11 groups of up to 5 at 4,096 tokens, and 1 + 6 groups of up to 10 at 131,072.
 */
export function groupCacheLayers(
  layers: readonly CacheLayer[],
  countTokenBytes: (layer: CacheLayer) => number,
  sessionLen: number,
): CacheLayer[][] {
  const byShape = new Map<string, CacheLayer[]>(layers.map((layer) => [JSON.stringify(layer), []]));
  for (const layer of layers) byShape.get(JSON.stringify(layer))?.push(layer);
  const kinds = [...byShape.values()].map((alike) => {
    const layer = alike[0] as CacheLayer;
    return { alike, bytes: countTokenBytes(layer), tokens: Math.min(layer.window ?? sessionLen, sessionLen) };
  });
  type Kind = (typeof kinds)[number];
  const countGroups = ({ alike, bytes }: Kind, capacity: number) =>
    Math.ceil(alike.length / Math.floor(capacity / bytes));
  const countContextBytes = (capacity: number) =>
    kinds.reduce((sum, kind) => sum + countGroups(kind, capacity) * capacity * kind.tokens, 0);

  // A block's bytes for one token. One that is too small for a layer takes infinite memory.
  const capacities = kinds.flatMap(({ alike, bytes }) => alike.map((_, index) => (index + 1) * bytes));
  const least = Math.min(...capacities.map(countContextBytes));
  const capacity = Math.max(...capacities.filter((each) => countContextBytes(each) <= MAX_PADDING * least));
  return kinds.flatMap((kind) => {
    const length = countGroups(kind, capacity);
    return Array.from({ length }, (_, group) => kind.alike.filter((_layer, index) => index % length === group));
  });
}
