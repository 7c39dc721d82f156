// Reads every GPU through NVML, once for each message. A call can block for many milliseconds, which on the main
// thread would be added to the latencies.
import { type MessagePort, parentPort, workerData } from "node:worker_threads";
import koffi from "koffi";
import type { GpuReading } from "../../gpu-use.ts";

const SUCCESS = 0;
/** NVML_DEVICE_UUID_V2_BUFFER_SIZE, which is also the size for a name. */
const TEXT_BYTES = 96;

const library = koffi.load(workerData as string);

function check(status: number): void {
  if (status !== SUCCESS) throw new Error(library.func("const char *nvmlErrorString(int status)")(status));
}

/** Binds a call that fills in a buffer. It gives undefined where the GPU lacks the feature, or has been lost. */
function bindQuery(name: string, bytes: number, takesLength = false) {
  const call = library.func(name, "int", ["void *", "void *", ...(takesLength ? ["unsigned int"] : [])]);
  return (device: unknown): Buffer | undefined => {
    const buffer = Buffer.alloc(bytes);
    return call(device, buffer, ...(takesLength ? [bytes] : [])) === SUCCESS ? buffer : undefined;
  };
}

const getUuid = bindQuery("nvmlDeviceGetUUID", TEXT_BYTES, true);
const getName = bindQuery("nvmlDeviceGetName", TEXT_BYTES, true);
const getMillijoules = bindQuery("nvmlDeviceGetTotalEnergyConsumption", 8);
const getMilliwatts = bindQuery("nvmlDeviceGetPowerUsage", 4);
/** nvmlUtilization_t is two 32-bit percentages: gpu and memory. */
const getUtilization = bindQuery("nvmlDeviceGetUtilizationRates", 8);
/** nvmlMemory_t is three 64-bit counts of bytes: total, free and used. */
const getMemory = bindQuery("nvmlDeviceGetMemoryInfo", 24);
const getHandle = library.func("int nvmlDeviceGetHandleByIndex_v2(unsigned int index, _Out_ void **device)");

check(library.func("int nvmlInit_v2()")());
const count = [0];
check(library.func("int nvmlDeviceGetCount_v2(_Out_ unsigned int *count)")(count));
// A GPU that this process may not use has no handle.
const devices = Array.from({ length: count[0] as number }, (_, index) => {
  const handle = [null];
  if (getHandle(index, handle) !== SUCCESS) return [];
  const [uuid, model] = [getUuid, getName].map((get) => get(handle[0])?.toString().split("\0")[0]);
  return { handle: handle[0], index: String(index), uuid, model };
}).flat();
if (devices.length === 0) throw new Error("it found no GPU");

function readGpu({ handle, ...names }: (typeof devices)[number]): GpuReading {
  const [energy, power] = [getMillijoules(handle), getMilliwatts(handle)];
  const [utilization, memory] = [getUtilization(handle), getMemory(handle)];
  return {
    ...names,
    energyJ: energy && Number(energy.readBigUInt64LE()) / 1000,
    powerW: power && power.readUInt32LE() / 1000,
    utilization: utilization && utilization.readUInt32LE() / 100,
    memoryBytes: memory && Number(memory.readBigUInt64LE(16)),
  };
}

const port = parentPort as MessagePort;
port.on("message", (command: "read" | "close") => {
  if (command === "read") return port.postMessage(devices.map(readGpu));
  library.func("int nvmlShutdown()")();
  port.close();
});
