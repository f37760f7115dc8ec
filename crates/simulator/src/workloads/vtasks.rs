//! Items that a head stages on a host, cores work on, and a tail gathers, under a limit of any distribution mode.
//!
//! Each stage needs the files of the one before in its `VTASK_DIR`, so a member that runs where its data is not shows.

use super::{AppPlan, Workload, any_mode, any_way};
use crate::Focus;
use crate::agent::VTASK_BYTES;
use crate::checks::{Check, Checked, Snapshot, ensure};
use crate::network::Network;
use crate::script::{Run, Step, Way, header};
use scalebox_model::*;
use scalebox_protocol::{Change, Removal, Scope};
use std::collections::BTreeMap;

const JOIN: &str = "parts";
/// A header of the app's own, which every member must get.
const ITEM: &str = "_vtask_item";

struct Vtasks {
    app: String,
    hosts: Vec<String>,
    mode: DistMode,
    parts: usize,
    way: Way,
    has_tail: bool,
    /// Every member can run on every host, so each finds the files of those before it.
    shares_files: bool,
    /// Cores also send a task out of the vtask.
    side_way: Option<Way>,
    /// Cores also send a task to another server.
    far_way: Option<Way>,
}

pub fn generate(net: &mut Network, plan: &mut AppPlan) -> Box<dyn Workload> {
    let is_unattended = net.focus.is_some_and(Focus::is_unattended);
    let mode = if is_unattended || net.rng.bool() { DistMode::HostBound } else { any_mode(net) };
    let mut vtasks = Vtasks {
        app: plan.spec.name.clone(),
        hosts: plan.hosts.clone(),
        mode,
        parts: net.rng.usize(1..3),
        way: any_way(net),
        has_tail: !net.one_in(4),
        shares_files: mode == DistMode::HostBound,
        side_way: (net.one_in(3) || net.focus == Some(Focus::Recovery)).then(|| any_way(net)),
        far_way: net.favours(Focus::Links, 10).then(|| any_way(net)),
    };
    let binds = net.one_in(4);
    vtasks.add_modules(net, plan, binds);
    if net.focus == Some(Focus::FullDisk) || !is_unattended && net.one_in(3) {
        limit_scratch(net, plan);
    }
    // These settings would excuse a failed item.
    for module in plan.spec.modules.iter_mut().filter(|_| is_unattended) {
        let faults = &mut module.faults;
        (faults.never_rerun, faults.no_quarantine, faults.max_failures) = (false, false, None);
        // Bad inputs that fail at once would put healthy slots in ERROR, which calls for a person.
        faults.task_min_seconds.take_if(|_| net.focus == Some(Focus::FullDisk));
        module.tasks_start_initial = false;
    }
    let is_everywhere = |module: &ModuleSpec| module.slots.rules.first().is_none_or(|rule| rule.pattern == HEAD_HOST);
    vtasks.shares_files |= mode == DistMode::Default && plan.spec.modules.iter().all(is_everywhere);
    // A head that names its host waits for that host's disk.
    let names_hosts = mode == DistMode::HostBound && !binds && net.one_in(4) && net.focus != Some(Focus::FullDisk);
    for item in (0..net.rng.usize(if is_unattended { 8..20 } else { 2..6 })).map(|item| format!("i{item}")) {
        let host = net.rng.choice(&vtasks.hosts).filter(|_| names_hosts);
        let mut headers = header(ITEM, &item);
        headers.extend(host.map(|host| ("to_host".into(), host.clone())));
        plan.start(if binds { "bind" } else { "head" }, &item, headers);
        if binds {
            plan.expect("bind", &item);
        }
        vtasks.expect(plan, &item);
    }
    Box::new(vtasks)
}

/// Each host has room for one or two items.
fn limit_scratch(net: &mut Network, plan: &mut AppPlan) {
    let quota = SpaceLimit { dir: "/scratch".into(), gb: net.rng.u64(VTASK_BYTES..3 * VTASK_BYTES).to_string() };
    for module in plan.spec.modules.iter_mut().filter(|module| module.admission.vtask_role.is_some()) {
        let (is_head, disk) = (module.admission.vtask_role == Some(VtaskRole::Head), &mut module.launch.disk);
        (disk.dir_quota, disk.free_space) = (vec![quota.clone()], Vec::new());
        disk.task_disk_gb = if is_head { VTASK_BYTES as f64 } else { 0.0 };
    }
}

impl Vtasks {
    fn add_modules(&self, net: &mut Network, plan: &mut AppPlan, binds: bool) {
        let member_mode = if self.mode == DistMode::Default { DistMode::Default } else { DistMode::HostBound };
        if binds {
            plan.add_module(net, "bind", DistMode::Default).launch.image = Some("builtin:wait-queue".into());
        }
        let head = &mut plan.add_module(net, "head", self.mode).admission;
        (head.vtask_role, head.vtask_size) = (Some(VtaskRole::Head), Some(net.rng.i64(1..3)));
        plan.add_module(net, "core", member_mode).admission.vtask_role = Some(VtaskRole::Core);
        if self.has_tail {
            plan.add_module(net, "tail", member_mode).admission.vtask_role = Some(VtaskRole::Tail);
        }
        plan.add_module(net, "after", DistMode::Default);
        if self.side_way.is_some() {
            plan.add_module(net, "side", member_mode);
        }
    }

    fn expect(&self, plan: &mut AppPlan, item: &str) {
        plan.inputs.insert(self.input(item));
        plan.expect("head", item);
        for part in (0..self.parts).map(|part| format!("{item}.{part}")) {
            plan.expect_counted("core", &part);
            plan.remote_tasks.extend(self.far_way.map(|_| part.clone()));
            if self.side_way.is_some() {
                plan.expect("side", &part);
            }
        }
        if self.has_tail {
            plan.expect("tail", item);
        }
        plan.expect_counted("after", item);
    }

    fn input(&self, item: &str) -> String {
        format!("/inputs/{}/{item}", self.app)
    }

    fn own_scope(run: &Run) -> Scope {
        Scope::Vtask(run.task.headers["_vtask_id"].parse().expect("a vtask's id"))
    }

    fn head(&self, run: &mut Run, item: &str) -> Step {
        let input = self.input(item);
        run.needs(run.shared_files.contains(&input), &input);
        run.report.removals.push(Removal { path: input.as_str().into(), in_scratch: false });
        run.vtask_dir.insert("staged".into());
        run.create(Self::own_scope(run), JOIN, self.parts)?;
        // A group's members go to its host. Other members find the vtask's host by themselves.
        let group = run.slot.index as usize % self.hosts.len();
        let to = if self.mode == DistMode::SlotBound { header("to_host", &self.hosts[group]) } else { Headers::new() };
        (0..self.parts).try_for_each(|part| run.send(self.way, "core", &format!("{item}.{part}"), to.clone()))
    }

    fn core(&self, run: &mut Run, item: &str) -> Step {
        run.needs(!self.shares_files || run.vtask_dir.contains("staged"), "the staged file");
        run.vtask_dir.insert(run.body());
        run.count()?;
        if let Some(way) = self.side_way {
            // After a restart elsewhere it has another target, so only the vtask's record keeps it from doubling.
            let to = if self.mode == DistMode::Default { Headers::new() } else { header("to_host", run.host) };
            run.send(way, "side", &run.body(), to)?;
        }
        if let Some(way) = self.far_way {
            run.send_far(way, &run.body())?;
        }
        if run.add(Self::own_scope(run), JOIN, -1)? == 0 {
            let to = if self.mode == DistMode::SlotBound { header("to_host", run.host) } else { Headers::new() };
            // After a restart another core may be the last, and what leaves the vtask must not double.
            run.send(self.way, if self.has_tail { "tail" } else { "after" }, item, to)?;
        }
        Ok(())
    }

    fn tail(&self, run: &mut Run, item: &str) -> Step {
        let has_parts = (0..self.parts).all(|part| run.vtask_dir.contains(&format!("{item}.{part}")));
        run.needs(self.mode == DistMode::Default && !self.shares_files || has_parts, "a core's file");
        run.send(self.way, "after", item, Headers::new())
    }
}

impl Workload for Vtasks {
    fn script(&self, run: &mut Run) -> Step {
        let body = run.body();
        let item = body.split('.').next().unwrap_or_default();
        if ["head", "core", "tail"].contains(&run.slot.module_name.as_str()) {
            run.needs(run.task.headers.get(ITEM).is_some_and(|named| named == item), ITEM);
        }
        match run.slot.module_name.as_str() {
            "bind" => run.call(Change::BindVtask).and_then(|_| run.send(Way::Deferred, "head", item, Headers::new())),
            "head" => self.head(run, item),
            "core" => self.core(run, item),
            "tail" => self.tail(run, item),
            "after" => run.count(),
            _ => Ok(()),
        }
    }

    /// Every permit is free or held by one running vtask, and no member runs before its vtask has one.
    fn audit(&self, snapshot: &Snapshot) -> Checked {
        let size = snapshot.module("head").admission.vtask_size.expect("the head has a limit");
        let mut held: BTreeMap<&str, i64> = BTreeMap::new();
        for vtask in &snapshot.vtasks {
            if vtask.status == VtaskStatus::Running {
                ensure!(vtask.permit.is_some(), Check::VtaskLimit, "vtask {} runs with no permit", vtask.id);
                *held.entry(vtask.permit.as_deref().unwrap_or_default()).or_default() += 1;
            }
            let runs = snapshot.members(vtask.id).any(|task| task.state.is_leased());
            // One member's failure frees the permit and does not stop the others.
            let has_failed = vtask.unsuccessful + vtask.awaiting_permit > 0;
            let is_idle = vtask.status == VtaskStatus::Succeeded || vtask.status == VtaskStatus::Waiting && !has_failed;
            ensure!(
                !(runs && is_idle),
                Check::VtaskLimit,
                "a member runs while vtask {} is {}",
                vtask.id,
                vtask.status
            );
        }
        for (name, free) in snapshot.semaphores.iter().filter(|(name, _)| name.contains("vtask_size:")) {
            let held = held.get(name.as_str()).copied().unwrap_or(0);
            ensure!(held <= size || snapshot.is_updated, Check::VtaskLimit, "{held} vtasks hold {name}, of {size}");
            ensure!(free + held == size, Check::NoLeak, "{name} is {free}, with {held} held of {size}");
        }
        Ok(())
    }
}
