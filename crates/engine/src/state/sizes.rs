//! Modules whose tasks differ in what they ask for, or are gangs. Such a module is *mixed*. It keeps its ready requests
//! by size, to find the largest that fits, and its lanes by their first tasks, to find the task that is next in order.

use super::{Candidate, Lane, Micros, Shapes, State, StateChange, Stored, Target, Task, requested, seconds};
use scalebox_model::*;
use scalebox_placement::Shape;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::rc::Rc;

/// Tasks can name any number of resources that do not exist. Beyond this many names, they share one.
const RESOURCE_NAMES_KEPT: usize = 256;
const UNKNOWN_RESOURCE: &str = "of a resource that no host offers";

/// A request, completed from its module's settings.
pub(crate) struct Size {
    pub request: TaskRequest,
    /// What one slot claims.
    pub resources: Resources,
    /// How many slots a task takes at once.
    pub members: u64,
    pub(super) shapes: Shapes,
}

impl Size {
    pub fn shape(&self) -> &Shape {
        &self.shapes.whole
    }

    /// For an idle slot, which needs only its CPU back.
    pub fn cpu_shape(&self) -> &Shape {
        &self.shapes.cpu
    }

    pub fn is_gang(&self) -> bool {
        self.members > 1
    }

    pub fn bulk(&self) -> Bulk {
        bulk_of(&self.resources)
    }
}

pub(crate) fn bulk_of(resources: &Resources) -> Bulk {
    [GPU, CPU, MEMORY].map(|name| resources.get(name).copied().unwrap_or_default())
}

/// `gpu`, `cpu` and `mem_gb`, in the order in which they make a request large.
pub(crate) type Bulk = [Amount; 3];

/// A task's place in its module's order.
pub(crate) type TaskKey = (Vec<u8>, TaskId);

struct Front {
    /// No task of the lane comes before this.
    key: TaskKey,
    /// Otherwise the store must be asked for the lane's first task.
    is_exact: bool,
}

pub(crate) struct Sizes {
    /// The module's constraints, with no amounts.
    pub rules: Shape,
    /// Each request that has ready tasks, and in how many lanes.
    ready: BTreeMap<TaskRequest, (Rc<Size>, usize)>,
    by_bulk: BTreeSet<(Bulk, TaskRequest)>,
    /// How many lanes hold gangs.
    gang_lanes: usize,
    fronts: BTreeMap<Lane, Front>,
    order: BTreeSet<(TaskKey, Lane)>,
    /// Lanes whose request no host could meet. They are in neither order until a host or a quota changes.
    parked: BTreeSet<Lane>,
    parked_in_epoch: u64,
    /// How many lanes have a target or hold their permits.
    special_lanes: usize,
    /// The first waiting task, for which the module makes room.
    first: Option<(Lane, TaskId)>,
}

impl Sizes {
    pub fn get(&self, request: &TaskRequest) -> Option<&Rc<Size>> {
        self.ready.get(request).map(|(size, _)| size)
    }

    pub fn first(&self) -> Option<&(Lane, TaskId)> {
        self.first.as_ref()
    }

    /// The lanes that are not parked, roughly in the order of their first tasks.
    pub fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.order.iter().map(|(_, lane)| lane)
    }

    pub fn lane_count(&self) -> usize {
        self.fronts.len()
    }

    pub fn parked(&self) -> &BTreeSet<Lane> {
        &self.parked
    }

    pub fn has_gangs(&self) -> bool {
        self.gang_lanes > 0
    }

    pub fn has_special_lanes(&self) -> bool {
        self.special_lanes > 0
    }

    pub fn asks_for_gpus(&self) -> bool {
        self.by_bulk.last().is_some_and(|([gpus, ..], _)| gpus.0 > 0)
    }

    /// The sizes that are within `free`, the largest first. Each step skips a whole run of those that are not.
    pub fn within(&self, free: Bulk) -> impl Iterator<Item = &Rc<Size>> {
        let above = |[gpu, cpu, memory]: Bulk| ([gpu, cpu, Amount(memory.0.saturating_add(1))], TaskRequest::default());
        let mut end = above(free);
        std::iter::from_fn(move || {
            loop {
                let next @ ([gpu, cpu, memory], request) = self.by_bulk.range(..&end).next_back()?;
                if *cpu > free[1] || *memory > free[2] {
                    end = above([*gpu, free[1].min(*cpu), free[2]]);
                } else {
                    end = next.clone();
                    return self.get(request);
                }
            }
        })
    }

    fn add_lane(&mut self, lane: &Lane, size: Rc<Size>, front: Front) {
        self.by_bulk.insert((size.bulk(), lane.request.clone()));
        self.gang_lanes += usize::from(size.is_gang());
        self.ready.entry(lane.request.clone()).or_insert((size, 0)).1 += 1;
        self.special_lanes += usize::from(is_special(lane));
        self.order.insert((front.key.clone(), lane.clone()));
        self.fronts.insert(lane.clone(), front);
    }

    fn remove_lane(&mut self, lane: &Lane) {
        let front = self.fronts.remove(lane).expect("a lane with tasks is indexed");
        self.order.remove(&(front.key, lane.clone()));
        self.parked.remove(lane);
        self.special_lanes -= usize::from(is_special(lane));
        let (size, lanes) = self.ready.get_mut(&lane.request).expect("a lane's request is indexed");
        *lanes -= 1;
        self.gang_lanes -= usize::from(size.is_gang());
        if *lanes == 0 {
            self.by_bulk.remove(&(size.bulk(), lane.request.clone()));
            self.ready.remove(&lane.request);
        }
    }

    fn set_front(&mut self, lane: &Lane, key: TaskKey) {
        let front = self.fronts.get_mut(lane).expect("a lane with tasks is indexed");
        let old = std::mem::replace(front, Front { key: key.clone(), is_exact: true });
        if self.order.remove(&(old.key, lane.clone())) {
            self.order.insert((key, lane.clone()));
        }
    }
}

fn is_special(lane: &Lane) -> bool {
    lane.admitted || lane.target != Target::Any
}

impl State {
    /// None unless the module is mixed.
    pub fn sizes(&self, id: ModuleId) -> Option<&Sizes> {
        self.module(id).live.demand.sizes.as_deref()
    }

    pub fn is_mixed(&self, id: ModuleId) -> bool {
        self.sizes(id).is_some()
    }

    fn sizes_mut(&mut self, id: ModuleId) -> &mut Sizes {
        self.catalog.modules.live(&id).demand.sizes.as_mut().expect("the module is mixed")
    }

    /// The request that a slot was started for. For a slot that is yet to start, that of the first waiting task.
    pub fn request_at(&self, candidate: Candidate) -> &TaskRequest {
        match candidate.slot.and_then(|slot| self.slot(slot).claim.as_ref()) {
            Some(claim) => &claim.request,
            None => &self.wanted_size(candidate.module).request,
        }
    }

    /// Whether the slot has the amounts that this request asks for.
    pub fn is_sized_for(&self, id: SlotId, request: &TaskRequest) -> bool {
        let slot = self.slot(id);
        let Some(claim) = &slot.claim else { return false };
        // Gangs of different sizes may have different learned claims.
        let size = || self.sizes(slot.module).filter(|_| self.is_learning(id)).and_then(|sizes| sizes.get(request));
        claim.request.resources() == request.resources() && size().is_none_or(|size| size.resources == claim.resources)
    }

    /// Whether it has those that its module's next slot would have.
    pub fn is_of_wanted_size(&self, id: SlotId) -> bool {
        self.is_sized_for(id, &self.wanted_size(self.slot(id).module).request)
    }

    /// A router only passes tasks on, so their requests are meant for another module.
    pub fn read_request(&self, id: ModuleId, headers: &Headers, fields: &Fields) -> Result<TaskRequest, String> {
        let module = &self.module(id).live;
        let request = TaskRequest::of_task(headers, fields, &module.spec.needs.resource_fields)?;
        Ok(if module.is_router { TaskRequest::default() } else { request })
    }

    /// How long a task with this request may run.
    pub fn time_limit(&self, module: ModuleId, request: &TaskRequest) -> Option<Micros> {
        let of_module = || self.module(module).live.spec.launch.task_max_seconds.map(seconds);
        request.max_ms().map(|time| time * super::MILLISECOND).or_else(of_module).filter(|limit| *limit > 0)
    }

    /// How many slots a task with this request takes at once.
    pub fn members(&self, module: ModuleId, request: &TaskRequest) -> u64 {
        request.gang().or(self.module(module).live.spec.needs.gang).map_or(1, u64::from)
    }

    pub fn size_of(&mut self, id: ModuleId, request: &TaskRequest) -> Rc<Size> {
        if let Some(size) = self.sizes(id).and_then(|sizes| sizes.get(request)) {
            return size.clone();
        }
        let mut resources = requested(&self.module(id).live.spec, request);
        let known = self.cell().resource_names();
        if known.len() >= RESOURCE_NAMES_KEPT && request.resources().keys().any(|name| !known.contains(name)) {
            resources = [(UNKNOWN_RESOURCE.into(), Amount::ONE)].into();
        }
        let members = self.members(id, request);
        if self.learns_memory(id, request) {
            let learned = self.memory_to_claim(id, &resources, members);
            resources.extend((learned.0 > 0).then(|| (MEMORY.into(), learned)));
        }
        Rc::new(Size { request: request.clone(), members, shapes: self.shapes_with(id, &resources), resources })
    }

    /// Builds the module's indexes, if it is mixed.
    pub(super) fn index_sizes(&mut self, id: ModuleId) {
        if !self.has_own_requests(id) {
            return;
        }
        let sizes = Sizes {
            rules: self.shape_with(id, &Resources::new()),
            ready: BTreeMap::new(),
            by_bulk: BTreeSet::new(),
            gang_lanes: 0,
            fronts: BTreeMap::new(),
            order: BTreeSet::new(),
            parked: BTreeSet::new(),
            parked_in_epoch: 0,
            special_lanes: 0,
            first: None,
        };
        self.catalog.modules.live(&id).demand.sizes = Some(Box::new(sizes));
        for lane in Vec::from_iter(self.ready_lanes(id).map(|(lane, _)| lane.clone())) {
            let size = self.size_of(id, &lane.request);
            self.sizes_mut(id).add_lane(&lane, size, Front { key: TaskKey::default(), is_exact: false });
        }
    }

    /// Whether a ready task or a slot has a request of its own, or all tasks are gangs.
    pub fn has_own_requests(&self, id: ModuleId) -> bool {
        let mut slots = self.module(id).live.slots.running.iter();
        self.members(id, &TaskRequest::default()) > 1
            || slots.any(|slot| self.slot(*slot).claim.as_ref().is_some_and(|claim| !claim.request.is_default()))
            || self.ready_lanes(id).any(|(lane, _)| !lane.request.is_default())
    }

    /// Call it when a lane's count has changed to `count`. `task` is the first of those that have come or gone.
    pub(super) fn count_sized(&mut self, task: &Task, delta: i64, count: u64) {
        let (id, lane) = (task.module, &task.lane);
        if !self.is_mixed(id) {
            if !lane.request.is_default() {
                self.shape_module(id);
            }
            return;
        }
        let key = || (task.sort_key.clone(), task.id);
        let sizes = self.sizes_mut(id);
        let was_first = delta < 0 && sizes.first.as_ref().is_some_and(|(_, first)| *first == task.id);
        match sizes.fronts.get_mut(lane) {
            None => {
                let size = self.size_of(id, &lane.request);
                self.sizes_mut(id).add_lane(lane, size, Front { key: key(), is_exact: true });
                self.set_saturated(id, false);
            }
            Some(_) if count == 0 => sizes.remove_lane(lane),
            Some(front) if delta < 0 => front.is_exact &= front.key.1 != task.id,
            Some(front) if (&task.sort_key, task.id) < (&front.key.0, front.key.1) => {
                sizes.set_front(lane, key());
                self.set_saturated(id, false);
            }
            Some(_) => {}
        }
        if was_first {
            self.note(StateChange::HolderNeedsLess(id));
        }
    }

    /// The lane whose first task is next in the module's order, from the start or behind `after`.
    pub fn next_in_order(&mut self, id: ModuleId, after: Option<&(TaskKey, Lane)>) -> Stored<Option<(TaskKey, Lane)>> {
        loop {
            let sizes = self.sizes(id).expect("the module is mixed");
            let from = after.map_or(Bound::Unbounded, Bound::Excluded);
            let Some(next) = sizes.order.range((from, Bound::Unbounded)).next().cloned() else { return Ok(None) };
            if sizes.fronts[&next.1].is_exact {
                return Ok(Some(next));
            }
            let first = self.store.ready_tasks(id, &next.1, 1)?.pop().expect("a lane that is counted has a task");
            self.sizes_mut(id).set_front(&next.1, (first.sort_key, first.id));
        }
    }

    /// Makes this the task that the module waits for. Its wait counts from now.
    pub fn set_first_waiting(&mut self, id: ModuleId, first: Option<(Lane, TaskId)>) {
        let sizes = self.sizes_mut(id);
        if sizes.first == first {
            return;
        }
        let size = first.as_ref().and_then(|(lane, _)| sizes.get(&lane.request)).cloned();
        sizes.first = first;
        self.wait_afresh(id);
        if let Some(size) = size {
            self.set_wanted_size(id, size);
        }
    }

    pub(super) fn set_wanted_size(&mut self, id: ModuleId, size: Rc<Size>) {
        let demand = &mut self.catalog.modules.live(&id).demand;
        if demand.resources != size.resources {
            demand.resources = size.resources.clone();
        }
        demand.size = Some(size);
    }

    /// Sets a lane aside whose request no host could meet, so that it costs the others nothing.
    pub fn park(&mut self, id: ModuleId, place: &(TaskKey, Lane)) {
        let epoch = self.watchers.epoch;
        let sizes = self.sizes_mut(id);
        let (size, _) = &sizes.ready[&place.1.request];
        sizes.by_bulk.remove(&(size.bulk(), size.request.clone()));
        sizes.order.remove(place);
        sizes.parked.insert(place.1.clone());
        sizes.parked_in_epoch = epoch;
    }

    /// Brings the parked lanes back if a host or a quota has changed since.
    pub fn review_parked(&mut self, id: ModuleId) {
        let epoch = self.watchers.epoch;
        let sizes = self.sizes_mut(id);
        if sizes.parked_in_epoch == epoch {
            return;
        }
        for lane in std::mem::take(&mut sizes.parked) {
            let (size, _) = &sizes.ready[&lane.request];
            sizes.by_bulk.insert((size.bulk(), lane.request.clone()));
            sizes.order.insert((sizes.fronts[&lane].key.clone(), lane));
        }
    }
}
