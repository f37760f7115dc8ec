//! Examples, and random histories judged by a checker that shares no code with the cell.

use fastrand::Rng;
use scalebox_model::{Amount, HostId, Resources};
use scalebox_placement::*;
use std::collections::BTreeMap;

fn amounts(pairs: &[(&str, f64)]) -> Resources {
    pairs.iter().map(|(name, units)| (name.to_string(), Amount::from_f64(*units))).collect()
}

fn cell_of(hosts: &[&[(&str, f64)]]) -> Cell {
    let mut cell = Cell::new(Policy::Default);
    for (id, resources) in (0..).zip(hosts) {
        cell.set_host(HostId(id), Host { name: format!("n{id}"), resources: amounts(resources), ..Host::default() });
    }
    cell
}

fn shape(cell: &mut Cell, resources: &[(&str, f64)], priority: i64) -> Shape {
    cell.shape(&Request { resources: amounts(resources), priority, ..Request::default() })
}

#[test]
fn free_cpu_here_and_free_memory_there_is_fragmentation() {
    let mut cell = cell_of(&[&[(CPU, 4.0), (MEMORY, 8.0)], &[(CPU, 4.0), (MEMORY, 8.0)]]);
    for (id, taken) in [(0, (MEMORY, 8.0)), (1, (CPU, 4.0))] {
        let taken = shape(&mut cell, &[taken], 0);
        cell.place_among(ClaimId(id), &taken, [HostId(id)]).unwrap();
    }
    let batch = shape(&mut cell, &[(CPU, 2.0), (MEMORY, 4.0)], 0);
    assert_eq!(
        cell.explain(&batch).unwrap().to_string(),
        "no fit, not now; fragmentation: the hosts have enough free in total, but no single one has; \
         nearest miss n0: needs 4 mem_gb, has 0 free of 8; n1: needs 2 cpu, has 0 free of 4"
    );
    let huge = shape(&mut cell, &[(CPU, 9.0)], 0);
    assert_eq!(
        cell.explain(&huge).unwrap().to_string(),
        "no fit, and never on the present hosts; nearest miss n0: needs 9 cpu, has 4 in all; n1: needs 9 cpu, has 4 in all"
    );
}

#[test]
fn a_request_that_is_kept_to_some_devices_of_a_host_takes_holds_and_evicts_only_those() {
    let mut cell = cell_of(&[&[(GPU, 4.0)], &[(GPU, 1.0)]]);
    let only_devices = Some((HostId(0), [1, 3].into()));
    let request = Request { resources: amounts(&[(GPU, 1.0)]), only_devices, ..Request::default() };
    let narrow = cell.shape(&request);
    let mut taken: Vec<_> = (0..4).filter_map(|id| cell.place(ClaimId(id), &narrow)).collect();
    taken.sort_by_key(|placement| (placement.host, placement.devices.clone()));
    assert_eq!(taken, [(0, 1), (0, 3), (1, 0)].map(|(host, at)| Placement { host: HostId(host), devices: vec![at] }));
    cell.hold_on(ClaimId(4), &narrow, HostId(0));
    let free = shape(&mut cell, &[(GPU, 2.0)], 0);
    assert_eq!(cell.place(ClaimId(5), &free).unwrap().devices, [0, 2]);
    let urgent = cell.shape(&Request { resources: amounts(&[(GPU, 2.0)]), priority: 1, ..request.clone() });
    let victims = cell.preempt(ClaimId(6), &urgent).unwrap().victims;
    assert!(victims.len() == 2 && !victims.contains(&ClaimId(5)), "{victims:?}");
    let large = cell.shape(&Request { resources: amounts(&[(GPU, 3.0)]), ..request });
    assert!(cell.explain(&large).unwrap().never);
}

#[test]
fn a_share_passes_over_the_tightest_gap_when_the_mix_fills_that_exactly() {
    let mut cell = cell_of(&[&[(GPU, 1.0)], &[(GPU, 1.0)]]);
    for (id, share) in (0..).zip([0.2, 0.3].repeat(8)) {
        let share = shape(&mut cell, &[(GPU, share)], 0);
        cell.place(ClaimId(id), &share).unwrap();
        cell.release(ClaimId(id));
    }
    for (id, taken) in [(0, 0.7), (1, 0.6)] {
        let taken = shape(&mut cell, &[(GPU, taken)], 0);
        cell.place_among(ClaimId(id), &taken, [HostId(id)]).unwrap();
    }
    for (id, share, host) in [(2, 0.2, 1), (3, 0.3, 0), (4, 0.2, 1)] {
        let share = shape(&mut cell, &[(GPU, share)], 0);
        assert_eq!(cell.place(ClaimId(id), &share).unwrap().host, HostId(host));
    }
}

#[test]
fn a_hold_lets_a_large_request_past_a_stream_of_small_ones() {
    let mut cell = cell_of(&[&[(CPU, 4.0)]]);
    let (small, large) = (shape(&mut cell, &[(CPU, 1.0)], 0), shape(&mut cell, &[(CPU, 4.0)], 0));
    (0..4).for_each(|id| assert!(cell.place(ClaimId(id), &small).is_some()));
    assert_eq!(cell.hold(ClaimId(10), &large), Some(HostId(0)));
    assert_eq!(cell.hold(ClaimId(11), &large), Some(HostId(0)));
    for id in 0..4 {
        assert_eq!(cell.place_held(ClaimId(10)), None);
        cell.release_cpu(ClaimId(id));
        assert!(!cell.retake_cpu(ClaimId(id)));
        assert_eq!(cell.place(ClaimId(20), &small), None);
    }
    assert_eq!(cell.place_held(ClaimId(11)), None);
    assert!(cell.place_held(ClaimId(10)).is_some());
    cell.release(ClaimId(10));
    cell.release(ClaimId(11));
    assert!(cell.retake_cpu(ClaimId(0)));
}

#[test]
fn an_idle_claim_yields_its_memory_to_any_other_work() {
    let mut cell = cell_of(&[&[(CPU, 2.0), (MEMORY, 4.0)]]);
    let (warm, other) = (shape(&mut cell, &[(CPU, 1.0), (MEMORY, 4.0)], 9), shape(&mut cell, &[(MEMORY, 1.0)], 0));
    cell.place(ClaimId(0), &warm).unwrap();
    assert_eq!(cell.preempt(ClaimId(1), &other), None);
    cell.release_cpu(ClaimId(0));
    assert_eq!(cell.preempt(ClaimId(1), &other).unwrap().victims, [ClaimId(0)]);
    assert!(!cell.retake_cpu(ClaimId(0)));
    assert_eq!(cell.place_held(ClaimId(1)), None);
    cell.release(ClaimId(0));
    assert!(cell.place_held(ClaimId(1)).is_some());
}

#[test]
fn best_effort_work_lives_in_the_gap_until_use_grows() {
    let mut cell = cell_of(&[&[(MEMORY, 8.0)]]);
    let (service, normal) = (shape(&mut cell, &[(MEMORY, 8.0)], 0), shape(&mut cell, &[(MEMORY, 4.0)], 0));
    let filler = cell.shape(&Request { resources: amounts(&[(MEMORY, 4.0)]), best_effort: true, ..Request::default() });
    cell.place(ClaimId(0), &service).unwrap();
    cell.record_usage(ClaimId(0), &amounts(&[(MEMORY, 2.0)]), 1_000);
    assert_eq!(cell.place(ClaimId(1), &filler), None);
    cell.record_usage(ClaimId(0), &amounts(&[(MEMORY, 2.0)]), 600_000);
    assert_eq!(cell.reservation(ClaimId(0)).unwrap()[MEMORY], Amount::from_f64(2.3));
    assert_eq!(cell.place(ClaimId(1), &normal), None);
    cell.place(ClaimId(1), &filler).unwrap();
    assert_eq!(cell.relieve_memory(HostId(0)), []);
    cell.record_usage(ClaimId(0), &amounts(&[(MEMORY, 5.0)]), 1);
    assert_eq!(cell.relieve_memory(HostId(0)), [ClaimId(1)]);
    assert_eq!(cell.relieve_memory(HostId(0)), []);
}

#[test]
fn a_preference_outweighs_the_score_but_is_not_required() {
    let mut cell = cell_of(&[&[(CPU, 1.0)], &[(CPU, 64.0)]]);
    let prefer = [(HOST_LABEL.to_string(), vec!["n1".to_string()])].into();
    let request = cell.shape(&Request { resources: amounts(&[(CPU, 1.0)]), prefer, ..Request::default() });
    assert_eq!(cell.place(ClaimId(0), &request).unwrap().host, HostId(1));
    cell.set_open(HostId(1), false);
    assert_eq!(cell.place(ClaimId(1), &request).unwrap().host, HostId(0));
}

/// The checker's own record of the cell.
#[derive(Clone, Default)]
struct World {
    open: BTreeMap<HostId, Host>,
    claims: BTreeMap<ClaimId, (Request, Placement)>,
}

fn asked(resources: &Resources, name: &str) -> u64 {
    resources.get(name).map_or(0, |amount| amount.0)
}

impl World {
    fn on(&self, host: HostId) -> impl Iterator<Item = &(Request, Placement)> {
        self.claims.values().filter(move |(_, placement)| placement.host == host)
    }

    fn devices_with_room(&self, request: &Request, id: HostId) -> Vec<u32> {
        let each = |request: &Request| asked(&request.resources, GPU).min(10_000);
        let used =
            |device| self.on(id).filter(|(_, at)| at.devices.contains(&device)).map(|(r, _)| each(r)).sum::<u64>();
        let devices = 0..(asked(&self.open[&id].resources, GPU) / 10_000) as u32;
        devices.filter(|device| used(*device) + each(request) <= 10_000).collect()
    }

    fn fits(&self, request: &Request, id: HostId) -> bool {
        let host = &self.open[&id];
        let used = |name| self.on(id).map(|(other, _)| asked(&other.resources, name)).sum::<u64>();
        let avoids = |a: &Request, b: &Request| b.group.as_ref().is_some_and(|group| a.avoid.contains(group));
        let peers = || self.claims.values().filter(|(other, _)| other.group.is_some() && other.group == request.group);
        let value = |host: &Host, label: &str| {
            if label == "host" { Some(host.name.clone()) } else { host.labels.get(label).cloned() }
        };
        request
            .resources
            .iter()
            .all(|(name, amount)| amount.0 == 0 || used(name) + amount.0 <= asked(&host.resources, name))
            && self.devices_with_room(request, id).len() as u64 >= asked(&request.resources, GPU).div_ceil(10_000)
            && request.require.iter().all(|(label, values)| value(host, label).is_some_and(|v| values.contains(&v)))
            && self.on(id).all(|(other, _)| !avoids(request, other) && !avoids(other, request))
            && request.max_per_host.is_none_or(|most| peers().filter(|(_, at)| at.host == id).count() < most as usize)
            && request.spread.as_ref().is_none_or(|label| {
                let here = value(host, label);
                here.is_some() && peers().all(|(_, at)| value(&self.open[&at.host], label) != here)
            })
    }

    fn add(&mut self, id: ClaimId, request: &Request, placement: Placement) {
        assert!(self.fits(request, placement.host));
        let free = self.devices_with_room(request, placement.host);
        assert!(
            placement.devices.iter().all(|device| free.contains(device))
                && placement.devices.is_sorted_by(|a, b| a < b)
        );
        assert_eq!(placement.devices.len() as u64, asked(&request.resources, GPU).div_ceil(10_000));
        self.claims.insert(id, (request.clone(), placement));
    }

    /// The highest priority and the number of victims in the cheapest eviction, by trying every set.
    fn cheapest_eviction(&self, request: &Request) -> Option<(i64, usize)> {
        let mut costs = Vec::new();
        for host in self.open.keys() {
            let lower: Vec<_> =
                self.claims.iter().filter(|(_, (r, at))| at.host == *host && r.priority < request.priority).collect();
            for set in 1..1_u32 << lower.len() {
                let victims: Vec<_> = (0..lower.len()).filter(|at| set >> at & 1 == 1).map(|at| *lower[at].0).collect();
                if self.without(&victims).fits(request, *host) {
                    costs.push(self.cost(&victims));
                }
            }
        }
        costs.into_iter().min()
    }

    fn cost(&self, victims: &[ClaimId]) -> (i64, usize) {
        (victims.iter().map(|id| self.claims[id].0.priority).max().unwrap(), victims.len())
    }

    fn without(&self, victims: &[ClaimId]) -> Self {
        let mut world = self.clone();
        world.claims.retain(|id, _| !victims.contains(id));
        world
    }
}

fn random_host(rng: &mut Rng, id: u64) -> Host {
    let mut whole = |range| f64::from(rng.u8(range));
    let resources =
        amounts(&[(CPU, whole(2..7)), (MEMORY, whole(4..12)), (GPU, whole(0..4)), ("licence", whole(0..3))]);
    let zone = rng.choice(["a", "b", "c", ""]).filter(|zone| !zone.is_empty());
    Host {
        name: format!("n{id}"),
        resources,
        labels: zone.map(|zone| ("zone".into(), zone.into())).into_iter().collect(),
    }
}

fn random_request(rng: &mut Rng, id: u64) -> Request {
    let group = |id: u64| Group { id, name: format!("g{id}") };
    let gpu = rng.choice([0.0, 0.0, 0.0, 0.25, 0.4, 0.7, 1.0, 2.0]).unwrap();
    let (cpu, memory, licence) = (rng.u8(1..4).into(), rng.u8(0..5).into(), (rng.u8(0..6) / 5).into());
    Request {
        resources: amounts(&[(CPU, cpu), (MEMORY, memory), (GPU, gpu), ("licence", licence)]),
        require: (rng.u8(0..5) == 0).then(|| ("zone".into(), vec!["a".into(), "b".into()])).into_iter().collect(),
        group: Some(group(id)),
        avoid: (rng.u8(0..5) == 0).then(|| group(rng.u64(0..8))).into_iter().collect(),
        spread: rng.choice([None, None, None, Some("zone"), Some("host")]).unwrap().map(String::from),
        max_per_host: (rng.u8(0..4) == 0).then_some(2),
        priority: rng.i64(-1..2),
        ..Request::default()
    }
}

fn place_or_preempt(cell: &mut Cell, world: &mut World, id: ClaimId, request: &Request) {
    let shape = cell.shape(request);
    let fits = world.open.keys().any(|host| world.fits(request, *host));
    assert_eq!(cell.explain(&shape).is_none(), fits);
    let mut placement = cell.place(id, &shape);
    assert_eq!(placement.is_some(), fits);
    if !fits {
        let eviction = cell.preempt(id, &shape);
        assert_eq!(eviction.as_ref().map(|eviction| world.cost(&eviction.victims)), world.cheapest_eviction(request));
        if let Some(Eviction { host, victims, .. }) = &eviction {
            let fits_without = |gone: &[ClaimId]| cell.fits_without(&shape, *host, gone.iter().copied().chain([id]));
            assert!(fits_without(victims));
            for spared in 0..victims.len() {
                let others = [&victims[..spared], &victims[spared + 1..]].concat();
                assert!(!fits_without(&others), "a victim bought nothing");
            }
        }
        for victim in eviction.iter().flat_map(|eviction| &eviction.victims) {
            assert_eq!(cell.release(*victim), world.claims.remove(victim).map(|(_, placement)| placement));
        }
        placement = eviction.map(|_| cell.place_held(id).unwrap());
    }
    if let Some(placement) = placement {
        world.add(id, request, placement);
    }
}

#[test]
fn random_histories_break_no_rule_refuse_nothing_that_fits_and_evict_the_cheapest() {
    for seed in 0..45 {
        let mut rng = Rng::with_seed(seed);
        let (mut cell, mut world) = (Cell::new(Policy::ALL[seed as usize % 3]), World::default());
        let requests: Vec<_> = (0..8).map(|id| random_request(&mut rng, id)).collect();
        for step in 0..150 {
            match rng.u8(0..20) {
                0..=1 if world.open.len() < 5 => {
                    let host = random_host(&mut rng, step);
                    cell.set_host(HostId(step), host.clone());
                    world.open.insert(HostId(step), host);
                }
                2 if let Some(host) = rng.choice(world.open.keys().copied()) => {
                    world = world.without(&cell.remove_host(host));
                    world.open.remove(&host);
                    assert_eq!(world.on(host).count(), 0);
                }
                3 if let Some((id, host)) = rng.choice(world.open.iter_mut()) => {
                    host.resources = random_host(&mut rng, id.0)
                        .resources
                        .into_iter()
                        .chain([(GPU.into(), host.resources[GPU])])
                        .collect();
                    cell.set_host(*id, host.clone());
                }
                4..=7 if let Some(id) = rng.choice(world.claims.keys().copied()) => {
                    let (request, placement) = world.claims.remove(&id).unwrap();
                    assert_eq!(cell.release(id).as_ref(), Some(&placement));
                    if rng.bool() {
                        let shape = cell.shape(&request);
                        assert!(cell.restore(id, &shape, placement.clone()));
                        world.claims.insert(id, (request, placement));
                    }
                }
                _ => place_or_preempt(&mut cell, &mut world, ClaimId(step), &requests[rng.usize(0..8)]),
            }
        }
    }
}

#[test]
fn a_large_group_takes_each_host_once() {
    let mut cell = cell_of(&[&[(CPU, 4.0)][..]; 100]);
    let (group, spread) = (Some(Group::default()), Some(HOST_LABEL.to_string()));
    let replica = cell.shape(&Request { resources: amounts(&[(CPU, 1.0)]), group, spread, ..Request::default() });
    let hosts: std::collections::BTreeSet<_> =
        (0..100).map(|id| cell.place(ClaimId(id), &replica).unwrap().host).collect();
    assert_eq!((hosts.len(), cell.place(ClaimId(100), &replica)), (100, None));
    let freed = cell.release(ClaimId(7));
    assert_eq!(cell.place(ClaimId(100), &replica), freed);
}
