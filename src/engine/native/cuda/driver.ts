import koffi from "koffi";
import { messageOf } from "../../../errors.ts";
import { CudaProblem } from "./problem.ts";

export interface Version {
  major: number;
  minor: number;
}

/** CUDA's device 0, and its driver. */
export interface CudaDevice {
  name: string;
  capability: Version;
  totalBytes: number;
  /** The newest CUDA that the driver supports. */
  driver: Version;
  deviceCount: number;
}

export const dotted = ({ major, minor }: Version) => `${major}.${minor}`;

const DRIVER = "libcuda.so.1";
const ATTRIBUTES = { capabilityMajor: 75, capabilityMinor: 76 };
const STATUSES = { stubLibrary: 34, noDevice: 100 };
const CONTAINER_HINT = "in a container, pass the GPU through, as with `docker run --gpus all`";

function noDriver(cause: string): CudaProblem {
  const message = `No NVIDIA driver was found (${cause}). If there is an NVIDIA GPU, install its driver; ${CONTAINER_HINT}.`;
  return new CudaProblem("no NVIDIA driver", message, { expected: true });
}

function noDevice(): CudaProblem {
  const chosen = process.env.CUDA_VISIBLE_DEVICES;
  const fix =
    chosen === undefined
      ? `Check that \`nvidia-smi\` lists one; ${CONTAINER_HINT}.`
      : `CUDA_VISIBLE_DEVICES is "${chosen}": unset it, or name a GPU that \`nvidia-smi -L\` lists.`;
  // These two values are the usual ways to ask for no GPU.
  return new CudaProblem("no GPU visible", `The NVIDIA driver sees no GPU. ${fix}`, {
    expected: chosen === "" || chosen === "-1",
  });
}

/** Never released: koffi unloads a library once it is collected, and this one has threads of its own after `cuInit`. */
let loaded: ReturnType<typeof koffi.load> | undefined;

function loadDriver() {
  if (process.platform !== "linux") throw noDriver("the CUDA back end runs on Linux alone");
  try {
    loaded ??= koffi.load(DRIVER);
    return loaded;
  } catch (error) {
    throw noDriver(`${DRIVER}: ${messageOf(error).replace("Failed to load shared library: ", "")}`);
  }
}

/** Asks the driver alone, so it needs no toolkit, and takes none of the GPU's memory. */
export function probeDevice(): CudaDevice {
  const library = loadDriver();
  const call = (prototype: string, ...args: unknown[]): void => {
    const status: number = library.func(`int ${prototype}`)(...args);
    if (status === 0) return;
    if (status === STATUSES.noDevice) throw noDevice();
    if (status === STATUSES.stubLibrary) throw noDriver(`${DRIVER} is the toolkit's stub: check LD_LIBRARY_PATH`);
    const words = [null];
    library.func("int cuGetErrorString(int, _Out_ const char **)")(status, words);
    throw new CudaProblem(
      "the NVIDIA driver failed",
      `The NVIDIA driver failed with error ${status} (${words[0] ?? "unknown"}). ` +
        "Check that `nvidia-smi` works; a driver that was just updated needs a reboot.",
    );
  };
  const integer = (prototype: string, ...args: number[]): number => {
    const value = new Int32Array(1);
    call(prototype, value, ...args);
    return value[0] as number;
  };

  call("cuInit(unsigned int)", 0);
  const deviceCount = integer("cuDeviceGetCount(int *)");
  if (deviceCount === 0) throw noDevice();
  const device = integer("cuDeviceGet(int *, int)", 0);
  const attribute = (id: number) => integer("cuDeviceGetAttribute(int *, int, int)", id, device);
  const version = integer("cuDriverGetVersion(int *)");
  const name = Buffer.alloc(256);
  call("cuDeviceGetName(void *, int, int)", name, name.length - 1, device);
  const totalBytes = new BigUint64Array(1);
  call("cuDeviceTotalMem_v2(void *, int)", totalBytes, device);
  return {
    name: name.toString("utf8", 0, name.indexOf(0)),
    capability: { major: attribute(ATTRIBUTES.capabilityMajor), minor: attribute(ATTRIBUTES.capabilityMinor) },
    totalBytes: Number(totalBytes[0]),
    driver: { major: Math.floor(version / 1000), minor: (version % 1000) / 10 },
    deviceCount,
  };
}
