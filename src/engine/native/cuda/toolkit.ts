import { existsSync, realpathSync } from "node:fs";
import { basename, delimiter, dirname, join, resolve } from "node:path";
import { outputOf } from "../toolchain.ts";
import { type CudaDevice, dotted, type Version } from "./driver.ts";
import { CudaProblem } from "./problem.ts";

export interface Toolkit {
  nvcc: string;
  version: Version;
  /** Such as `13.0.88`. */
  release: string;
  /** Those that it compiles for, such as `90`. */
  architectures: string[];
  cublasLt: string | undefined;
}

const OLDEST_CAPABILITY = 8;
const OLDEST_CUDA = 12;
const DEFAULT_ROOT = "/usr/local/cuda";

export const architectureOf = ({ capability }: CudaDevice) => `${capability.major}${capability.minor}`;

/** CUDACXX is a choice, so nothing else is tried beside it. */
function candidates(): string[] {
  const { CUDACXX, PATH = "", CUDA_HOME, CUDA_PATH } = process.env;
  const onPath = (name: string) => PATH.split(delimiter).flatMap((folder) => (folder ? resolve(folder, name) : []));
  if (CUDACXX) return CUDACXX.includes("/") ? [resolve(CUDACXX)] : onPath(CUDACXX);
  const inRoots = [CUDA_HOME, CUDA_PATH, DEFAULT_ROOT].flatMap((root) => (root ? resolve(root, "bin/nvcc") : []));
  return [...new Set([...onPath("nvcc"), ...inRoots])];
}

/** The layouts are those of NVIDIA's installer, conda, Debian and the HPC SDK. */
function findCublasLt(nvcc: string): string | undefined {
  const root = dirname(dirname(realpathSync(nvcc)));
  const debian = `lib/${process.arch === "arm64" ? "aarch64" : "x86_64"}-linux-gnu`;
  return ["lib64", "lib", debian, "../math_libs/lib64", `../../math_libs/${basename(root)}/lib64`]
    .map((folder) => join(root, folder, "libcublasLt.so"))
    .find((path) => existsSync(path));
}

async function inspect(nvcc: string): Promise<Toolkit | undefined> {
  const [banner, codes] = await Promise.all([outputOf(nvcc, "--version"), outputOf(nvcc, "--list-gpu-code")]);
  const [, release, major, minor] = /, V((\d+)\.(\d+)\S*)/.exec(banner ?? "") ?? [];
  if (release === undefined) return undefined;
  return {
    nvcc,
    version: { major: Number(major), minor: Number(minor) },
    release,
    architectures: codes?.match(/(?<=sm_)\d+/g) ?? [],
    cublasLt: findCublasLt(nvcc),
  };
}

/** Every nvcc that runs, the preferred one first. */
export async function findToolkits(): Promise<Toolkit[]> {
  const present = candidates().filter((nvcc) => existsSync(nvcc));
  return (await Promise.all(present.map(inspect))).filter((toolkit) => toolkit !== undefined);
}

function checkDevice(device: CudaDevice): void {
  if (device.capability.major < OLDEST_CAPABILITY) {
    throw new CudaProblem(
      "GPU too old",
      `The ${device.name} has compute capability ${dotted(device.capability)}, and the CUDA back end needs ` +
        `${OLDEST_CAPABILITY}.0 (Ampere) or later. If there is a newer GPU, choose it with CUDA_VISIBLE_DEVICES.`,
    );
  }
  if (device.driver.major < OLDEST_CUDA) {
    throw new CudaProblem(
      "NVIDIA driver too old",
      `The NVIDIA driver supports CUDA ${dotted(device.driver)}, and the CUDA back end needs ${OLDEST_CUDA}.0 or later. Update the driver.`,
    );
  }
}

function installAdvice({ driver }: CudaDevice): string {
  return (
    `Install CUDA Toolkit ${dotted(driver)} from https://developer.nvidia.com/cuda-toolkit-archive, ` +
    "and put its nvcc on PATH or name it in CUDACXX."
  );
}

function mismatch(device: CudaDevice, { nvcc, version, architectures, cublasLt }: Toolkit): CudaProblem | undefined {
  const toolkit = `CUDA ${dotted(version)} (${nvcc})`;
  if (version.major < OLDEST_CUDA) {
    const message = `${toolkit} is too old: the CUDA back end needs ${OLDEST_CUDA}.0 or later. ${installAdvice(device)}`;
    return new CudaProblem("CUDA toolkit too old", message);
  }
  // Machine code, which is all that the library holds, runs on any driver of its toolkit's major version.
  if (device.driver.major < version.major) {
    return new CudaProblem(
      "NVIDIA driver too old",
      `The NVIDIA driver supports CUDA ${dotted(device.driver)}, which is too old for ${toolkit}. ` +
        `Update the driver, or name the nvcc of a ${device.driver.major}.x toolkit in CUDACXX.`,
    );
  }
  if (!architectures.includes(architectureOf(device))) {
    return new CudaProblem(
      "CUDA toolkit too old for the GPU",
      `${toolkit} cannot compile for the ${device.name} (compute capability ${dotted(device.capability)}). ${installAdvice(device)}`,
    );
  }
  if (cublasLt === undefined) {
    return new CudaProblem(
      "no cuBLASLt",
      `${toolkit} has no libcublasLt.so. Install its cuBLAS development package: ` +
        `libcublas-dev-${version.major}-${version.minor} with apt, or libcublas-dev with conda.`,
    );
  }
  return undefined;
}

/** The first toolkit that can build for the GPU. If none can, it throws what is wrong with the first. */
export function chooseToolkit(device: CudaDevice, toolkits: Toolkit[]): Toolkit {
  checkDevice(device);
  const problems = toolkits.map((toolkit) => mismatch(device, toolkit));
  const suitable = toolkits[problems.indexOf(undefined)];
  if (suitable) return suitable;
  const { CUDACXX } = process.env;
  const cause = CUDACXX
    ? `CUDACXX names ${CUDACXX}, which is not a working nvcc`
    : `no nvcc is on PATH, or in CUDA_HOME, CUDA_PATH or ${DEFAULT_ROOT}`;
  throw (
    problems[0] ??
    new CudaProblem(
      "no CUDA toolkit",
      `The kernels for the ${device.name} are compiled on first use, and ${cause}. ${installAdvice(device)}`,
    )
  );
}
