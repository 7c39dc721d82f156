import assert from "node:assert";
import type { Activation, AttentionShape, EncoderOp, Op, Rope, Weight } from "./graph.ts";
import {
  LayerBuilder,
  type LinearOptions,
  newActivation,
  newVector,
  newWeight,
  onlyAxis,
  unsplit,
} from "./layer-builder.ts";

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
  /** The module is a linear over a patch by y, x and channel, and not a convolution. */
  channelsLast?: boolean;
  /** The modules of LayerNorms on both sides of that. */
  norms?: { before: string; after: string; epsilon: number };
  classToken?: Parameter;
  positions?: Parameter | undefined;
}

export interface EncoderAttentionOptions {
  headSize: number;
  rope?: Rope | undefined;
  windowed?: boolean | undefined;
  /** Multiplies the scores. Default: 1 / sqrt(head size). */
  scale?: number;
  /** RMSNorm over each head, or by default over all heads together, which takes the output of `wholeQkvLinear`. */
  qkNorm?: { query: string; key: string; epsilon: number; eachHead?: boolean } | undefined;
  /** An RMSNorm with no weight over each value head. It takes `qkNorm`'s epsilon. */
  valueNorm?: boolean;
}

function newTable({ tensor, shape }: Parameter, size: number): Weight {
  const rows = [unsplit(shape.slice(0, -1).reduce((product, count) => product * count))];
  return { ...newWeight("encoder", [], rows, unsplit(size)), tensors: [tensor], storedShape: shape };
}

/** Records a vision encoder's forward pass, from pixels to rows of the encoder cache. */
export class EncoderBuilder extends LayerBuilder {
  protected override readonly matrixRole = "encoder";

  /** Starts the residual stream. `module` is a convolution whose stride is its kernel, so it runs as a linear. */
  embedPatches(module: string, options: PatchOptions): Activation {
    const { hiddenSize, patchSize, frames, bias, channelsLast = false, classToken, positions, norms } = options;
    const patches = newActivation([unsplit(3 * (frames ?? 1) * patchSize ** 2)]);
    this.ops.push({
      kind: "patches",
      out: patches,
      patchSize,
      frames: frames ?? 1,
      channelsLast,
      ...options.normalization,
    });
    const storedShape = [hiddenSize, 3, ...(frames ? [frames] : []), patchSize, patchSize];
    const input = norms ? this.layerNorm(patches, norms.before, norms.epsilon) : patches;
    let projected = this.linear(input, module, hiddenSize, channelsLast ? { bias } : { bias, storedShape });
    if (norms) projected = this.layerNorm(projected, norms.after, norms.epsilon);
    const out = newActivation(projected.axes, true);
    this.ops.push({
      kind: "embedPatches",
      out,
      in: projected,
      classToken: classToken && newVector("bias", classToken.tensor, out.axes, { storedShape: classToken.shape }),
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
    this.ops.push({ kind: "add", residual, delta, gain: newVector("norm", gain, residual.axes), scale: undefined });
    return residual;
  }

  /** As `qkvLinear`, but every rank computes all of the heads. */
  wholeQkvLinear(x: Activation, modules: string[], shape: AttentionShape, options: LinearOptions): Activation {
    const axis = unsplit(shape.heads * shape.headSize);
    return this.project(x, modules, [axis, axis, axis], options);
  }

  /** Bidirectional, and with no cache. */
  attention(qkv: Activation, options: EncoderAttentionOptions): Activation {
    const { headSize, rope, windowed = false, scale = 1 / Math.sqrt(headSize), qkNorm, valueNorm = false } = options;
    const queries = qkv.axes.slice(0, 1);
    const [queryNorm, keyNorm] = (qkNorm ? [qkNorm.query, qkNorm.key] : []).map((module) =>
      newWeight("norm", module, qkNorm?.eachHead ? [unsplit(headSize)] : queries),
    );
    if (rope || qkNorm) {
      this.ops.push({
        kind: "encoderRope",
        qkv,
        headSize,
        rope,
        queryNorm,
        keyNorm,
        epsilon: qkNorm?.epsilon ?? 0,
        valueNorm,
      });
    }
    const out = newActivation(queries);
    this.ops.push({ kind: "encoderAttention", out, qkv, headSize, windowed, scale });
    return out;
  }

  /** Pixel shuffle: joins each square of `side` by `side` patches into one row. From here, a row is a token. */
  merge(x: Activation, side: number): Activation {
    const out = newActivation([unsplit(onlyAxis(x).size * side ** 2)]);
    this.ops.push({
      kind: "merge",
      out,
      in: this.flushAdd(x),
      pooledRows: 0,
      shift: undefined,
      gain: undefined,
      scale: 1,
    });
    return out;
  }

  /** As `merge`, but a row is (scale * the square's mean - shift) * gain. Those two are tensors, kept as buffers. */
  pool(
    x: Activation,
    side: number,
    { scale = 1, ...tensors }: { scale?: number; shift?: string; gain?: string } = {},
  ): Activation {
    const newBuffer = (role: "norm" | "bias", tensor: string | undefined) =>
      tensor === undefined ? undefined : newVector(role, tensor, x.axes, { isBuffer: true });
    const [shift, gain] = [newBuffer("bias", tensors.shift), newBuffer("norm", tensors.gain)];
    const out = newActivation(x.axes);
    this.ops.push({ kind: "merge", out, in: this.flushAdd(x), pooledRows: side ** 2, shift, gain, scale });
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
