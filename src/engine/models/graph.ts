// A model as plain data: a list of ops over weights and activations. It describes the whole model, whatever its
// formats and however it is sharded. native/include/llmbench.h says what each op computes.

/** One dimension of a weight or an activation, and how tensor parallelism splits it among ranks. */
export type Axis =
  | { split: "none" | "mlp" | "vocab"; size: number }
  /** With more ranks than KV heads, each KV head is replicated. */
  | { split: "heads" | "kv-heads"; size: number; heads: number };

/** The output of an op. It has a row for each token, and its columns are these axes, end to end. */
export interface Activation {
  type: "activation";
  axes: Axis[];
  /** The residual stream, which a GPU keeps in f32. */
  isResidual: boolean;
}

/** `transposed` is [inputs, outputs], as in GPT-2's Conv1D. `grouped-qkv` is each KV head's queries, key and value. */
export type TensorLayout = "plain" | "transposed" | "grouped-qkv";

/** A matrix is [outputs, inputs], and a vector has one column. */
export interface Weight {
  type: "weight";
  /** Decides the formats that it may take. Only `linear` weights are 4-bit, and an encoder's matrices stay floats. */
  role: "linear" | "vocab" | "positions" | "router" | "encoder" | "norm" | "bias";
  /** Concatenated, as Q, K and V are. */
  rows: Axis[];
  columns: Axis;
  /** Its rows are the gate's, then up's. */
  gated?: boolean;
  /** A stack of this many matrices. In the tensors' names, `*` stands for the expert's number. */
  experts?: number;
  /** It is added before an all-reduce, so only one rank may apply it. */
  firstRankOnly?: boolean;
  /** The checkpoint's tensors: one for each row axis, or one for them all. */
  tensors: string[];
  layout: TensorLayout;
  /** If its one tensor has more dimensions, as a convolution's has. */
  storedShape?: number[] | undefined;
  /** The name under which a checkpoint may hold all of its experts in one tensor. */
  stackedTensor?: string | undefined;
}

/** Dynamic NTK scaling: RoPE's base grows with a sequence, once that is longer than `from`. */
export interface DynamicRope {
  factor: number;
  from: number;
  rotaryDims: number;
}

export interface Rope {
  type: "rope";
  /** Radians per position, for each pair of rotated dimensions. */
  frequencies: number[];
  /** Multiplies both cosine and sine. */
  scale: number;
  maxPositions: number;
  /** Which of a row's positions each pair takes: of three for M-RoPE, or of two in an encoder. Default: the first. */
  axes?: number[];
  /** LongRoPE: a sequence longer than `after` takes these frequencies at all of its positions. */
  long?: { frequencies: number[]; after: number };
  dynamic?: DynamicRope;
}

export interface AttentionShape {
  heads: number;
  kvHeads: number;
  headSize: number;
}

/** The keys and values of one attention layer. */
export interface CacheLayer extends AttentionShape {
  type: "cache-layer";
  /** How many keys a query sees, its own included; null for full attention. */
  window: number | null;
}

export type ActivationFunction = "identity" | "silu" | "gelu-tanh" | "gelu-erf" | "quick-gelu";

type Optional<T> = T | undefined;

/** Each op has the fields of its struct in llmbench.h. */
export type Op =
  | { kind: "embed"; out: Activation; table: Weight; positionTable: Optional<Weight>; scale: number }
  | {
      kind: "norm";
      out: Activation;
      in: Activation;
      delta: Optional<Activation>;
      weight: Weight;
      bias: Optional<Weight>;
      deltaScale: number;
      epsilon: number;
    }
  | {
      kind: "linear";
      out: Activation;
      in: Activation;
      weight: Weight;
      bias: Optional<Weight>;
      activation: ActivationFunction;
    }
  | {
      kind: "ropeAndCache";
      qkv: Activation;
      cache: CacheLayer;
      rope: Optional<Rope>;
      queryNorm: Optional<Weight>;
      keyNorm: Optional<Weight>;
      epsilon: number;
    }
  | { kind: "attention"; out: Activation; qkv: Activation; cache: CacheLayer; scale: number }
  | {
      kind: "moe";
      out: Activation;
      in: Activation;
      router: Weight;
      gateUp: Weight;
      down: Weight;
      activation: ActivationFunction;
      topK: number;
      renormalize: boolean;
    }
  | { kind: "allReduce" | "selectSampledRows"; buffer: Activation }
  | { kind: "sample"; in: Activation; head: Weight; logitScale: number }
  /** Deep stack: adds this plane of the encoder cache to the rows that have a slot. It comes before any selection. */
  | { kind: "addEncoded"; residual: Activation; plane: number }
  | EncoderOp;

type Rgb = [red: number, green: number, blue: number];

/** An encoder is made of these, with `norm`, `linear` and `allReduce`. There, a norm's output may be a residual. */
export type EncoderOp =
  /** The first op. A row is a patch by channel, frame, y and x, and a value is pixel * scale + shift, of 0 to 255. */
  | { kind: "patches"; out: Activation; patchSize: number; frames: number; scale: Rgb; shift: Rgb }
  /** Starts the residual: `in`, or the class token for a row with no patch, plus the row's learned positions. */
  | {
      kind: "embedPatches";
      out: Activation;
      in: Activation;
      classToken: Optional<Weight>;
      positionTable: Optional<Weight>;
    }
  /** residual += gain * delta, for a branch that has a scale vector or that no norm follows. */
  | { kind: "add"; residual: Activation; delta: Activation; gain: Optional<Weight> }
  /** In place. An RMSNorm is over each head if it has a head's size, and otherwise over all heads, which are unsplit. */
  | {
      kind: "encoderRope";
      qkv: Activation;
      headSize: number;
      rope: Optional<Rope>;
      queryNorm: Optional<Weight>;
      keyNorm: Optional<Weight>;
      epsilon: number;
    }
  /** Each row sees its whole piece, or its window. Queries, keys and values are equally wide. */
  | { kind: "encoderAttention"; out: Activation; qkv: Activation; headSize: number; windowed: boolean; scale: number }
  /** Joins the rows of `in` that the piece lists for each output row. `in` may be a residual, and `out` is not. */
  | { kind: "merge"; out: Activation; in: Activation }
  /** Ends the ops that follow a merge. Plane 0 replaces embeddings, and the others are for `addEncoded`. */
  | { kind: "storeEncoded"; in: Activation; plane: number };

/** Turns a piece of an image into rows of the encoder cache, which are as wide as the decoder's embeddings. */
export interface Encoder {
  ops: Op[];
  /** The most rows in a piece. A GPU sizes its workspace by it. */
  maxRows: number;
}

export interface Graph {
  ops: Op[];
  vocabSize: number;
  hiddenSize: number;
  /** If the LM head is tied to the embedding, the name that a checkpoint may still store it under. */
  tiedHead: string | undefined;
  encoder?: Encoder | undefined;
}

type Operand = Activation | Weight | Rope | CacheLayer;

/** The distinct operands of one type, in the order of their first use. */
export function listOperands<Type extends Operand["type"]>(ops: readonly Op[], type: Type) {
  const operands = new Set(ops.flatMap((op) => Object.values(op)).filter((field) => field?.type === type));
  return [...operands] as Extract<Operand, { type: Type }>[];
}

export const listWeights = (graph: Graph): Weight[] =>
  listOperands([...graph.ops, ...(graph.encoder?.ops ?? [])], "weight");

export const sumSizes = (axes: readonly Axis[]): number => axes.reduce((sum, { size }) => sum + size, 0);

/** With those of all of its experts. */
export const countRows = (weight: Weight): number => sumSizes(weight.rows) * (weight.experts ?? 1);

export const isVector = ({ role }: Weight): boolean => role === "norm" || role === "bias";

export function countParameters(weights: readonly Weight[]): number {
  return weights.reduce((sum, weight) => sum + countRows(weight) * weight.columns.size, 0);
}

/** The graph with an LM head of its own, read from the tensor `name`. */
export function untieHead(graph: Graph, name: string): Graph {
  const ops = graph.ops.map((op) => (op.kind === "sample" ? { ...op, head: { ...op.head, tensors: [name] } } : op));
  return { ...graph, ops, tiedHead: undefined };
}
