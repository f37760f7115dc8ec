//! `plan` against trying every assignment.

use crate::Files;
use fastrand::Rng;

struct Host {
    cpu: u32,
    memory: u32,
    gpus: usize,
    zone: u8,
}

struct Request {
    cpu: u32,
    memory: u32,
    gpu_tenths: u32,
    /// Group 1 spreads over zones, 2 over hosts, and 3 allows two to a host and avoids 2.
    group: u8,
    zone: Option<u8>,
    home: Option<usize>,
}

struct Case {
    hosts: Vec<Host>,
    requests: Vec<Request>,
    penalty_tenths: usize,
}

fn shares_fit(shares: &[u32], free: &mut [u32]) -> bool {
    let Some((share, rest)) = shares.split_first() else { return true };
    (0..free.len()).any(|device| {
        let mut free = free.to_vec();
        free[device].checked_sub(*share).is_some_and(|left| {
            free[device] = left;
            shares_fit(rest, &mut free)
        })
    })
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let (equal, count) = (rng.u8(0..3) == 0, rng.usize(2..=4));
        let host = |_| match equal {
            true => Host { cpu: 7, memory: 8, gpus: 2, zone: 0 },
            false => Host { cpu: rng.u32(5..10), memory: rng.u32(5..10), gpus: rng.usize(1..3), zone: rng.u8(0..3) },
        };
        let hosts = (0..count).map(host).collect();
        let requests = rng.usize(3..=7);
        let request = |_| Request {
            cpu: rng.u32(1..5),
            memory: rng.u32(2..5),
            gpu_tenths: rng.choice([0, 0, 0, 0, 3, 6, 7, 10]).unwrap(),
            group: rng.choice([0, 0, 0, 0, 1, 2, 3, 3]).unwrap(),
            zone: (rng.u8(0..12) == 0).then_some(0),
            home: (rng.u8(0..4) > 0).then(|| rng.usize(0..count)),
        };
        let requests = (0..requests).map(request).collect();
        Self { hosts, requests, penalty_tenths: rng.choice([0, 0, 1, 4, 15]).unwrap() }
    }

    fn files(&self) -> Files {
        let mut hosts = String::from("name,cpu,mem_gb,gpu,label.zone\n");
        for (at, Host { cpu, memory, gpus, zone }) in self.hosts.iter().enumerate() {
            hosts += &format!("{at},{cpu},{memory},{gpus},{zone}\n");
        }
        let avoided = if self.requests.iter().any(|request| request.group == 2) { "g2" } else { "" };
        let mut requests = String::from("name,cpu,mem_gb,gpu,group,spread,max_per_host,avoid,require.zone,host\n");
        for (at, Request { cpu, memory, gpu_tenths, group, zone, home }) in self.requests.iter().enumerate() {
            let group = [",,,", "g1,zone,,", "g2,host,,", &format!("g3,,2,{avoided}")][*group as usize].to_string();
            let (zone, home) = (zone.map(|zone| zone.to_string()), home.map(|home| home.to_string()));
            let (gpu, zone, home) = (f64::from(*gpu_tenths) / 10.0, zone.unwrap_or_default(), home.unwrap_or_default());
            requests += &format!("r{at},{cpu},{memory},{gpu},{group},{zone},{home}\n");
        }
        Files::new(&hosts, &requests)
    }

    /// In tenths; `None` if the first requests break a rule on these hosts.
    fn cost(&self, chosen: &[usize]) -> Option<usize> {
        let placed = || self.requests.iter().zip(chosen);
        for (at, host) in self.hosts.iter().enumerate() {
            let here = || placed().filter(|(_, to)| **to == at).map(|(request, _)| request);
            let members = |group| here().filter(|request| request.group == group).count();
            let shares: Vec<u32> = here().map(|request| request.gpu_tenths).filter(|share| *share > 0).collect();
            let valid = here().map(|request| request.cpu).sum::<u32>() <= host.cpu
                && here().map(|request| request.memory).sum::<u32>() <= host.memory
                && shares_fit(&shares, &mut vec![10; host.gpus])
                && here().all(|request| request.zone.is_none_or(|zone| zone == host.zone))
                && placed().filter(|(request, to)| request.group == 1 && self.hosts[**to].zone == host.zone).count()
                    <= 1
                && matches!((members(2), members(3)), (0..=1, 0) | (0, 0..=2));
            valid.then_some(())?;
        }
        let moves = placed().filter(|(request, to)| request.home.is_some_and(|home| home != **to)).count();
        Some(10 * (0..self.hosts.len()).filter(|host| chosen.contains(host)).count() + moves * self.penalty_tenths)
    }

    fn least_cost(&self, chosen: &[usize]) -> Option<usize> {
        let cost = self.cost(chosen)?;
        if chosen.len() == self.requests.len() {
            return Some(cost);
        }
        (0..self.hosts.len()).filter_map(|host| self.least_cost(&[chosen, &[host]].concat())).min()
    }
}

#[test]
fn plan_agrees_with_brute_force() {
    let mut feasible = 0;
    for seed in 0..300 {
        let case = Case::random(&mut Rng::with_seed(seed));
        let files = case.files();
        let answer = files.run(&format!("plan --time-limit 60 --move-penalty {}", case.penalty_tenths as f64 / 10.0));
        let Some(least) = case.least_cost(&[]) else {
            assert_eq!(answer["proved_impossible"], true, "seed {seed}");
            continue;
        };
        let out = files.read("out.csv");
        let chosen: Vec<usize> =
            out.lines().skip(1).map(|row| row.split(',').nth(1).unwrap().parse().unwrap()).collect();
        assert_eq!(case.cost(&chosen), Some(least), "seed {seed}");
        assert_eq!(answer["lower_bound"].as_f64(), Some(least as f64 / 10.0), "seed {seed}");
        assert_eq!(answer["optimal"], true, "seed {seed}");
        feasible += 1;
    }
    assert!((100..290).contains(&feasible), "{feasible} cases were feasible");
}
