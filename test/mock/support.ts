import { onTestFinished } from "vitest";
import { type Mock, type MockOptions, startMock } from "../../src/mock/mock.ts";

/** A mock in this process, on a free port, that lasts for the current test. */
export async function mockServer(options: MockOptions = {}): Promise<Mock> {
  const mock = await startMock(options);
  onTestFinished(() => mock.close());
  return mock;
}
