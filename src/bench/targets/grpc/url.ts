/** `grpcs:` is over TLS. This file is apart so that a run over HTTP never loads the gRPC library. */
export const GRPC_SCHEMES = ["grpc:", "grpcs:"];

export const isGrpc = (url: string) => GRPC_SCHEMES.includes(new URL(url).protocol);
