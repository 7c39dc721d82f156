// `generate` has a bundle of its own, since its start is most of its time.
import { startThreadsEarly } from "../engine/threads.ts";
import { addGenerateCommand } from "./generate.ts";
import { main } from "./main.ts";

void main(process.argv, {
  async generate() {
    startThreadsEarly();
    return addGenerateCommand;
  },
});
