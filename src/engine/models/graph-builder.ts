import assert from "node:assert";
import {
  type Activation,
  type ActivationFunction,
  type AttentionShape,
  type Axis,
  type CacheLayer,
  type Graph,
  listOperands,
  type Op,
  type Rope,
  sumSizes,
  type TensorLayout,
  type Weight,
} from "./graph.ts";

/** A module's name in the checkpoint, without `.weight`. Several are concatenated, and run as one GEMM. */
type Modules = string | string[];

export interface LinearOptions {
  bias?: boolean | undefined;
  layout?: TensorLayout;
  storedShape?: number[];
}

export interface AttentionOptions {
  rope?: Rope;
  /** How many keys a query sees, its own included. Default: all. */
  window?: number | null | undefined;
  /** Multiplies the scores. Default: 1 / sqrt(head size). */
  scale?: number | undefined;
  /** RMSNorm over each query and key head, before RoPE. */
  qkNorm?: { query: string; key: string; epsilon: number } | undefined;
}

export interface MoeOptions {
  router: string;
  /** In these names, `*` stands for the expert's number. */
  gateUp: Modules;
  down: string;
  /** The tensors that hold all of the experts, if a checkpoint may have those instead. */
  stacked?: { gateUp: string; down: string };
  experts: number;
  topK: number;
  /** Each expert's intermediate size. */
  size: number;
  /** Whether the chosen experts' weights are scaled to sum to 1. */
  renormalize: boolean;
  activation: ActivationFunction;
}

export const unsplit = (size: number): Axis => ({ split: "none", size });

export const newActivation = (axes: Axis[], isResidual = false): Activation => ({
  type: "activation",
  axes,
  isResidual,
});

export function newWeight(role: Weight["role"], modules: Modules, rows: Axis[], columns = unsplit(1)): Weight {
  const tensors = [modules].flat().map((module) => `${module}.${role === "bias" ? "bias" : "weight"}`);
  return { type: "weight", role, rows, columns, tensors, layout: "plain" };
}

export function onlyAxis({ axes }: Activation): Axis {
  assert(axes[0] && axes.length === 1, "a fused QKV projection can only go to attention");
  return axes[0];
}

/**
 * Records what decoders and encoders share. It fuses residual adds into norms, and derives tensor parallelism as Megatron does:
 * QKV and up projections are column-parallel, and a linear over their output is row-parallel, with an all-reduce.
 */
export class LayerBuilder {
  protected readonly matrixRole: Weight["role"] = "linear";
  protected readonly ops: Op[] = [];
  /** Adds that wait for the next norm of their residual stream. */
  protected readonly pendingAdds = new Map<Activation, { delta: Activation; scale: number }>();

  /** residual + scale * delta */
  add(residual: Activation, delta: Activation, { scale = 1 } = {}): Activation {
    assert(residual.isResidual && !this.pendingAdds.has(residual), "an add must follow a norm of its residual");
    this.pendingAdds.set(residual, { delta, scale });
    return residual;
  }

  rmsNorm(x: Activation, module: string, epsilon: number): Activation {
    return this.#norm(x, module, epsilon, undefined);
  }

  layerNorm(x: Activation, module: string, epsilon: number): Activation {
    return this.#norm(x, module, epsilon, newWeight("bias", module, x.axes));
  }

  /** Projects to all query heads, then keys, then values. */
  qkvLinear(x: Activation, modules: Modules, shape: AttentionShape, options: LinearOptions = {}): Activation {
    const { heads, kvHeads, headSize } = shape;
    const queries: Axis = { split: "heads", heads, size: heads * headSize };
    const keys: Axis = { split: "kv-heads", heads: kvHeads, size: kvHeads * headSize };
    return this.project(x, modules, [queries, keys, keys], options);
  }

  /** An MLP's first half: activation(up), or if it is gated, activation(gate) * up. */
  upLinear(
    x: Activation,
    modules: Modules,
    options: LinearOptions & { size: number; activation: ActivationFunction; gated: boolean },
  ): Activation {
    const axis: Axis = { split: "mlp", size: options.size };
    return this.project(x, modules, options.gated ? [axis, axis] : [axis], options);
  }

  /** A projection whose output every rank has whole, such as attention's output or an MLP's second half. */
  linear(x: Activation, module: string, outputs: number, options: LinearOptions = {}): Activation {
    return this.project(x, module, [unsplit(outputs)], options);
  }

  #norm(x: Activation, module: string, epsilon: number, bias: Weight | undefined): Activation {
    const { delta, scale: deltaScale = 1 } = this.pendingAdds.get(x) ?? {};
    this.pendingAdds.delete(x);
    const out = newActivation(x.axes);
    const weight = newWeight("norm", module, x.axes);
    this.ops.push({ kind: "norm", out, in: x, delta, weight, bias, deltaScale, epsilon });
    return out;
  }

  protected project(
    x: Activation,
    modules: Modules,
    rows: Axis[],
    options: LinearOptions & { activation?: ActivationFunction; gated?: boolean },
  ): Activation {
    const { layout = "plain", storedShape, activation = "identity", gated = false } = options;
    const columns = onlyAxis(x);
    const isRowParallel = columns.split !== "none";
    const weight = { ...newWeight(this.matrixRole, modules, rows, columns), layout, gated, storedShape };
    const bias = options.bias
      ? { ...newWeight("bias", modules, rows), layout, firstRankOnly: isRowParallel }
      : undefined;
    const out = newActivation(gated ? rows.slice(1) : rows);
    this.ops.push({ kind: "linear", out, in: x, weight, bias, activation });
    if (isRowParallel) this.ops.push({ kind: "allReduce", buffer: out });
    return out;
  }
}

/** Records a decoder's forward pass. */
export class GraphBuilder extends LayerBuilder {
  #embedding: Weight | undefined;

  /** Starts the residual stream. `positions` is a table of learned position embeddings. */
  embed(
    module: string,
    options: { vocabSize: number; hiddenSize: number; scale?: number; positions?: { module: string; count: number } },
  ): Activation {
    const { vocabSize, hiddenSize, scale = 1, positions } = options;
    const hidden = unsplit(hiddenSize);
    const table = newWeight("vocab", module, [{ split: "vocab", size: vocabSize }], hidden);
    const positionTable = positions && {
      ...newWeight("positions", positions.module, [unsplit(positions.count)], hidden),
      firstRankOnly: true,
    };
    this.#embedding = table;
    const out = newActivation([hidden], true);
    this.ops.push({ kind: "embed", out, table, positionTable, scale }, { kind: "allReduce", buffer: out });
    return out;
  }

  /** Deep stack: adds a plane of the encoder's output to the rows of image tokens. */
  addEncoded(residual: Activation, plane: number): Activation {
    this.ops.push({ kind: "addEncoded", residual, plane });
    return residual;
  }

  /** Applies RoPE, writes the KV cache, and attends causally over it. */
  attention(qkv: Activation, { rope, window = null, scale, qkNorm }: AttentionOptions): Activation {
    const [queries, keys] = qkv.axes;
    assert(queries?.split === "heads" && keys?.split === "kv-heads", "attention takes the output of qkvLinear");
    const headSize = queries.size / queries.heads;
    const cache: CacheLayer = { type: "cache-layer", heads: queries.heads, kvHeads: keys.heads, headSize, window };
    const [queryNorm, keyNorm] = (qkNorm ? [qkNorm.query, qkNorm.key] : []).map((module) =>
      newWeight("norm", module, [unsplit(headSize)]),
    );
    const out = newActivation([queries]);
    this.ops.push(
      { kind: "ropeAndCache", qkv, cache, rope, queryNorm, keyNorm, epsilon: qkNorm?.epsilon ?? 0 },
      { kind: "attention", out, qkv, cache, scale: scale ?? 1 / Math.sqrt(headSize) },
    );
    return out;
  }

  /** Gated MLPs, of which a softmax router picks `topK` for each token. */
  moe(x: Activation, { experts, size, activation, topK, renormalize, stacked, ...modules }: MoeOptions): Activation {
    const hidden = onlyAxis(x);
    const inner: Axis = { split: "mlp", size };
    const router = newWeight("router", modules.router, [unsplit(experts)], hidden);
    const gateUp = {
      ...newWeight("linear", modules.gateUp, [inner, inner], hidden),
      gated: true,
      experts,
      stackedTensor: stacked?.gateUp,
    };
    const down = { ...newWeight("linear", modules.down, [hidden], inner), experts, stackedTensor: stacked?.down };
    const out = newActivation([hidden]);
    this.ops.push(
      { kind: "moe", out, in: x, router, gateUp, down, activation, topK, renormalize },
      { kind: "allReduce", buffer: out },
    );
    return out;
  }

  /** Ends the graph with the LM head and the sampler. */
  lmHead(x: Activation, module: string, { tied, logitScale = 1 }: { tied: boolean; logitScale?: number }): Graph {
    const embedding = this.#embedding;
    assert(embedding && this.pendingAdds.size === 0, "a graph starts with an embedding, and ends with a norm");
    const ownHead = newWeight("vocab", module, embedding.rows, onlyAxis(x));
    this.ops.push({ kind: "sample", in: x, head: tied ? embedding : ownHead, logitScale });
    return {
      ops: selectSampledRows(this.ops),
      vocabSize: sumSizes(embedding.rows),
      hiddenSize: embedding.columns.size,
      tiedHead: tied ? ownHead.tensors[0] : undefined,
    };
  }
}

/** After the last attention, no row affects another or the cache, so the rest runs only on the rows that are sampled. */
function selectSampledRows(ops: Op[]): Op[] {
  const split = ops.findLastIndex(({ kind }) => kind === "attention" || kind === "addEncoded") + 1;
  const [before, after] = [ops.slice(0, split), ops.slice(split)];
  const computed = new Set(listOperands(before, "activation"));
  const live = listOperands(after, "activation").filter((activation) => computed.has(activation));
  return [...before, ...live.map((buffer): Op => ({ kind: "selectSampledRows", buffer })), ...after];
}
