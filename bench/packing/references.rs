//! The paper's best fit and fragmentation gradient descent (FGD). Both say which pods they placed.

use crate::trace::{Node, Pod};
use std::collections::{BTreeMap, HashMap};

/// FGD's mix is the most frequent shapes that make up this much of the list.
const TYPICAL_PERCENT: usize = 95;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Free<'a> {
    cpu: i64,
    memory: i64,
    /// Rising.
    devices: Vec<i64>,
    model: &'a str,
}

impl Free<'_> {
    fn fits(&self, pod: &Pod) -> bool {
        pod.cpu_milli <= self.cpu
            && pod.memory_mib <= self.memory
            && self.devices.iter().filter(|free| **free >= pod.gpu_milli).count() >= pod.num_gpu
            && (pod.gpu_spec.is_empty() || pod.gpu_spec.split('|').any(|model| model == self.model))
    }

    /// What would be left, for each choice of devices, tightest first.
    fn choices(&self, pod: &Pod) -> impl Iterator<Item = Self> {
        let firsts = (0..=self.devices.len() - pod.num_gpu).filter(|&first| {
            first == 0 && pod.num_gpu == 0
                || pod.num_gpu > 0
                    && self.devices[first] >= pod.gpu_milli
                    && !self.devices[..first].contains(&self.devices[first])
        });
        firsts.map(|first| {
            let mut devices = self.devices.clone();
            devices[first..][..pod.num_gpu].iter_mut().for_each(|free| *free -= pod.gpu_milli);
            devices.sort_unstable();
            Self { cpu: self.cpu - pod.cpu_milli, memory: self.memory - pod.memory_mib, devices, model: self.model }
        })
    }
}

/// Gives each pod the choice of least cost, and the first of equals.
fn schedule<'a>(nodes: &'a [Node], pods: &[&Pod], mut cost: impl FnMut(&Free<'a>, &Free<'a>) -> i64) -> Vec<bool> {
    let empty = |node: &'a Node| Free {
        cpu: node.cpu_milli,
        memory: node.memory_mib,
        devices: vec![1000; node.gpu],
        model: &node.model,
    };
    let mut nodes: Vec<Free> = nodes.iter().map(empty).collect();
    let place = |pod: &&Pod| {
        let fitting = nodes.iter().enumerate().filter(|(_, node)| node.fits(pod));
        let choices = fitting.flat_map(|(at, node)| node.choices(pod).map(move |left| (at, left)));
        let best = choices.min_by_key(|(at, left)| cost(&nodes[*at], left));
        best.map(|(at, left)| nodes[at] = left).is_some()
    };
    pods.iter().map(place).collect()
}

/// The node with the least `cpu_left/128 + gpu_left/8`, then the tightest device.
pub fn best_fit(nodes: &[Node], pods: &[&Pod]) -> Vec<bool> {
    schedule(nodes, pods, |_, left| left.cpu + 16 * left.devices.iter().sum::<i64>())
}

/// The node where the GPU that a pod of the `mix` could not use grows least.
pub fn fgd(nodes: &[Node], pods: &[&Pod], mix: &[Pod]) -> Vec<bool> {
    let mut counts = BTreeMap::<Pod, usize>::new();
    mix.iter().for_each(|pod| *counts.entry(Pod { memory_mib: 0, ..pod.clone() }).or_default() += 1);
    let mut typical: Vec<(Pod, usize)> = counts.into_iter().collect();
    typical.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let mut covered = 0;
    typical.retain(|(_, count)| (covered * 100 < mix.len() * TYPICAL_PERCENT, covered += count).0);

    let mut known = HashMap::new();
    schedule(nodes, pods, |before, after| {
        let [before, after] = [before, after].map(|node| match known.get(node) {
            Some(unusable) => *unusable,
            None => *known.entry(node.clone()).or_insert(unusable(node, &typical)),
        });
        after - before
    })
}

fn unusable(node: &Free, typical: &[(Pod, usize)]) -> i64 {
    let for_pod = |pod: &Pod| {
        let useless = pod.num_gpu == 0 || !node.fits(pod);
        node.devices.iter().filter(|free| useless || **free < pod.gpu_milli).sum::<i64>()
    };
    typical.iter().map(|(pod, count)| for_pod(pod) * *count as i64).sum()
}
