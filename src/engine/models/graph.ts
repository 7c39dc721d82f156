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

/** `transposed` is [inputs, outputs], as in GPT-2's Conv1D. */
export type TensorLayout = "plain" | "transposed";

/** The rows of a weight that one tensor holds. */
export interface TensorRows {
  /** Indices into the weight's row axes, in the tensor's order. */
  axes: number[];
  /** The tensor is this many equal groups, such as heads, each with its share of every axis in turn. Default: 1. */
  groups?: number | undefined;
}

/** A matrix is [outputs, inputs], and a vector has one column. */
export interface Weight {
  type: "weight";
  /**
   * Decides the formats that it may take. Only `linear` weights and an LM head stay quantized, and the rest are
   * dequantized as they load. A `plain` matrix is one that no linear op multiplies by, such as MLA's `kv_b_proj`.
   */
  role: "linear" | "vocab" | "positions" | "router" | "encoder" | "plain" | "norm" | "bias";
  /** Concatenated, as Q, K and V are. */
  rows: Axis[];
  columns: Axis;
  /** Its rows are the gate's, then up's. */
  gated?: boolean;
  /** A stack of this many matrices or vectors. In the tensors' names, `*` stands for the expert's number. */
  experts?: number;
  /** It is added before an all-reduce, so only one rank may apply it. */
  firstRankOnly?: boolean;
  /** The checkpoint's tensors: one for each row axis, or one for them all, unless `tensorRows` says otherwise. */
  tensors: string[];
  /** One for each of `tensors`. */
  tensorRows?: TensorRows[] | undefined;
  layout: TensorLayout;
  /** If its one tensor has more dimensions, as a convolution's has. */
  storedShape?: number[] | undefined;
  /** The name under which a checkpoint may hold all of its experts in one tensor. */
  stackedTensor?: string | undefined;
  /** Whether that tensor is [experts, inputs, outputs]. Default: as its shape says. */
  stackedTransposed?: boolean | undefined;
  /** transformers keeps it as a buffer, so it does not count as a parameter. */
  isBuffer?: boolean | undefined;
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
  /** How far apart a pair's dimensions are, in sections of twice that. 1 pairs neighbours. Default: one section. */
  pairDistance?: number | undefined;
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
  /** MLA: no values are cached, since they are this many of the one key's first dimensions. */
  latentSize?: number | undefined;
  /** An image's tokens see one another, so they must all be in one chunk. */
  bidirectional?: boolean | undefined;
}

export interface StateShape {
  keyHeads: number;
  valueHeads: number;
  keySize: number;
  valueSize: number;
  /** The convolution's taps. */
  convSize: number;
}

/** The recurrent state of one gated delta layer. All of a model's have one shape. */
export interface StateLayer extends StateShape {
  type: "state-layer";
}

/** The f32 values that a layer keeps for a sequence. Ranks share them equally. */
export const countStateValues = ({ keyHeads, valueHeads, keySize, valueSize, convSize }: StateShape): number =>
  valueHeads * keySize * valueSize + (2 * keyHeads * keySize + valueHeads * valueSize) * (convSize - 1);

export type ActivationFunction = "identity" | "silu" | "gelu-tanh" | "gelu-erf" | "quick-gelu" | "sigmoid";

type Optional<T> = T | undefined;

/** Each op has the fields of its struct in llmbench.h. `after` is the axes before its `first_column`. */
export type Op =
  | {
      kind: "embed";
      out: Activation;
      table: Weight;
      positionTable: Optional<Weight>;
      scale: number;
      tokenScale: number;
      standInToken: Optional<number>;
    }
  | {
      kind: "norm";
      out: Activation;
      in: Activation;
      delta: Optional<Activation>;
      weight: Optional<Weight>;
      bias: Optional<Weight>;
      deltaScale: number;
      weightOffset: number;
      scale: number;
      groupSize: number;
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
      weightOffset: number;
      projections: "qkv" | "qk" | "q";
      valueNorm: boolean;
      meanSquares: Optional<Activation>;
      queryGrowth: number;
      queryPeriod: number;
    }
  | {
      kind: "attention";
      out: Activation;
      qkv: Activation;
      cache: CacheLayer;
      scale: number;
      softcap: number;
      sinks: Optional<Weight>;
    }
  | { kind: "meanSquares"; out: Activation; qkv: Activation; cache: CacheLayer }
  | {
      kind: "latentQueries";
      out: Activation;
      queries: Activation;
      latent: Activation;
      weight: Weight;
      cache: CacheLayer;
    }
  | { kind: "latentValues"; out: Activation; in: Activation; weight: Weight; cache: CacheLayer }
  | {
      kind: "gatedDelta";
      out: Activation;
      qkvz: Activation;
      ba: Activation;
      layer: StateLayer;
      conv: Weight;
      aLog: Weight;
      dtBias: Weight;
      norm: Weight;
      epsilon: number;
    }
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
      routerIn: Activation;
      routerBias: Optional<Weight>;
      choiceBias: Optional<Weight>;
      expertScales: Optional<Weight>;
      gateUpBias: Optional<Weight>;
      downBias: Optional<Weight>;
      scoring: "softmax" | "sigmoid";
      groupCount: number;
      topGroups: number;
      groupRankedBy: number;
      scale: number;
      swigluLimit: number;
      swigluAlpha: number;
    }
  | { kind: "add"; residual: Activation; delta: Activation; gain: Optional<Weight>; scale: Optional<Weight> }
  | { kind: "gate"; buffer: Activation; gate: Activation; after: Axis[]; activation: ActivationFunction }
  | { kind: "copy"; out: Activation; in: Activation; after: Axis[]; min: Optional<Weight>; max: Optional<Weight> }
  | { kind: "allReduce" | "selectSampledRows"; buffer: Activation }
  | { kind: "sample"; in: Activation; head: Weight; logitScale: number; softcap: number }
  /** Deep stack: adds this plane of the encoder cache to the rows that have a slot. It comes before any selection. */
  | { kind: "addEncoded"; residual: Activation; plane: number }
  | EncoderOp;

type Rgb = [red: number, green: number, blue: number];

/** An encoder is made of these, with `norm`, `linear`, `add`, `gate`, `copy` and `allReduce`. There, a norm's output may be a residual. */
export type EncoderOp =
  /** The first op. A row is a patch by channel, frame, y and x, and a value is pixel * scale + shift, of 0 to 255. */
  | {
      kind: "patches";
      out: Activation;
      patchSize: number;
      frames: number;
      scale: Rgb;
      shift: Rgb;
      channelsLast: boolean;
    }
  /** Starts the residual: `in`, or the class token for a row with no patch, plus the row's learned positions. */
  | {
      kind: "embedPatches";
      out: Activation;
      in: Activation;
      classToken: Optional<Weight>;
      positionTable: Optional<Weight>;
    }
  /** In place. An RMSNorm is over each head if it has a head's size, and otherwise over all heads, which are unsplit. */
  | {
      kind: "encoderRope";
      qkv: Activation;
      headSize: number;
      rope: Optional<Rope>;
      queryNorm: Optional<Weight>;
      keyNorm: Optional<Weight>;
      epsilon: number;
      valueNorm: boolean;
    }
  /** Each row sees its whole piece, or its window. Queries, keys and values are equally wide. */
  | { kind: "encoderAttention"; out: Activation; qkv: Activation; headSize: number; windowed: boolean; scale: number }
  /** Joins or averages the rows of `in` that the piece lists for each output row. `in` may be a residual, and `out` is not. */
  | {
      kind: "merge";
      out: Activation;
      in: Activation;
      pooledRows: number;
      shift: Optional<Weight>;
      gain: Optional<Weight>;
      scale: number;
    }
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
  /** Its activations pass the range of f16, so a GPU must compute in bf16. */
  overflowsF16?: boolean | undefined;
}

type Operand = Activation | Weight | Rope | CacheLayer | StateLayer;

/** The distinct operands of one type, in the order of their first use. */
export function listOperands<Type extends Operand["type"]>(ops: readonly Op[], type: Type) {
  const operands = new Set<Operand>();
  for (const op of ops) for (const field of Object.values(op)) if (field?.type === type) operands.add(field);
  return [...operands] as Extract<Operand, { type: Type }>[];
}

export const listWeights = (graph: Graph): Weight[] =>
  listOperands([...graph.ops, ...(graph.encoder?.ops ?? [])], "weight");

export const findLmHead = ({ ops }: Graph): Weight | undefined => ops.find((op) => op.kind === "sample")?.head;

export const sumSizes = (axes: readonly Axis[]): number => axes.reduce((sum, { size }) => sum + size, 0);

/** With those of all of its experts. */
export const countRows = (weight: Weight): number => sumSizes(weight.rows) * (weight.experts ?? 1);

/** For each of a weight's tensors, the rows that it fills, in its own order. With experts, those of the first. */
export function listTensorRows({ rows, tensors, tensorRows }: Weight): { first: number; count: number }[][] {
  return tensors.map((_, index) => {
    const { axes, groups = 1 } = tensorRows?.[index] ?? { axes: tensors.length === 1 ? [...rows.keys()] : [index] };
    const spans = axes.map((axis) => ({
      first: sumSizes(rows.slice(0, axis)),
      count: (rows[axis] as Axis).size / groups,
    }));
    return Array.from({ length: groups }, (_, group) =>
      spans.map(({ first, count }) => ({ first: first + group * count, count })),
    ).flat();
  });
}

export const isVector = ({ role }: Weight): boolean => role === "norm" || role === "bias";

export function countParameters(weights: readonly Weight[]): number {
  return weights.reduce((sum, weight) => sum + (weight.isBuffer ? 0 : countRows(weight) * weight.columns.size), 0);
}

/** The graph with an LM head of its own, read from the tensor `name`. */
export function untieHead(graph: Graph, name: string): Graph {
  const ops = graph.ops.map((op) => (op.kind === "sample" ? { ...op, head: { ...op.head, tensors: [name] } } : op));
  return { ...graph, ops, tiedHead: undefined };
}
