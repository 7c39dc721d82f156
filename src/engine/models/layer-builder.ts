import assert from "node:assert";
import type {
  Activation,
  ActivationFunction,
  AttentionShape,
  Axis,
  Op,
  TensorLayout,
  TensorRows,
  Weight,
} from "./graph.ts";

/** A module's name in the checkpoint, without `.weight`. Several are concatenated, and run as one GEMM. */
export type Modules = string | string[];

export interface LinearOptions {
  bias?: boolean | undefined;
  layout?: TensorLayout;
  storedShape?: number[];
  tensorRows?: TensorRows[] | undefined;
  /** The names are those of tensors, with no `.weight` to add. */
  bareNames?: boolean;
  activation?: ActivationFunction;
}

interface ProjectOptions extends LinearOptions {
  gated?: boolean;
  /** Leaves out a row-parallel linear's all-reduce, for an output that is added to another before that one's. */
  partial?: boolean;
}

export interface NormOptions {
  /** Is added to the weight: 1 for weights that are stored less one. */
  offset?: number | undefined;
  /** Multiplies the output. */
  scale?: number;
  /** Each run of this many columns is normalized by itself, with the same weight. */
  groupSize?: number;
  /** The name is that of a tensor, with no `.weight` to add. */
  bareName?: boolean;
}

/** Tensors that hold one number each, with the shape []. */
export interface Bounds {
  min: string;
  max: string;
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

export const splitHeads = (heads: number, headSize: number): Axis => ({
  split: "heads",
  heads,
  size: heads * headSize,
});

/** A vector from a tensor that is not a module's `weight` or `bias`. */
export function newVector(role: "norm" | "bias", tensor: string, rows: Axis[], more: Partial<Weight> = {}): Weight {
  return { ...newWeight(role, [], rows), tensors: [tensor], ...more };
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

  /** x += scale * delta. Only a residual that is normalized next takes a scale. */
  add(x: Activation, delta: Activation, { scale = 1 } = {}): Activation {
    this.flushAdd(x);
    this.pendingAdds.set(x, { delta, scale });
    return x.isResidual ? x : this.flushAdd(x);
  }

  /** residual = (residual + delta) * the one number in the tensor `scalar`. */
  addThenScale(residual: Activation, delta: Activation, scalar: string): Activation {
    const scale = newVector("norm", scalar, [unsplit(1)], { isBuffer: true });
    this.ops.push({ kind: "add", residual: this.flushAdd(residual), delta, gain: undefined, scale });
    return residual;
  }

  /** x *= activation(gate), from the gate's columns that follow the axes `after`. A gate of one column serves for all. */
  gate(x: Activation, gate: Activation, activation: ActivationFunction, after: Axis[] = []): Activation {
    this.ops.push({ kind: "gate", buffer: this.flushAdd(x), gate: this.flushAdd(gate), after, activation });
    return x;
  }

  /** A copy of the parts, end to end, each clamped if it has bounds. */
  concat(parts: { x: Activation; bounds?: Bounds | undefined }[]): Activation {
    const out = newActivation(parts.flatMap(({ x }) => x.axes));
    for (const [index, { x, bounds }] of parts.entries()) {
      const [min, max] = (bounds ? [bounds.min, bounds.max] : []).map((tensor) =>
        newVector("bias", tensor, [unsplit(1)], { storedShape: [], isBuffer: true }),
      );
      const after = parts.slice(0, index).flatMap((part) => part.x.axes);
      this.ops.push({ kind: "copy", out, in: this.flushAdd(x), after, min, max });
    }
    return out;
  }

  /** A clamped copy. */
  clamp(x: Activation, bounds: Bounds): Activation {
    return this.concat([{ x, bounds }]);
  }

  /** Without a module, it has no weight. */
  rmsNorm(x: Activation, module: string | undefined, epsilon: number, options: NormOptions = {}): Activation {
    return this.#norm(x, module, epsilon, undefined, options);
  }

  layerNorm(x: Activation, module: string, epsilon: number): Activation {
    return this.#norm(x, module, epsilon, newWeight("bias", module, x.axes), {});
  }

  /**
   * Projects to all query heads, then keys, then values, or only to the `projections` named. With `outputGate`, the
   * first of three modules gives each head's query and then a gate, which `attention` applies.
   */
  qkvLinear(
    x: Activation,
    modules: Modules,
    { heads, kvHeads, headSize }: AttentionShape,
    {
      projections = "qkv",
      outputGate,
      ...options
    }: LinearOptions & { projections?: "qkv" | "qk" | "q"; outputGate?: boolean } = {},
  ): Activation {
    const queries = splitHeads(heads, headSize);
    const keys: Axis = { split: "kv-heads", heads: kvHeads, size: kvHeads * headSize };
    if (!outputGate) return this.project(x, modules, [queries, keys, keys].slice(0, projections.length), options);
    const tensorRows = [{ axes: [0, 3], groups: heads }, { axes: [1] }, { axes: [2] }];
    return this.project(x, modules, [queries, keys, keys, queries], { ...options, tensorRows });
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

  #norm(
    x: Activation,
    module: string | undefined,
    epsilon: number,
    bias: Weight | undefined,
    options: NormOptions,
  ): Activation {
    const { offset: weightOffset = 0, scale = 1, groupSize = 0, bareName } = options;
    const { delta, scale: deltaScale = 1 } = this.pendingAdds.get(x) ?? {};
    this.pendingAdds.delete(x);
    const out = newActivation(x.axes);
    const rows = groupSize ? [unsplit(groupSize)] : x.axes;
    const weight = module === undefined ? undefined : newVector("norm", bareName ? module : `${module}.weight`, rows);
    this.ops.push({
      kind: "norm",
      out,
      in: x,
      delta,
      weight,
      bias,
      deltaScale,
      epsilon,
      weightOffset,
      scale,
      groupSize,
    });
    return out;
  }

  /** Emits the pending add of `x` as an op of its own, because something other than a norm is about to read `x`. */
  protected flushAdd(x: Activation): Activation {
    const pending = this.pendingAdds.get(x);
    if (!pending) return x;
    assert(pending.scale === 1, "a scaled add must be followed by a norm");
    this.pendingAdds.delete(x);
    this.ops.push({ kind: "add", residual: x, delta: pending.delta, gain: undefined, scale: undefined });
    return x;
  }

  protected project(x: Activation, modules: Modules, rows: Axis[], options: ProjectOptions): Activation {
    const { layout = "plain", storedShape, tensorRows, activation = "identity", gated = false } = options;
    const columns = onlyAxis(x);
    const isRowParallel = columns.split !== "none";
    const weight = { ...newWeight(this.matrixRole, modules, rows, columns), layout, gated, storedShape, tensorRows };
    if (options.bareNames) weight.tensors = [modules].flat();
    const bias = options.bias
      ? { ...newWeight("bias", modules, rows), layout, tensorRows, firstRankOnly: isRowParallel }
      : undefined;
    // A GPU's GEMM cannot read a residual, which is f32.
    const input = x.isResidual ? this.concat([{ x }]) : x;
    const out = newActivation(gated ? rows.slice(1) : rows);
    this.ops.push({ kind: "linear", out, in: input, weight, bias, activation });
    if (isRowParallel && !options.partial) this.ops.push({ kind: "allReduce", buffer: out });
    return out;
  }
}
