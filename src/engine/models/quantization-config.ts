// Reads which matrices a checkpoint quantizes, and how, from its quantization_config or hf_quant_config.json.
import type { Config } from "./config.ts";
import { findLmHead, type Graph, isVector, listWeights, type Weight } from "./graph.ts";
import { FP8_BLOCKS, listLinears, MXFP4, NVFP4, type Quantization, type Scheme } from "./quantization.ts";

/** A matrix of the model, under each name that a config may know it by. */
interface Module {
  names: string[];
  weight: Weight;
  isHead: boolean;
  /** MLA's `kv_b_proj`. It is a linear layer in the checkpoint, though not in the graph. */
  expandsLatent: boolean;
}

type Matcher = (module: Module) => boolean;

/** The first rule that matches a module gives its scheme. */
interface Rules {
  rules: { matches: Matcher; scheme: Scheme | undefined }[];
  quantizesCache?: boolean;
}

const isLinear: Matcher = ({ weight, expandsLatent }) => weight.role === "linear" || expandsLatent;
const isLinearOrHead: Matcher = (module) => module.isHead || isLinear(module);

/** `a.b.c` gives `a`, `a.b`, `a.b.c`, `b`, `b.c` and `c`. */
function listDottedParts(name: string): string[] {
  const words = name.split(".");
  return words.flatMap((_, first) =>
    words.slice(first).map((_word, at) => words.slice(first, first + at + 1).join(".")),
  );
}

/** An entry is a whole part of a module's name, perhaps with `*`, or after `re:` a regular expression for its start. */
function matchNames(config: Config, key: string, entries = config.texts(key)): Matcher {
  const plain = new Set(entries);
  const compile = (entry: string) => {
    if (!entry.startsWith("re:")) {
      const literals = entry.split(/\*+/).map((literal) => literal.replace(/\W/g, "\\$&"));
      return new RegExp(`(^|\\.)${literals.join(".*")}(\\.|$)`);
    }
    try {
      return new RegExp(`^(?:${entry.slice("re:".length)})`);
    } catch {
      throw config.refusal(key, `${JSON.stringify(entry)} is not a regular expression that can be read`);
    }
  };
  const patterns = entries.filter((entry) => entry.startsWith("re:") || entry.includes("*")).map(compile);
  return ({ names }) =>
    names.some(
      (name) => listDottedParts(name).some((part) => plain.has(part)) || patterns.some((each) => each.test(name)),
    );
}

const ignore = (config: Config, ...keys: string[]) =>
  keys.map((key) => ({ matches: matchNames(config, key), scheme: undefined }));

function refuseIfSet(config: Config, keys: string[], reason: string): void {
  const key = keys.find((each) => config.isEnabled(each));
  if (key) throw config.refusal(key, reason);
}

function readGroupSize(config: Config, fallback?: number): number | null {
  const groupSize = config.is("group_size", -1) ? null : config.size("group_size", fallback);
  if (groupSize === null || groupSize % 32 === 0) return groupSize;
  throw config.refusal("group_size", "it must be a multiple of 32, or -1");
}

function readBlock(config: Config, key: string): Pick<Scheme, "groupSize" | "blockRows"> {
  const [blockRows, groupSize, ...more] = config.indices(key);
  if (blockRows && groupSize && groupSize % 32 === 0 && more.length === 0) return { blockRows, groupSize };
  throw config.refusal(key, "it must be two sizes, the second a multiple of 32");
}

function readAwqOrGptq(config: Config, graph: Graph, scheme: Pick<Scheme, "packing" | "actOrder">): Rules {
  config.require("bits", 4);
  config.require("lm_head", false);
  const groupSize = readGroupSize(config, 128);
  const misfit = listLinears(graph).find(({ columns }) => columns.size % (groupSize ?? 32) !== 0);
  if (misfit) {
    const reason = `groups of ${groupSize ?? 32} do not divide a matrix's ${misfit.columns.size} inputs`;
    throw config.refusal("group_size", reason);
  }
  // In GPTQModel's `dynamic`, "-:" starts a pattern of modules that are left as they are.
  const dynamic = config.sectionOrEmpty("dynamic");
  const exclusions = dynamic.keys().filter((pattern) => pattern.startsWith("-:"));
  if (dynamic.keys().some((pattern) => !exclusions.includes(pattern) && dynamic.isEnabled(pattern))) {
    throw config.refusal("dynamic", "it may only exclude layers. The rest must be quantized alike");
  }
  const excluded = exclusions.map((pattern) => pattern.replace("-:", "re:"));
  return {
    rules: [
      ...ignore(config, "modules_to_not_convert"),
      { matches: matchNames(config, "dynamic", excluded), scheme: undefined },
      { matches: isLinear, scheme: { format: "int4", groupSize, hasZeros: true, ...scheme } },
    ],
  };
}

function readAwq(config: Config, graph: Graph): Rules {
  for (const key of ["version", "format"]) {
    if (config.text(key, "gemm").toLowerCase() !== "gemm") throw config.refusal(key, 'only "gemm" is supported');
  }
  config.require("zero_point", true);
  return readAwqOrGptq(config, graph, { packing: "awq" });
}

const ORDERED_EXPERTS = "experts' inputs must be in order. Use a release without it";
const hasExperts = (graph: Graph) => listLinears(graph).some(({ experts }) => experts);

function readGptq(config: Config, graph: Graph): Rules {
  const key = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  const packing = config.text(key, "gptq");
  if (packing !== "gptq" && packing !== "gptq_v2") throw config.refusal(key, "only gptq and gptq_v2 are supported");
  config.require("is_marlin_format", false);
  config.require("pack_dtype", "int32");
  const actOrder =
    config.flag("desc_act", false) && !config.flag("static_groups", false) && !config.is("group_size", -1);
  if (actOrder && hasExperts(graph)) throw config.refusal("desc_act", ORDERED_EXPERTS);
  return readAwqOrGptq(config, graph, { packing, actOrder });
}

function readFp8(config: Config): Rules {
  if (!["e4m3", "float8_e4m3fn"].includes(config.text("fmt", "e4m3"))) {
    throw config.refusal("fmt", 'only "e4m3" is supported');
  }
  config.require("expert_dtype", "fp8");
  const block = config.has("weight_block_size") ? readBlock(config, "weight_block_size") : { groupSize: null };
  const scheme: Scheme = { format: "fp8", packing: "row-major", ...block, activationBits: 8 };
  return {
    rules: [...ignore(config, "modules_to_not_convert", "ignored_layers"), { matches: isLinear, scheme }],
    quantizesCache: config.isEnabled("kv_cache_scheme"),
  };
}

function readMxfp4(config: Config): Rules {
  const isExpert: Matcher = (module) => isLinear(module) && Boolean(module.weight.experts);
  return { rules: [...ignore(config, "modules_to_not_convert"), { matches: isExpert, scheme: MXFP4 }] };
}

/** The codes of each format of compressed-tensors. A dense checkpoint has none. */
const COMPRESSED_FORMATS = new Map([
  ["float-quantized", ["float8"]],
  ["int-quantized", ["int8"]],
  ["naive-quantized", ["float8", "int8"]],
  ["mxfp8-quantized", ["float8"]],
  ["pack-quantized", ["int4", "int8"]],
  ["mxfp4-pack-quantized", ["float4"]],
  ["nvfp4-pack-quantized", ["float4"]],
]);

function readCompressedScheme(group: Config, outer: Config, graph: Graph): Scheme {
  const formatSource = group.has("format") ? group : outer;
  const storedAs = formatSource.text("format");
  const codes = COMPRESSED_FORMATS.get(storedAs);
  if (!codes) throw formatSource.refusal("format", `only ${[...COMPRESSED_FORMATS.keys()].join(", ")} are supported`);
  const weights = group.sectionOrEmpty("weights");
  const [type, bits] = [weights.text("type", "int"), weights.size("num_bits", 8)];
  if (!codes.includes(`${type}${bits}`)) {
    throw weights.refusal(
      "num_bits",
      `${storedAs} weights must be ${codes.join(" or ")}, and these are ${type}${bits}`,
    );
  }
  const format = `${type === "int" ? "int" : "fp"}${bits}` as Scheme["format"];
  if (format !== "int4") weights.require("symmetric", true);
  const activations = group.section("input_activations");
  const activationBits = activations?.size("num_bits", 8);
  if (format === "fp4") {
    const scheme = storedAs.startsWith("mx") ? MXFP4 : NVFP4;
    weights.require("group_size", scheme.groupSize as number);
    return { ...scheme, activationBits };
  }

  const strategy = weights.text("strategy", weights.has("group_size") ? "group" : "tensor");
  if (!["tensor", "channel", "group", "block"].includes(strategy)) {
    throw weights.refusal("strategy", "only tensor, channel, group and block are supported");
  }
  const hasZeros = !weights.flag("symmetric", true);
  if (hasZeros && strategy !== "channel" && strategy !== "group") weights.require("symmetric", true);
  const actOrder =
    weights.isEnabled("actorder") && !weights.is("actorder", "weight") && !weights.is("actorder", "static");
  if (actOrder && format !== "int4") throw weights.refusal("actorder", "only 4-bit weights may be out of order");
  if (actOrder && hasExperts(graph)) throw weights.refusal("actorder", ORDERED_EXPERTS);
  return {
    format,
    packing: storedAs === "pack-quantized" ? storedAs : "row-major",
    groupSize: strategy === "group" ? readGroupSize(weights) : null,
    ...(strategy === "block" && readBlock(weights, "block_structure")),
    hasZeros,
    actOrder,
    activationBits,
  };
}

function readCompressedTensors(config: Config, graph: Graph): Rules {
  refuseIfSet(config, ["transform_config"], "transforms, such as rotations, are not supported");
  refuseIfSet(config, ["moe_sparsity_config"], "pruned experts are not supported");
  // A dense one only says that many weights are zeros.
  config.section("sparsity_config")?.require("format", "dense");
  const groups = config.sectionOrEmpty("config_groups");
  const quantized = groups
    .keys()
    .map((name) => groups.sectionOrEmpty(name))
    .filter((group) => group.isEnabled("weights"))
    .map((group) => ({ group, scheme: readCompressedScheme(group, config, graph) }));
  // A name or a pattern comes before a class.
  const byClass = quantized.filter(({ group }) => group.texts("targets").includes("Linear"));
  return {
    rules: [
      ...ignore(config, "ignore"),
      ...quantized.map(({ group, scheme }) => ({ matches: matchNames(group, "targets"), scheme })),
      ...byClass.map(({ scheme }) => ({ matches: isLinearOrHead, scheme })),
    ],
    quantizesCache: config.isEnabled("kv_cache_scheme"),
  };
}

const FP8_BY_ROW: Scheme = { format: "fp8", packing: "row-major", groupSize: null, activationBits: 8 };

const MODELOPT_SCHEMES = new Map<string, Scheme>([
  ["FP8", FP8_BY_ROW],
  ["FP8_PER_CHANNEL_PER_TOKEN", FP8_BY_ROW],
  ["FP8_PB_WO", FP8_BLOCKS],
  ["MXFP8", { ...FP8_BY_ROW, groupSize: 32 }],
  ["NVFP4", { ...NVFP4, activationBits: 4 }],
  ["W4A16_NVFP4", NVFP4],
]);

function readModelOptScheme(config: Config): Scheme {
  const scheme = MODELOPT_SCHEMES.get(config.text("quant_algo").toUpperCase());
  if (!scheme) {
    throw config.refusal(
      "quant_algo",
      `only ${[...MODELOPT_SCHEMES.keys()].join(", ")} and mixes of them are supported`,
    );
  }
  if (scheme.format === "fp4") config.require("group_size", scheme.groupSize as number);
  return scheme;
}

function readModelOpt(config: Config): Rules {
  refuseIfSet(config, ["pre_quant_scale", "has_zero_point"], "it is not supported");
  const quantizesCache = config.isEnabled("kv_cache_scheme") || config.isEnabled("kv_cache_quant_algo");
  const rules: Rules["rules"] = ignore(config, "ignore", "exclude_modules");
  if (!config.has("quant_algo") && quantizesCache) return { rules, quantizesCache };
  if (config.text("quant_algo").toUpperCase() !== "MIXED_PRECISION") {
    return { rules: [...rules, { matches: isLinearOrHead, scheme: readModelOptScheme(config) }], quantizesCache };
  }
  const layers = config.section("quantized_layers");
  if (!layers) throw config.refusal("quantized_layers", "MIXED_PRECISION needs each layer's quant_algo");
  const named = layers.keys().map((name) => ({ name, scheme: readModelOptScheme(layers.sectionOrEmpty(name)) }));
  for (const scheme of new Set(named.map((each) => each.scheme))) {
    const names = named.filter((each) => each.scheme === scheme).map(({ name }) => name);
    rules.push({ matches: matchNames(config, "quantized_layers", names), scheme });
  }
  return { rules, quantizesCache };
}

const READERS = new Map<string, (config: Config, graph: Graph) => Rules>([
  ["fp8", readFp8],
  ["compressed-tensors", readCompressedTensors],
  ["mxfp4", readMxfp4],
  ["modelopt", readModelOpt],
  ["awq", readAwq],
  ["gptq", readGptq],
]);

export interface QuantizationRequest {
  /** `hf_quant_config.json`, which may be all that says that a ModelOpt checkpoint is quantized. */
  modelOptFile?: Config | undefined;
  /** As in `ModelType`. */
  prefixes?: Record<string, string[]> | undefined;
}

function findConfig(model: Config, modelOptFile: Config | undefined): { method: string; config: Config } | undefined {
  const owner = [model, model.sectionOrEmpty("text_config")].find((each) => each.section("quantization_config"));
  const config = owner?.section("quantization_config");
  // Older versions of ModelOpt name no method.
  const method = config
    ?.text("quant_method", config.has("quant_algo") ? "modelopt" : "quantized")
    .toLowerCase()
    .replace(/^modelopt_.*/, "modelopt");
  if (modelOptFile && (!config || (method === "modelopt" && !config.has("quant_algo")))) {
    return { method: "modelopt", config: modelOptFile.section("quantization") ?? modelOptFile };
  }
  if (!owner || !config || !method) {
    refuseIfSet(model, ["compression_config"], "that old form of compressed-tensors is not supported");
    return undefined;
  }
  if (READERS.has(method)) return { method, config };
  const fix = `Use a release in floats, or in one of ${[...READERS.keys()].join(", ")}`;
  throw owner.refusal("quantization_config", `${method} weights are not supported. ${fix}`);
}

/** Undefined if the checkpoint's weights are floats. */
export function readQuantization(
  model: Config,
  graph: Graph,
  request: QuantizationRequest = {},
): Quantization | undefined {
  const found = findConfig(model, request.modelOptFile);
  const read = found && READERS.get(found.method);
  if (!read) return undefined;
  const { rules, quantizesCache = false } = read(found.config, graph);
  const head = graph.tiedHead ? undefined : findLmHead(graph);
  const expansions = new Set(graph.ops.flatMap((op) => (op.kind === "latentQueries" ? op.weight : [])));
  const findScheme = (weight: Weight, tensor: string) => {
    const name = tensor.replace("*", "0").replace(/\.weight$/, "");
    const aliases = Object.entries(request.prefixes ?? {}).flatMap(([own, stored]) =>
      name.startsWith(own) ? stored.map((prefix) => prefix + name.slice(own.length)) : [],
    );
    const module = {
      names: [name, ...aliases],
      weight,
      isHead: weight === head,
      expandsLatent: expansions.has(weight),
    };
    return rules.find(({ matches }) => matches(module))?.scheme;
  };
  const schemes = listWeights(graph)
    .filter((weight) => !isVector(weight))
    .map((weight) => [weight, weight.tensors.map((tensor) => findScheme(weight, tensor))] as const);
  return {
    method: found.method,
    declared: [...new Set(rules.flatMap(({ scheme }) => scheme ?? []))],
    schemes: new Map(schemes.filter(([, parts]) => parts.some(Boolean))),
    quantizesCache,
  };
}
