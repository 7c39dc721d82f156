import assert from "node:assert";
import type { Activation, AttentionShape, EncoderOp, Op, Rope, Weight } from "./graph.ts";
import { LayerBuilder, type LinearOptions, newActivation, newWeight, onlyAxis, unsplit } from "./graph-builder.ts";

/** Turns a channel's 8-bit value into the model's input. */
export type Normalization = Pick<Extract<EncoderOp, { kind: "patches" }>, "scale" | "shift">;

/** A parameter that is not a module's `weight` or `bias`, or that has another shape than a matrix or a vector. */
interface Parameter {
  tensor: string;
  shape: number[];
}

export interface PatchOptions {
  hiddenSize: number;
  patchSize: number;
  normalization: Normalization;
  bias: boolean;
  /** For a 3-D convolution, how often a still image is repeated in time. */
  frames?: number;
  classToken?: Parameter;
  positions?: Parameter | undefined;
}

export interface EncoderAttentionOptions {
  headSize: number;
  rope?: Rope | undefined;
  windowed?: boolean | undefined;
  /** RMSNorm over all heads together. It takes the output of `wholeQkvLinear`. */
  qkNorm?: { query: string; key: string; epsilon: number } | undefined;
}

function newVector(role: "norm" | "bias", { tensor, shape }: Parameter, size: number): Weight {
  return { ...newWeight(role, [], [unsplit(size)]), tensors: [tensor], storedShape: shape };
}

function newTable({ tensor, shape }: Parameter, size: number): Weight {
  const rows = [unsplit(shape.at(-2) as number)];
  return { ...newWeight("encoder", [], rows, unsplit(size)), tensors: [tensor], storedShape: shape };
}

/** Records a vision encoder's forward pass, from pixels to rows of the encoder cache. */
export class EncoderBuilder extends LayerBuilder {
  protected override readonly matrixRole = "encoder";

  /** Starts the residual stream. `module` is a convolution whose stride is its kernel, so it runs as a linear. */
  embedPatches(module: string, options: PatchOptions): Activation {
    const { hiddenSize, patchSize, frames, bias, classToken, positions } = options;
    const patches = newActivation([unsplit(3 * (frames ?? 1) * patchSize ** 2)]);
    this.ops.push({ kind: "patches", out: patches, patchSize, frames: frames ?? 1, ...options.normalization });
    const storedShape = [hiddenSize, 3, ...(frames ? [frames] : []), patchSize, patchSize];
    const projected = this.linear(patches, module, hiddenSize, { bias, storedShape });
    const out = newActivation(projected.axes, true);
    this.ops.push({
      kind: "embedPatches",
      out,
      in: projected,
      classToken: classToken && newVector("bias", classToken, hiddenSize),
      positionTable: positions && newTable(positions, hiddenSize),
    });
    return out;
  }

  /** A LayerNorm whose output is the residual stream from here on. */
  normResidual(x: Activation, module: string, epsilon: number): Activation {
    return Object.assign(this.layerNorm(x, module, epsilon), { isResidual: true });
  }

  /** LayerScale: residual + gain * delta, where the tensor `gain` is a vector. */
  addScaled(residual: Activation, delta: Activation, gain: string): Activation {
    const { size } = onlyAxis(residual);
    this.ops.push({ kind: "add", residual, delta, gain: newVector("norm", { tensor: gain, shape: [size] }, size) });
    return residual;
  }

  /** As `qkvLinear`, but every rank computes all of the heads. */
  wholeQkvLinear(x: Activation, modules: string[], shape: AttentionShape, options: LinearOptions): Activation {
    const axis = unsplit(shape.heads * shape.headSize);
    return this.project(x, modules, [axis, axis, axis], options);
  }

  /** Bidirectional, and with no cache. */
  attention(qkv: Activation, { headSize, rope, windowed = false, qkNorm }: EncoderAttentionOptions): Activation {
    const queries = qkv.axes.slice(0, 1);
    const [queryNorm, keyNorm] = (qkNorm ? [qkNorm.query, qkNorm.key] : []).map((module) =>
      newWeight("norm", module, queries),
    );
    if (rope || qkNorm) {
      this.ops.push({ kind: "encoderRope", qkv, headSize, rope, queryNorm, keyNorm, epsilon: qkNorm?.epsilon ?? 0 });
    }
    const out = newActivation(queries);
    this.ops.push({ kind: "encoderAttention", out, qkv, headSize, windowed, scale: 1 / Math.sqrt(headSize) });
    return out;
  }

  /** Pixel shuffle: joins each square of `side` by `side` patches into one row. From here, a row is a token. */
  merge(x: Activation, side: number): Activation {
    const pending = this.pendingAdds.get(x);
    this.pendingAdds.delete(x);
    if (pending) this.ops.push({ kind: "add", residual: x, delta: pending.delta, gain: undefined });
    const out = newActivation([unsplit(onlyAxis(x).size * side ** 2)]);
    this.ops.push({ kind: "merge", out, in: x });
    return out;
  }

  /** Keeps `x` for the decoder's `addEncoded`. */
  storeDeepStack(x: Activation, plane: number): void {
    this.ops.push({ kind: "storeEncoded", in: x, plane });
  }

  /** Ends the encoder. `x` replaces the embeddings of the placeholder tokens. */
  output(x: Activation): Op[] {
    assert(this.pendingAdds.size === 0, "an add must be followed by a norm or a merge");
    return [...this.ops, { kind: "storeEncoded", in: x, plane: 0 }];
  }
}
