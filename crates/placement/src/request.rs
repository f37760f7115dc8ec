//! What a slot asks for, as users say it and as the cell compiles it.

use crate::{Cell, GPU_AT, HOST_LABEL, ONE};
use scalebox_model::{HostId, Resources};
use smallvec::SmallVec;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// For each label, the values of which a host needs one.
pub type LabelChoices = BTreeMap<String, Vec<String>>;

/// The claims among which `spread` and `max_per_host` count, and that others can avoid: a module, say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Group {
    pub id: u64,
    /// Only for messages.
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Request {
    pub resources: Resources,
    pub require: LabelChoices,
    /// A host that meets more of these wins, whatever its score.
    pub prefer: LabelChoices,
    pub group: Option<Group>,
    /// It holds both ways: they keep off this request's hosts too.
    pub avoid: Vec<Group>,
    /// No two of the group on one value of this label.
    pub spread: Option<String>,
    pub max_per_host: Option<u32>,
    pub priority: i64,
    /// It may use CPU and memory that others claim but do not use, and ranks below all work that is not best-effort.
    pub best_effort: bool,
    /// On this one host it may use only the devices at these positions.
    pub only_devices: Option<(HostId, BTreeSet<u32>)>,
}

/// A label's number and the numbers of the values that will do.
pub(crate) type Choice = (usize, Vec<u32>);

/// The part of a request that decides scores. Requests with equal needs share one ranking of the hosts.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Need {
    /// By resource number, without zeros.
    pub amounts: SmallVec<[(usize, i64); 4]>,
    pub require: Vec<Choice>,
    pub prefer: Vec<Choice>,
    pub spread: Option<usize>,
    pub best_effort: bool,
    pub only_devices: Option<(HostId, BTreeSet<u32>)>,
}

impl Need {
    /// None if it may use all of the host's.
    pub fn devices_on(&self, host: HostId) -> Option<&BTreeSet<u32>> {
        self.only_devices.as_ref().filter(|(narrowed, _)| *narrowed == host).map(|(_, devices)| devices)
    }

    pub fn amount(&self, resource: usize) -> i64 {
        self.amounts.iter().find(|(at, _)| *at == resource).map_or(0, |(_, amount)| *amount)
    }

    pub fn price(&self, prices: &[f64]) -> f64 {
        self.amounts.iter().map(|&(resource, amount)| amount as f64 * prices[resource]).sum()
    }

    /// How many devices it takes, and how much of each.
    pub fn devices(&self) -> (usize, i64) {
        let gpu = self.amount(GPU_AT);
        (((gpu + ONE - 1) / ONE) as usize, gpu.min(ONE))
    }
}

/// A request compiled for the cell that made it. Keep it and clone it: that is cheap.
#[derive(Clone, Debug)]
pub struct Shape {
    pub(crate) need: Arc<Need>,
    pub(crate) rules: Arc<Rules>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Rules {
    pub group: Option<Group>,
    pub avoid: Vec<Group>,
    pub max_per_host: Option<u32>,
    pub rank: Rank,
}

/// Who may evict whom: a higher rank a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub guaranteed: bool,
    pub priority: i64,
}

impl Cell {
    pub fn shape(&mut self, request: &Request) -> Shape {
        let wanted = request.resources.iter().filter(|(_, amount)| amount.0 > 0);
        let amounts = wanted.map(|(name, amount)| match (self.resource_number(name), amount.0 as i64) {
            (GPU_AT, gpu) if gpu > ONE => (GPU_AT, (gpu + ONE - 1) / ONE * ONE),
            other => other,
        });
        let amounts = amounts.collect();
        let one_per_host = request.spread.as_deref() == Some(HOST_LABEL);
        let need = Need {
            amounts,
            require: self.choices(&request.require),
            prefer: self.choices(&request.prefer),
            spread: request.spread.as_ref().filter(|_| !one_per_host).map(|label| self.label_number(label)),
            best_effort: request.best_effort,
            only_devices: request.only_devices.clone(),
        };
        let need = self.needs.get(&need).cloned().unwrap_or_else(|| Arc::new(need));
        self.needs.insert(need.clone());
        let rules = Rules {
            group: request.group.clone(),
            avoid: request.avoid.clone(),
            max_per_host: request.max_per_host.into_iter().chain(one_per_host.then_some(1)).min(),
            rank: Rank { guaranteed: !request.best_effort, priority: request.priority },
        };
        Shape { need, rules: Arc::new(rules) }
    }

    fn choices(&mut self, choices: &LabelChoices) -> Vec<Choice> {
        let compile = |(label, values): (&String, &Vec<String>)| {
            (self.label_number(label), values.iter().map(|value| self.values.number(value) as u32).collect())
        };
        choices.iter().map(compile).collect()
    }
}
