// What a run and its server are called, from the `settings` of its result.

export type Settings = Record<string, unknown>;

function textOf(value: unknown): string | undefined {
  return typeof value === "string" && value !== "" ? value : undefined;
}

/** Such as `vllm@localhost:8000`. The in-process engine has no URL, and goes by its model. */
function defaultLabel({ url, software, model }: Settings): string {
  const address = textOf(url);
  if (address === undefined) return textOf(model) ?? "unnamed";
  const host = URL.canParse(address) ? new URL(address).host : address;
  return [textOf(software), host].filter(Boolean).join("@");
}

/** Results of earlier versions have a label only if it was given. */
export function labelOf(settings: Settings): string {
  return textOf(settings.label) ?? defaultLabel(settings);
}

/** The label, if the user chose it. */
export function givenLabel(settings: Settings): string | undefined {
  const label = labelOf(settings);
  return label === defaultLabel(settings) ? undefined : label;
}

/** A page's heading. The model says more than a default label does. */
export function titleOf(settings: Settings): string {
  return givenLabel(settings) ?? textOf(settings.model) ?? labelOf(settings);
}

export interface ServerIdentity {
  label: string;
  url: string | undefined;
  software: string | undefined;
  version: string | undefined;
  model: string | undefined;
}

export function identifyServer(settings: Settings): ServerIdentity {
  const [url, software, version, model] = ["url", "software", "version", "model"].map((key) => textOf(settings[key]));
  return { label: labelOf(settings), url, software, version, model };
}
