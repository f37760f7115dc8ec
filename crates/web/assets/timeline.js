// What each slot has run lately.

const MOST_LANES = 200;
const WINDOWS = [[1, "Last second"], [10, "Last 10 seconds"], [60, "Last minute"], [600, "Last 10 minutes"], [
  3600,
  "Last hour",
]];

const endOf = (span) => span.started_us + span.duration_us;

function spanBar(span, tone, start, length) {
  const percent = (microseconds) => `${Math.max((100 * microseconds) / length, 0).toFixed(3)}%`;
  const from = Math.max(span.started_us, start);
  const state = span.running ? "running for" : span.succeeded ? "succeeded in" : "ended without success after";
  const shape = {
    x: percent(from - start),
    width: percent(Math.max(endOf(span) - from, length / 1000)),
    height: "100%",
  };
  return h(
    "svg:a",
    { href: `#/tasks/${span.task_id}`, tabindex: -1, class: span.running || span.succeeded ? tone : "failed" },
    h(
      "rect",
      { ...shape, class: span.running ? "unfinished" : span.duration_us > length / 150 && "long" },
      h("title", `task ${span.task_id}: ${state} ${duration(span.duration_us / 1e6)}`),
    ),
  );
}

async function timelineTab(app, route) {
  const timeline = await get(`/apps/${app.id}/timeline`);
  const all = [...timeline.ended.toReversed(), ...timeline.running.map((span) => ({ ...span, running: true }))];
  if (!all.length) return card("", empty("No task has started yet."));
  const end = Math.max(...all.map(endOf));
  const start = Math.max(
    Math.min(...all.map((span) => span.started_us)),
    end - (Number(route.query.window) || Infinity) * 1e6,
  );
  const length = Math.max(end - start, 1);
  const shown = all.filter((span) =>
    endOf(span) >= start && (!route.query.module || span.module === route.query.module)
  );
  const stage = (span) => app.modules.indexOf(span.module);
  const lanes = [...Map.groupBy(shown, (span) => span.slot).values()];
  lanes.sort(([a], [b]) =>
    stage(a) - stage(b) || a.host.localeCompare(b.host, "en", { numeric: true }) || a.slot - b.slot
  );
  const lane = (spans) => [
    h("span", spans[0].module, faint(` ${spans[0].host} · slot ${spans[0].slot}`)),
    h(
      "svg.lane",
      { role: "img", "aria-label": counted(spans.length, "attempt") },
      spans.map((span) => spanBar(span, `hue-${stage(span) % 8}`, start, length)),
    ),
  ];
  const tick = (step) =>
    h(
      "span",
      { class: step % 2 === 1 && "wide" },
      step ? `+${duration((length * step) / 4e6)}` : clock(new Date(start / 1000)),
    );
  const more = lanes.length > MOST_LANES ? ` The first ${MOST_LANES} of ${number(lanes.length)} slots are shown.` : "";
  return card(
    "",
    h(
      "div.row.controls",
      choice(route, "module", "All modules", app.modules),
      choice(route, "window", "Whole period", WINDOWS),
      h("span.end", legend("failed", "failed"), legend("plain", "pale: running")),
    ),
    h("div.lanes", h("span"), h("div.axis", [0, 1, 2, 3, 4].map(tick)), lanes.slice(0, MOST_LANES).map(lane)),
    h(
      "p.faint",
      `The last ${counted(timeline.ended.length, "attempt")} to end.${more} The trace, under Report, has all of them.`,
    ),
  );
}
