//! The paper's best fit and fragmentation gradient descent (FGD). Both say which pods they placed.

use crate::trace::{Node, Pod};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// FGD's mix is the most frequent shapes that make up this much of the list.
const TYPICAL_PERCENT: usize = 95;
const MOST_DEVICES: usize = 8;
const NO_FIT: i64 = i64::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Free {
    cpu: i64,
    memory: i64,
    /// Rising. A device that the node lacks has nothing free.
    devices: [i16; MOST_DEVICES],
    /// The first node with this model of GPU.
    model: usize,
}

struct Shape<'a> {
    pod: &'a Pod,
    /// By node, whether its model will do.
    accepts: Vec<bool>,
}

impl<'a> Shape<'a> {
    fn new(pod: &'a Pod, nodes: &[Node]) -> Self {
        let models: Vec<&str> = pod.gpu_spec.split_terminator('|').collect();
        Self { pod, accepts: nodes.iter().map(|node| models.is_empty() || models.contains(&&*node.model)).collect() }
    }

    fn fits(&self, node: &Free) -> bool {
        let pod = self.pod;
        pod.cpu_milli <= node.cpu
            && pod.memory_mib <= node.memory
            && (pod.num_gpu == 0 || i64::from(node.devices[MOST_DEVICES - pod.num_gpu]) >= pod.gpu_milli)
            && self.accepts[node.model]
    }

    /// What would be left of a node that fits, for each choice of devices, tightest first.
    fn choices(&self, node: Free) -> impl Iterator<Item = Free> {
        let (pod, each) = (self.pod, self.pod.gpu_milli as i16);
        let distinct = move |at: &usize| node.devices[*at] >= each && !node.devices[..*at].contains(&node.devices[*at]);
        (0..if pod.num_gpu == 0 { 1 } else { MOST_DEVICES }).filter(distinct).map(move |first| {
            let mut devices = node.devices;
            devices[first..][..pod.num_gpu].iter_mut().for_each(|free| *free -= each);
            devices.sort_unstable();
            Free { cpu: node.cpu - pod.cpu_milli, memory: node.memory - pod.memory_mib, devices, ..node }
        })
    }
}

/// Gives each pod the choice of least cost, and the first of equals. A shape costs a node again only once it changes.
fn schedule(nodes: &[Node], pods: &[&Pod], mut cost: impl FnMut(&Free, &Free) -> i64) -> Vec<bool> {
    let empty = |node: &Node| Free {
        cpu: node.cpu_milli,
        memory: node.memory_mib,
        devices: std::array::from_fn(|at| if at + node.gpu >= MOST_DEVICES { 1000 } else { 0 }),
        model: nodes.iter().take_while(|other| other.model != node.model).count(),
    };
    let mut free: Vec<Free> = nodes.iter().map(empty).collect();
    // Every change to a node, and where in that log each node's latest stands.
    let mut changes: Vec<usize> = (0..nodes.len()).collect();
    let mut latest = changes.clone();
    let mut shapes = FxHashMap::default();
    let mut placed = Vec::new();
    for &pod in pods {
        let (shape, costs, seen) =
            shapes.entry(pod).or_insert_with(|| (Shape::new(pod, nodes), vec![NO_FIT; nodes.len()], 0));
        let mut cheapest = |node: Free| {
            let choices = shape.fits(&node).then(|| shape.choices(node))?;
            choices.map(|left| (cost(&node, &left), left)).min_by_key(|(cost, _)| *cost)
        };
        for (_, &at) in changes.iter().enumerate().skip(*seen).filter(|(change, at)| latest[**at] == *change) {
            costs[at] = cheapest(free[at]).map_or(NO_FIT, |(cost, _)| cost);
        }
        *seen = changes.len();
        let best = (0..nodes.len()).min_by_key(|at| costs[*at]).and_then(|at| Some((at, cheapest(free[at])?.1)));
        if let Some((at, left)) = best {
            (free[at], latest[at]) = (left, changes.len());
            changes.push(at);
        }
        placed.push(best.is_some());
    }
    placed
}

/// The node with the least `cpu_left/128 + gpu_left/8`, then the tightest device.
pub fn best_fit(nodes: &[Node], pods: &[&Pod]) -> Vec<bool> {
    schedule(nodes, pods, |_, left| left.cpu + 16 * i64::from(left.devices.iter().sum::<i16>()))
}

/// The node where the GPU that a pod of the `mix` could not use grows least.
pub fn fgd(nodes: &[Node], pods: &[&Pod], mix: &[Pod]) -> Vec<bool> {
    let mut counts = BTreeMap::<Pod, usize>::new();
    mix.iter().for_each(|pod| *counts.entry(Pod { memory_mib: 0, ..pod.clone() }).or_default() += 1);
    let mut typical: Vec<(Shape, usize)> = counts.iter().map(|(pod, count)| (Shape::new(pod, nodes), *count)).collect();
    typical.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let mut covered = 0;
    typical.retain(|(_, count)| (covered * 100 < mix.len() * TYPICAL_PERCENT, covered += count).0);

    let mut known = FxHashMap::default();
    let mut of = |node: &Free| *known.entry(Free { memory: 0, ..*node }).or_insert_with(|| unusable(node, &typical));
    let in_typical: usize = typical.iter().map(|(_, count)| count).sum();
    // As in the paper's scheduler plug-in, the change in devices becomes a whole score from 0 to 100. The ties that
    // this makes are worth about one point of allocation.
    schedule(nodes, pods, |before, after| {
        let growth = (of(after) - of(before)) as f64 / in_typical as f64 / 1000.0;
        -((100.0 / (1.0 + growth.exp())) as i64)
    })
}

fn unusable(node: &Free, typical: &[(Shape, usize)]) -> i64 {
    let for_shape = |shape: &Shape| {
        let least_usable =
            if shape.pod.num_gpu > 0 && shape.fits(node) { shape.pod.gpu_milli as i16 } else { i16::MAX };
        node.devices.iter().map(|free| if *free < least_usable { *free } else { 0 }).sum::<i16>()
    };
    typical.iter().map(|(shape, count)| i64::from(for_shape(shape)) * *count as i64).sum()
}
