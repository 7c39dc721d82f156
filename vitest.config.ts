import { defineConfig } from "vitest/config";

export default defineConfig({
  test: {
    globalSetup: "test/support/global-setup.ts",
    // The default leaves a core idle, which on two is half of the machine.
    maxWorkers: "100%",
    // Their expectations are the CPU's, whatever the machine has.
    env: { CUDA_VISIBLE_DEVICES: "", LLMBENCH_CUDA_LIBRARY: "" },
    projects: [
      {
        test: {
          name: "quick",
          include: ["test/**/*.test.ts"],
          exclude: ["test/peers/**", "test/cuda/**", "test/**/*.full.test.ts"],
          testTimeout: 120_000,
          hookTimeout: 120_000,
        },
      },
      {
        test: {
          name: "full",
          include: ["test/peers/**/*.test.ts", "test/**/*.full.test.ts"],
          testTimeout: 1_200_000,
          hookTimeout: 1_200_000,
        },
      },
      {
        test: {
          name: "cuda",
          include: ["test/cuda/**/*.test.ts"],
          exclude: ["test/**/*.full.test.ts"],
          testTimeout: 1_200_000,
          hookTimeout: 1_200_000,
        },
      },
    ],
  },
});
