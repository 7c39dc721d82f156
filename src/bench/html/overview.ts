import { describeGoal, settingRows } from "../overview/tables.ts";
import type { Overview } from "../overview/types.ts";
import type { Content } from "./markup.ts";
import { page } from "./page.ts";
import { section, table } from "./parts.ts";

export function overviewPage(overview: Overview, details?: Content): string {
  return page({ kind: "report", title: overview.title, lines: [describeGoal(overview)] }, [
    overview.workloads.map((workload) => {
      const [header = [], ...rows] = settingRows(overview, workload, workload.settings);
      return section(workload.name, workload.answer, table(header, rows));
    }),
    details,
  ]);
}
