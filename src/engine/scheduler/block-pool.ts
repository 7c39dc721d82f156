export type { PoolShape } from "../cache/block-pool.ts";
