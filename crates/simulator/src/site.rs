//! A seed's hosts, where they come from, and how many apps share them.

use crate::Focus;
use crate::network::Network;
use crate::workloads::Contest;
use scalebox_model::HEAD_HOST;

const MOST_HOSTS: usize = 50;
const MOST_APPS: usize = 50;

/// What starts the agents of the hosts other than `h0`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Supply {
    ByHand,
    Ssh,
    Slurm,
}

pub struct Site {
    pub supply: Supply,
    /// With `h0` first. Under Slurm, the others are the names that jobs join as.
    pub hosts: Vec<String>,
    /// Of each host.
    pub cpus: Vec<u64>,
    pub apps: usize,
    pub contest: Option<Contest>,
}

/// The slot pattern for every host but `h0`. Only the names of jobs need a regex, which is slow to compile.
pub fn pattern_of_others(hosts: &[String]) -> &'static str {
    if hosts.iter().any(|host| host == "n1") { "n[0-9]+" } else { "n" }
}

impl Site {
    pub fn new(net: &mut Network) -> Self {
        if net.focus.is_some_and(Focus::is_unattended) {
            let others = net.rng.usize(1..4);
            return Self::with_hosts(net, Supply::ByHand, others, 1);
        }
        if net.focus == Some(Focus::Fairness) || net.focus.is_none() && net.one_in(50) {
            let others = net.rng.usize(..2);
            let site = Self::with_hosts(net, Supply::ByHand, others, 0);
            let contest = Contest::new(net, &site.cpus);
            return Self { apps: contest.apps(), contest: Some(contest), ..site };
        }
        let focus = net.focus;
        let supply = match focus {
            Some(Focus::Slurm | Focus::Allocations | Focus::Commands) => Supply::Slurm,
            Some(Focus::Ssh) => Supply::Ssh,
            Some(Focus::Quarantine | Focus::Waiting | Focus::Gangs) => Supply::ByHand,
            _ if net.one_in(20) => Supply::Slurm,
            _ if net.one_in(30) => Supply::Ssh,
            _ => Supply::ByHand,
        };
        if net.favours(Focus::Large, 1_000) {
            net.count("a large site");
            let (others, apps) = (net.rng.usize(4..MOST_HOSTS), net.rng.usize(3..=MOST_APPS));
            return Self::with_hosts(net, supply, others, apps);
        }
        let needs_others = supply != Supply::ByHand || net.focus == Some(Focus::Waiting);
        let others = net.rng.usize(usize::from(needs_others)..4);
        let apps = 1 + usize::from(net.one_in(if net.focus == Some(Focus::Quarantine) { 2 } else { 5 }));
        Self::with_hosts(net, supply, others, apps)
    }

    fn with_hosts(net: &mut Network, supply: Supply, others: usize, apps: usize) -> Self {
        let prefix = if supply == Supply::Slurm { "n" } else { "n-" };
        let others = (1..=others).map(|number| format!("{prefix}{number}"));
        let hosts: Vec<_> = [HEAD_HOST.to_owned()].into_iter().chain(others).collect();
        Self { supply, cpus: hosts.iter().map(|_| net.rng.u64(1..4)).collect(), hosts, apps, contest: None }
    }

    /// Whether claims that apps keep for good could fill a host.
    pub fn is_crowded(&self) -> bool {
        self.apps > 2
    }
}
