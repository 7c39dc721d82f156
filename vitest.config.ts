import { defineConfig } from "vitest/config";

const globalSetup = "test/support/global-setup.ts";
const SLOW = { testTimeout: 1_200_000, hookTimeout: 1_200_000 };
// Tests reach their own servers directly, whatever proxy the machine has. Peers are still installed through it.
const no_proxy =
  `localhost,127.0.0.1,127.0.0.0/8,::1,0.0.0.0,.invalid,.test,${process.env.no_proxy ?? process.env.NO_PROXY ?? ""}`.replace(
    /,$/,
    "",
  );

export default defineConfig({
  test: {
    // The default leaves a core idle, which on two is half of the machine.
    maxWorkers: "100%",
    // Their expectations are the CPU's, whatever the machine has.
    env: { CUDA_VISIBLE_DEVICES: "", LLMBENCH_CUDA_LIBRARY: "", no_proxy },
    projects: [
      {
        test: {
          name: "quick",
          include: ["test/**/*.test.ts"],
          exclude: ["test/peers/**", "test/cuda/**", "test/package/**", "test/**/*.full.test.ts"],
          globalSetup,
          testTimeout: 120_000,
          hookTimeout: 120_000,
        },
      },
      { test: { name: "full", include: ["test/peers/**/*.test.ts", "test/**/*.full.test.ts"], globalSetup, ...SLOW } },
      {
        test: {
          name: "cuda",
          include: ["test/cuda/**/*.test.ts"],
          exclude: ["test/**/*.full.test.ts"],
          globalSetup,
          ...SLOW,
        },
      },
      // It uses nothing that the checkout has built.
      { test: { name: "package", include: ["test/package/*.test.ts"], exclude: ["test/**/*.full.test.ts"], ...SLOW } },
    ],
  },
});
