// Hosts, and the events of the whole server.

const COMPARED_APPS = 5;
const USES = [["requested", "running", "claimed"], ["reserved", "warn", "reserved"], ["used", "good", "used"]];

function resourceMeters(host) {
  const meters = Object.entries(host.resources).map(([name, capacity]) => {
    const amounts = USES.map(([, , field]) => host[field][name] ?? (field === "used" ? null : 0));
    const bar = ([, tone], index) =>
      h("i", { class: tone, css: { width: `${Math.min((100 * (amounts[index] ?? 0)) / (capacity || 1), 100)}%` } });
    const figures = amounts.map((amount) => (amount == null ? "–" : rounded(amount))).join(" / ");
    return [h("span", name), h("div.meter", USES.map(bar)), h("span", figures, faint(` of ${rounded(capacity)}`))];
  });
  return h("div.meters", meters);
}

/** A slot in ERROR may well be its module's fault, so alone it makes no host sick. */
const troubleMark = (troubles) =>
  troubles.every((trouble) => trouble.status === "ERROR") ? ["slot error", "warn"] : ["sick", "bad"];

function hostActions(host, troubled) {
  const path = `/hosts/${encodeURIComponent(`${host.name}.${host.cluster}`)}`;
  return spaced([
    troubled.some(needsRecovery) && action("Recover", `${path}/recover`),
    host.drained ? action("Undrain", `${path}/undrain`) : action("Drain", `${path}/drain`),
  ]);
}

/** By host: its slots that need recovering, and how it does worse than other hosts in the newest active apps. */
async function hostTroubles() {
  const [slots, apps] = await Promise.all([get("/slots", { troubled: true, limit: 1000 }), list("/apps")]);
  const reports = await Promise.all(
    apps.items.filter(isActive).slice(-COMPARED_APPS).map((app) => get(`/apps/${app.id}/report`)),
  );
  const concerns = reports.flatMap(({ app_id, hosts }) =>
    hosts.filter((row) => row.concern).map((row) => ({ ...row, app_id, reason: `it ${row.concern}` }))
  );
  return Map.groupBy([...slots.items.filter(needsRecovery), ...concerns], (trouble) => trouble.host);
}

function troubleNotice(trouble) {
  const { app_id, host, module, reason } = trouble;
  const place = link(`/apps/${app_id}`, {}, `${host} in ${module} of app ${app_id}`);
  return notice(...troubleMark([trouble]), place, ": ", prose(excerpt(reason, 400)));
}

/** Why hosts that SSH or a batch system should bring are not there. */
function clusterNotices({ name, problem, agents, backend, jobs }) {
  const system = backend?.type === "slurm" ? "Slurm" : "Batch";
  const absent = agents.filter((agent) => agent.problem && !agent.up).slice(0, 10);
  const byState = Map.groupBy(jobs.filter((job) => job.state !== "joined"), (job) => job.state);
  return [
    problem && notice(system, "bad", `${name}: `, prose(excerpt(problem, 400))),
    [...byState].map(([state, alike]) => notice(system, "plain", `${counted(alike.length, "job")} of ${name}: ${state}`)),
    absent.map((agent) => notice("SSH", "bad", `${agent.host} of ${name}: `, prose(excerpt(agent.problem, 400)))),
  ];
}

async function hostsPage(route) {
  const [{ items }, clusters, troubles] = await Promise.all([list("/hosts"), get("/clusters"), hostTroubles()]);
  const troubled = (host) => troubles.get(host.name) ?? [];
  const needsCare = (host) => host.status === "lost" || host.status === "away" || troubled(host).length > 0;
  const hosts = items.toSorted((a, b) =>
    needsCare(b) - needsCare(a) || a.name.localeCompare(b.name, "en", { numeric: true })
  );
  const page = sortedPage(hosts, route);
  const labels = (host) => Object.entries(host.labels).map((pair) => pair.join("="));
  const legends = () => USES.map(([use, tone]) => legend(tone, use));
  const columns = [
    [
      "Host",
      (host) => [
        h("strong", host.name),
        h("div.faint.wide", excerpt([host.cluster, host.machine, host.address, ...labels(host)].filter(Boolean).join(" · "), 70)),
      ],
    ],
    [
      "Status",
      (host) =>
        spaced([
          badge(host.status),
          host.drained && badge("drained"),
          troubled(host).length > 0 && badge(...troubleMark(troubled(host))),
        ]),
    ],
    ["Slots", (host) => host.slots_on, "number wide"],
    ["Running", (host) => host.tasks_running, "number wide"],
    [legends(), resourceMeters, "full"],
    ["", (host) => hostActions(host, troubled(host)), "number"],
  ];
  const count = (holds) => number(items.filter(holds).length);
  const sum = (field) => items.reduce((all, host) => all + host[field], 0);
  return [
    heading("Hosts"),
    h(
      "div.tiles",
      tile("Up", `${count((host) => host.status === "up")} of ${number(items.length)}`),
      tile("In trouble", count(needsCare)),
      tile("Drained", count((host) => host.drained)),
      tile("Busy slots", `${number(sum("tasks_running"))} of ${number(sum("slots_on"))}`),
    ),
    notices("Needs attention", [
      [...troubles.values()].slice(0, 10).map((all) => troubleNotice(all.at(-1))),
      clusters.map(clusterNotices),
    ]),
    card("", h("div.narrow", legends()), table(columns, page.rows, "No hosts."), page.links),
  ];
}

const eventsPage = async () => [heading("Events"), card("", eventTable(await get("/events/latest"), true))];
