// An app as a graph of its modules.

const NODE = { least: 186, most: 250, height: 142, gap: 44, rowGap: 18, margin: 20 };

/** A module stands one layer after the last earlier module that feeds it. Edges against the file's order loop back. */
function layersOf(modules) {
  const [layers, layerOf] = [[], new Map()];
  for (const module of modules) {
    const feeders = module.sources.filter((source) => layerOf.has(source)).map((source) => layerOf.get(source));
    // With no known source yet, its place in the file is the best guess.
    const layer = feeders.length
      ? Math.max(...feeders) + 1
      : total(module.tasks) && !modules[0].router
      ? 0
      : layers.length;
    layerOf.set(module.name, layer);
    (layers[layer] ??= []).push(module);
  }
  return layers;
}

/** Layers run from left to right, or downwards where they would not fit. */
function layOut(layers, room) {
  const fitting = (count, gap) => Math.floor((room - gap * (count - 1)) / count);
  const downwards = room < 640 && layers.length > 1;
  if (downwards && layers.some((layer) => fitting(layer.length, NODE.rowGap) < NODE.least)) {
    layers = layers.flat().map((module) => [module]);
  }
  const widest = Math.max(...layers.map((layer) => layer.length));
  const width = Math.min(
    NODE.most,
    Math.max(NODE.least, downwards ? fitting(widest, NODE.rowGap) : fitting(layers.length, NODE.gap)),
  );
  const [along, across] = downwards ? [NODE.height, width] : [width, NODE.height];
  const places = new Map();
  layers.forEach((layer, depth) =>
    layer.forEach((module, index) => {
      const side = NODE.margin + (index + (widest - layer.length) / 2) * (across + NODE.rowGap);
      places.set(module.name, { depth, start: depth * (along + NODE.gap), side });
    })
  );
  const extent = [
    layers.length * (along + NODE.gap) - NODE.gap,
    widest * (across + NODE.rowGap) - NODE.rowGap + 2 * NODE.margin,
  ];
  return { places, along, across, extent, turn: (pair) => (downwards ? pair.toReversed() : pair) };
}

function edgePath({ along, across, turn, extent }, from, to) {
  const at = (...pair) => turn(pair).join(",");
  if (to.depth === from.depth + 1) {
    const [start, end, a, b] = [from.start + along, to.start - 2, from.side + across / 2, to.side + across / 2];
    return `M${at(start, a)} C${at(start + NODE.gap / 2, a)} ${at(end - NODE.gap / 2, b)} ${at(end, b)}`;
  }
  // Any other edge goes round the outside: forwards on one side, and back on the other.
  const [start, end] = [from.start + along * 0.65, to.start + along * 0.35];
  const [lane, offset] = to.depth > from.depth ? [1, -1] : [extent[1] - 1, across + 1];
  return `M${at(start, from.side + offset)} L${at(start, lane)} L${at(end, lane)} L${at(end, to.side + offset)}`;
}

function activityBars(activity, steps) {
  const top = Math.max(1, ...activity.map(([succeeded, failed]) => succeeded + failed));
  const bar = (kind, x, base, height) =>
    height > 0 && h(`rect.${kind}`, { x, y: top - base - height, width: 0.85, height });
  const bars = activity.map((
    [succeeded, failed],
    step,
  ) => [bar("succeeded", step, 0, succeeded), bar("failed", step, succeeded, failed)]);
  return h("svg.bars", { viewBox: `0 0 ${steps} ${top}`, preserveAspectRatio: "none", "aria-hidden": "true" }, bars);
}

function moduleNode(report, module, steps, css) {
  const { name, tasks } = module;
  const isBottleneck = report.bottleneck === name && report.modules.length > 1;
  const mark = isBottleneck
    ? badge("bottleneck", "warn")
    : faint(module.router ? "router" : counted(module.slots_on || module.slots_used, "slot"));
  const speed = module.present_per_second ?? module.per_second;
  return h(
    "a.node",
    {
      href: `#${withQuery(`/apps/${report.app_id}/tasks`, { module: name })}`,
      class: isBottleneck && "bottleneck",
      css,
    },
    h("div", h("strong", { title: name }, name), mark),
    progress(tasks),
    h(
      "div",
      h("span", `${brief(tasks.succeeded)} of ${brief(total(tasks))} done`),
      tasks.failed > 0 && h("span.toned.bad", `${brief(tasks.failed)} failed`),
    ),
    h("div", faint(`${brief(tasks.running)} running`), faint(`${brief(waiting(tasks))} waiting`)),
    activityBars(module.activity, steps),
    h(
      "div",
      h("span", module.attempts ? rate(speed) : "not started"),
      module.seconds_left != null
        ? h("span", `${duration(Math.ceil(module.seconds_left))} left`)
        : module.attempts > 0 && faint(`${duration(module.mean_run_seconds)} each`),
    ),
  );
}

function graph(report) {
  const layout = layOut(layersOf(report.modules), document.querySelector("main").clientWidth - 76);
  const { places, turn } = layout;
  const box = (position, lengths) => {
    const [left, top, width, height] = [...turn(position), ...turn(lengths)].map((length) => `${length}px`);
    return { left, top, width, height };
  };
  const steps = Math.max(1, ...report.modules.map((module) => module.activity.length));
  const running = new Set(report.modules.filter((module) => module.tasks.running).map((module) => module.name));
  const edges = report.modules.flatMap(({ name, sources }) =>
    sources.map((source) =>
      h("path.edge", {
        class: running.has(source) && "flowing",
        d: edgePath(layout, places.get(source), places.get(name)),
        "marker-end": "url(#arrow)",
      })
    )
  );
  const nodes = report.modules.map((module) => {
    const { start, side } = places.get(module.name);
    return moduleNode(report, module, steps, box([start, side], [layout.along, layout.across]));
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
    h("div.graph", { css: box([0, 0], layout.extent) }, h("svg", { "aria-hidden": "true" }, arrow, edges), nodes),
  );
}
