//! From a module's settings to the request that the allocations place.

use super::{HEAD, PINNED_CORES, Size, Sizes, State, StateChange, cluster_label};
use scalebox_model::*;
use scalebox_placement::{Group, Request, Shape};
use std::collections::BTreeSet;
use std::rc::Rc;

#[derive(Default)]
pub(crate) struct Demand {
    /// What a new slot claims.
    pub resources: Resources,
    pub(super) size: Option<Rc<Size>>,
    /// Set while its tasks differ in what they ask for. The two fields above are then those of its first waiting task.
    pub(super) sizes: Option<Box<Sizes>>,
    /// Declared slots that have found no room.
    pub unplaced: BTreeSet<SlotId>,
    /// Its slots that have all of their claims.
    pub busy: u64,
    pub(super) bounds: super::ClaimBounds,
    /// The shape of a new slot without its learned memory, if it has any.
    pub(super) declared: Option<Shape>,
}

pub(super) struct Shapes {
    /// For a new slot.
    pub whole: Shape,
    pub cpu: Shape,
    all_but_cpu: Shape,
}

/// What one slot claims for a task with this request. That of a nested app runs on its lender's claim.
pub(crate) fn requested(spec: &ModuleSpec, request: &TaskRequest) -> Resources {
    if spec.slots.borrowed.is_some() {
        return Resources::new();
    }
    let mut resources = spec.needs.resources.clone();
    resources.extend(request.resources().clone());
    // A schedule sleeps for the app's whole life, and must not keep a CPU from the tasks that it emits.
    let works = !spec.launch.is_builtin(Builtin::Cron);
    if spec.needs.pin || works && spec.slots.rules.is_empty() && spec.slots.unclaimed.is_none() {
        resources.entry(CPU.into()).or_insert(Amount::ONE);
    }
    if let Some(gpus) = resources.get_mut(GPU).filter(|gpus| **gpus > Amount::ONE) {
        *gpus = Amount::whole(gpus.rounded_up());
    }
    resources.retain(|_, amount| amount.0 > 0);
    resources
}

pub(super) fn pinned_cores(needs: &Needs, resources: &Resources) -> u64 {
    resources.get(CPU).filter(|_| needs.pin).map_or(0, |cpu| cpu.rounded_up())
}

impl State {
    /// That of the module's next slot.
    pub fn wanted_size(&self, module: ModuleId) -> &Rc<Size> {
        self.module(module).live.demand.size.as_ref().expect("a module is shaped once it has its spec")
    }

    fn shapes(&self, module: ModuleId) -> &Shapes {
        &self.wanted_size(module).shapes
    }

    pub fn shape(&self, module: ModuleId) -> &Shape {
        &self.shapes(module).whole
    }

    pub fn cpu_shape(&self, module: ModuleId) -> &Shape {
        self.wanted_size(module).cpu_shape()
    }

    /// The slots on the host that may be in the way of a new one of the module. Where only CPU is short, the warm ones
    /// are not, and they are most.
    pub fn obstacles(&self, module: ModuleId, host: HostId) -> Vec<SlotId> {
        let is_pinned = self.module(module).live.spec.needs.pin;
        match !is_pinned && self.cell().fits(&self.shapes(module).all_but_cpu, host) {
            true => self.host(host).live.busy_slots.iter().copied().collect(),
            false => self.claimants(host).collect(),
        }
    }

    /// Call it when the app has a new spec. Other apps' modules may avoid its own.
    pub fn shape_app(&mut self, app: AppId) {
        let own = &self.catalog.apps[&app].live.modules;
        let avoids_it =
            |id: &&ModuleId| self.catalog.modules[*id].live.spec.needs.avoid.iter().any(|name| own.contains_key(name));
        let affected = own.values().chain(self.catalog.avoiders.iter().filter(avoids_it));
        for module in affected.copied().collect::<BTreeSet<_>>() {
            self.shape_module(module);
            for slot in self.catalog.modules[&module].live.slots.running.clone() {
                self.rebook(slot);
            }
        }
    }

    pub fn shape_module(&mut self, id: ModuleId) {
        let spec = self.catalog.modules[&id].live.spec.clone();
        self.catalog.modules.live(&id).demand.sizes = None;
        let size = self.size_of(id, &TaskRequest::default());
        self.set_wanted_size(id, size);
        let has_learned = self.learned_claim(id, &TaskRequest::default()).is_some();
        let declared = has_learned.then(|| self.shape_with(id, &requested(&spec, &TaskRequest::default())));
        self.catalog.modules.live(&id).demand.declared = declared;
        self.index_sizes(id);
        self.stop_waiting(id);
        self.note(StateChange::Module(id));
        self.allocations.measured.remove(&id);
        if spec.service.is_some() || spec.needs.best_effort || spec.slots.autoscaling.is_some() {
            self.allocations.measured.insert(id);
        }
    }

    pub(super) fn shapes_with(&mut self, id: ModuleId, resources: &Resources) -> Shapes {
        if resources.contains_key(GPU) {
            self.offer_spare_devices(self.catalog.modules[&id].app);
        }
        let whole = self.shape_with(id, resources);
        let (cpu, rest): (Resources, _) = resources.clone().into_iter().partition(|(name, _)| name == CPU);
        Shapes { whole, cpu: self.unconstrained_shape(id, cpu), all_but_cpu: self.shape_with(id, &rest) }
    }

    /// The module's rules around these amounts.
    pub(super) fn shape_with(&mut self, id: ModuleId, resources: &Resources) -> Shape {
        let spec = &self.catalog.modules[&id].live.spec;
        let (needs, mut resources) = (&spec.needs, resources.clone());
        resources.insert(PINNED_CORES.into(), Amount::whole(pinned_cores(needs, &resources)));
        let mut require = needs.require.clone();
        if spec.slots.rules.is_empty() {
            require.insert(cluster_label(&spec.cluster), vec![String::new()]);
        }
        let narrowed =
            resources.contains_key(GPU).then(|| self.narrowed_devices(self.catalog.modules[&id].app)).flatten();
        let request = Request {
            only_devices: narrowed.map(|devices| (HEAD, devices)),
            resources,
            require,
            prefer: needs.prefer.clone(),
            group: Some(self.group(id)),
            avoid: needs.avoid.iter().flat_map(|name| self.avoided(id, name)).map(|other| self.group(other)).collect(),
            spread: needs.spread.clone(),
            max_per_host: needs.max_per_host,
            priority: needs.priority,
            best_effort: needs.best_effort,
        };
        self.allocations.cell.shape(&request)
    }

    fn group(&self, module: ModuleId) -> Group {
        Group { id: module.0, name: self.module(module).live.spec.name.clone() }
    }

    pub fn avoided(&self, module: ModuleId, name: &str) -> Vec<ModuleId> {
        match self.app(self.module(module).app).live.modules.get(name) {
            Some(own) => vec![*own],
            None => self.catalog.apps.values().filter_map(|app| app.live.modules.get(name).copied()).collect(),
        }
    }

    /// A shape with the module's priority and none of its constraints.
    pub(super) fn unconstrained_shape(&mut self, id: ModuleId, resources: Resources) -> Shape {
        let needs = &self.catalog.modules[&id].live.spec.needs;
        let (priority, best_effort) = (needs.priority, needs.best_effort);
        self.allocations.cell.shape(&Request { resources, priority, best_effort, ..Request::default() })
    }
}
