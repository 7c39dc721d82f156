// The page of runs side by side.
import { THROUGHPUT_UNITS } from "../overview/answer.ts";
import {
  bestOfEachServer,
  describeFailures,
  describeGoal,
  formatCell,
  isOverLimit,
  listAppendices,
  listColumns,
  listRemarks,
  unrankedServers,
} from "../overview/tables.ts";
import type { Overview, Setting, Workload } from "../overview/types.ts";
import { mergeChecksNotMade } from "../report/report.ts";
import { formatPrice } from "../sweep/cost.ts";
import { amount, counted, type Row } from "../words.ts";
import { type Content, html, type Markup } from "./markup.ts";
import { page } from "./page.ts";
import { answerCard, badge, card, facts, omissions, section, TONES, type Tone } from "./parts.ts";
import { marker } from "./scatter.ts";
import { latencyChart, lineOf, speedChart } from "./tradeoffs.ts";

/** A longer table starts folded. */
const MOST_ROWS_OPEN = 32;
/** A longer ranking gives only each server's load and cost, so that it stays about as tall as the chart beside it. */
const MOST_DETAILED = 4;

function describeOutcome({ best, settings, lead }: Workload): [word: string, tone: Tone] {
  if (best === null) return ["no answer", "bad"];
  if (settings[best]?.verdict !== "valid") return ["suspect", "doubtful"];
  return [lead?.kind === "within-noise" || lead?.kind === "same-rate" ? "tie" : "best", "good"];
}

function rankingCard(overview: Overview, workload: Workload): Content {
  const { throughput } = workload;
  const ranked = bestOfEachServer(workload);
  const most = Math.max(...ranked.map((setting) => setting[throughput] as number));
  const columns = listColumns(overview, workload).filter(
    ({ heading, limit }) => limit || /Cost|J\/token/.test(heading),
  );
  const rows = ranked.map((setting) => {
    const { server, load, verdict, costPerMillionTokens: cost } = setting;
    const line = lineOf(overview, server);
    const doubt = verdict !== "valid" && badge(verdict, TONES[verdict]);
    const bar = html`<i style="width: ${(100 * (setting[throughput] as number)) / most}%; background: ${line.colour}"></i>`;
    const figures =
      ranked.length <= MOST_DETAILED ? columns.map((column): Row => [column.heading, formatCell(column, setting)]) : [];
    const about =
      figures.length > 0
        ? facts([["Load", load], ...figures])
        : html`<small>${load}${cost !== null && `, ${formatPrice(cost)} per million tokens`}</small>`;
    return html`<li><span>${marker(line)}${server}</span><b>${doubt} ${amount(setting[throughput])}</b>${bar}${about}</li>`;
  });
  const ran = new Set(workload.settings.map(({ server }) => server));
  const failed = overview.failures.filter((failure) => failure.workload === workload.name && !ran.has(failure.server));
  const others = [
    unrankedServers(workload).map(
      (server) =>
        html`<li><span>${marker(lineOf(overview, server))}${server}</span><small>no load qualifies</small></li>`,
    ),
    [...new Set(failed.map(({ server }) => server))].map(
      (server) => html`<li><span>${server}</span><b>${badge("failed", "bad")}</b></li>`,
    ),
  ];
  const title = overview.objective ? "Best within the SLO" : "Best of each";
  return html`<div class="card"><p class="caption">${title}<small class="note">${THROUGHPUT_UNITS[throughput]}</small></p><ol class="ranking">${rows}${others}</ol></div>`;
}

function settingTable(overview: Overview, workload: Workload): Content {
  const { settings, best } = workload;
  const columns = listColumns(overview, workload);
  const row = (setting: Setting, place: number): Markup => {
    const { server, load, verdict, misses } = setting;
    const heading =
      settings[place - 1]?.server !== server &&
      html`<tr class="group"><th colspan="${columns.length + 3}">${marker(lineOf(overview, server))}${server}</th></tr>`;
    const cells = columns.map(
      (column) => html`<td class="${isOverLimit(column, setting) && "over"}">${formatCell(column, setting)}</td>`,
    );
    const remarks = html`<div class="reason">${listRemarks(setting, workload, columns).join("; ")}</div>`;
    const classes = place === best ? "chosen" : misses.length > 0 && "missed";
    return html`\n${heading}<tr class="${classes}"><td>${load}</td>${cells}<td>${badge(verdict, TONES[verdict])}</td><td>${remarks}</td></tr>`;
  };
  const header = ["Load", ...columns.map(({ heading }) => heading), "Verdict", ""].map(
    (cell) => html`<th>${cell}</th>`,
  );
  return html`<details class="minor" ${settings.length <= MOST_ROWS_OPEN && "open"}><summary>${counted(settings.length, "setting")}, each with its verdict</summary>${card(
    html`<table class="settings"><tr>${header}</tr>${settings.map(row)}</table>`,
  )}</details>`;
}

function workloadParts(overview: Overview, workload: Workload): Content {
  return [
    answerCard(...describeOutcome(workload), workload.answer, workload.notes),
    workload.settings.length > 1 && [
      html`<div class="lead">${latencyChart(overview, workload)}${rankingCard(overview, workload)}</div>`,
      speedChart(overview, workload),
    ],
    settingTable(overview, workload),
  ];
}

/** Each workload has its own answer and charts, since metrics for unlike requests can't be compared. */
function eachWorkload(overview: Overview): Content {
  const { workloads } = overview;
  if (workloads.length < 2) return workloads.map((workload) => workloadParts(overview, workload));
  const answers = workloads.map(
    (workload, at) =>
      html`<dt><a href="#workload-${at}">${workload.name}</a></dt><dd>${badge(...describeOutcome(workload))} ${workload.answer}</dd>`,
  );
  return [
    html`<section class="card answers"><dl>${answers}</dl></section>`,
    workloads.map(
      (workload, at) =>
        html`<section id="workload-${at}"><h2>${workload.name}</h2>${workloadParts(overview, workload)}</section>`,
    ),
  ];
}

function describeDays({ runs }: Overview): string {
  const days = runs.map(({ run }) => new Date(run.originMs).toISOString().slice(0, 10)).sort();
  return [...new Set([days[0], days.at(-1)])].join(" to ");
}

/** `details` are the runs' own pages, folded away. */
export function overviewPage(overview: Overview, details: Content[] = []): string {
  const { title, workloads, servers, runs } = overview;
  const failures = describeFailures(overview);
  const models = new Set(servers.map(({ model }) => model));
  const lines = [
    [
      workloads.length === 1 && `Workload: ${workloads[0]?.name}`,
      models.size === 1 && servers[0]?.model && `Model: ${servers[0].model}`,
    ],
    [describeGoal(overview)],
  ].map((parts) => parts.filter(Boolean).join(" · "));
  return page(
    {
      kind: [`report of ${counted(runs.length, "run")}`, describeDays(overview)].filter(Boolean).join(", "),
      title,
      lines,
    },
    [
      failures && html`<p class="card verdict bad">${failures} <a href="#appendix-0">See why.</a></p>`,
      eachWorkload(overview),
      listAppendices(overview).map(
        ([heading, rows], at) => html`<div id="appendix-${at}">${section(heading, card(facts(rows)))}</div>`,
      ),
      omissions(mergeChecksNotMade(runs)),
      details.length > 0 && section("Each run's requests", details),
    ],
  );
}
