// An app as a graph of its modules.

const NODE = { least: 186, most: 250, height: 142, gap: 44, rowGap: 18, bandGap: 44, margin: 20 };
/** So that the first attempts are no bar as wide as the node. */
const LEAST_STEPS = 16;

/** A module stands one layer after the last earlier module that feeds it. Edges against the file's order loop back. */
function layersOf(modules) {
  const [layers, layerOf] = [[], new Map()];
  const feeding = new Set(modules.flatMap((module) => module.sources));
  for (const module of modules) {
    const feeders = module.sources.filter((source) => layerOf.has(source)).map((source) => layerOf.get(source));
    const isEntrance = total(module.tasks) > 0 && feeding.has(module.name) && !modules[0].router;
    // With no known source yet, its place in the file is the best guess.
    const layer = feeders.length ? Math.max(...feeders) + 1 : isEntrance ? 0 : layers.length;
    layerOf.set(module.name, layer);
    (layers[layer] ??= []).push(module);
  }
  return layers;
}

/** Layers run from left to right, and go on in a further band below where they would not fit. */
function layOut(layers, room) {
  const fitting = Math.max(Math.floor((room - 2 * NODE.margin + NODE.gap) / (NODE.least + NODE.gap)), 1);
  const columns = Math.ceil(layers.length / Math.ceil(layers.length / fitting));
  const width = Math.max(Math.min((room - 2 * NODE.margin + NODE.gap) / columns - NODE.gap, NODE.most), NODE.least);
  const [places, rowStep] = [new Map(), NODE.height + NODE.rowGap];
  let top = NODE.margin;
  for (let first = 0; first < layers.length; first += columns) {
    const band = layers.slice(first, first + columns);
    const rows = Math.max(...band.map((layer) => layer.length));
    const bottom = top + rows * rowStep - NODE.rowGap;
    band.forEach((layer, column) =>
      layer.forEach((module, row) => {
        const [x, y] = [NODE.margin + column * (width + NODE.gap), top + (row + (rows - layer.length) / 2) * rowStep];
        places.set(module.name, { x, y, column, top, bottom });
      })
    );
    top = bottom + NODE.bandGap;
  }
  const extent = [columns * (width + NODE.gap) - NODE.gap + 2 * NODE.margin, top - NODE.bandGap + NODE.margin];
  return { places, width, extent };
}

function edgePath(width, from, to) {
  const [start, end, a, b] = [from.x + width, to.x - 2, from.y + NODE.height / 2, to.y + NODE.height / 2];
  if (to.top === from.top && to.column === from.column + 1) {
    return `M${start},${a} C${start + NODE.gap / 2},${a} ${end - NODE.gap / 2},${b} ${end},${b}`;
  }
  if (to.column === from.column && to.y === from.y + NODE.height + NODE.bandGap) {
    return `M${from.x + width / 4},${from.y + NODE.height} V${to.y - 2}`;
  }
  // Any other edge keeps to the gaps: it passes above the band that it leads to, or below it if it leads back.
  const leadsBack = to.top < from.top || (to.top === from.top && to.column <= from.column);
  const reach = NODE.margin - 2;
  return `M${start},${a} h${reach / 2} V${leadsBack ? to.bottom + reach : to.top - reach} H${to.x - reach} V${b} H${end}`;
}

function activityBars(activity, steps) {
  const top = Math.max(1, ...activity.map(([succeeded, failed]) => succeeded + failed));
  const bar = (kind, x, base, height) =>
    height > 0 && h(`rect.${kind}`, { x, y: top - base - height, width: 0.85, height });
  const bars = activity.map(([good, bad], step) => [bar("succeeded", step, 0, good), bar("failed", step, good, bad)]);
  return h("svg.bars", { viewBox: `0 0 ${steps} ${top}`, preserveAspectRatio: "none", "aria-hidden": "true" }, bars);
}

function moduleNode(report, module, steps, css) {
  const { name, tasks } = module;
  const isBottleneck = report.bottleneck === name && report.modules.length > 1;
  const kind = module.router ? "router" : counted(module.slots_on || module.slots_used, "slot");
  const whole = module.tasks_to_come ? `~${brief(total(tasks) + module.tasks_to_come)}` : brief(total(tasks));
  const speed = module.present_per_second ?? module.per_second;
  return h(
    "a.node",
    {
      href: `#${withQuery(`/apps/${report.app_id}/tasks`, { module: name })}`,
      class: isBottleneck && "bottleneck",
      css,
    },
    h("div", h("strong", { title: name }, name), faint(kind)),
    isBottleneck && badge("bottleneck", "warn"),
    progress(tasks, module.tasks_to_come),
    h(
      "div",
      h("span", `${brief(tasks.succeeded)} of ${whole} done`),
      tasks.failed > 0 && h("span.toned.bad", `${brief(tasks.failed)} failed`),
    ),
    h(
      "div",
      faint(tasks.cached > 0 && !tasks.running ? `${brief(tasks.cached)} cached` : `${brief(tasks.running)} running`),
      faint(
        tasks.blocked > 0 && tasks.blocked === waiting(tasks)
          ? `${brief(tasks.blocked)} blocked`
          : `${brief(waiting(tasks))} waiting`,
      ),
    ),
    activityBars(module.activity, steps),
    h(
      "div",
      h("span", module.attempts ? (speed ? rate(speed) : "–") : tasks.running ? "none has ended" : "not started"),
      module.seconds_left != null
        ? h("span", `${duration(Math.ceil(module.seconds_left))} left`)
        : module.attempts > 0 && faint(`${duration(module.mean_run_seconds)} each`),
    ),
  );
}

function graph(report) {
  const { places, width, extent } = layOut(layersOf(report.modules), document.querySelector("main").clientWidth - 76);
  const box = (...lengths) => {
    const [left, top, width, height] = lengths.map((length) => `${length}px`);
    return { left, top, width, height };
  };
  const steps = Math.max(LEAST_STEPS, ...report.modules.map((module) => module.activity.length));
  const running = new Set(report.modules.filter((module) => module.tasks.running).map((module) => module.name));
  const edges = report.modules.flatMap(({ name, sources }) =>
    sources.map((source) =>
      h("path.edge", {
        class: running.has(source) && "flowing",
        d: edgePath(width, places.get(source), places.get(name)),
        "marker-end": "url(#arrow)",
      })
    )
  );
  const nodes = report.modules.map((module) => {
    const { x, y } = places.get(module.name);
    return moduleNode(report, module, steps, box(x, y, width, NODE.height));
  });
  const arrow = h("marker", {
    id: "arrow",
    viewBox: "0 0 8 8",
    refX: 6,
    refY: 4,
    markerWidth: 4.5,
    markerHeight: 4.5,
    orient: "auto",
  }, h("path", { d: "M0 0L8 4L0 8z" }));
  return h(
    "div.scroll",
    h("div.graph", { css: box(0, 0, ...extent) }, h("svg", { "aria-hidden": "true" }, arrow, edges), nodes),
  );
}
