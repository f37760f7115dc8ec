//! The experiment of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023).

use crate::{cpu_seconds, references};
use anyhow::{Context, Result};
use fastrand::Rng;
use scalebox_capacity::simulate::Scenario;
use scalebox_capacity::{Item, Workload};
use scalebox_model::{Amount, Resources};
use scalebox_placement::{CPU, GPU, Host, MEMORY, Policy, Request};
use serde::Deserialize;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const NODE_LIST: &str = "openb_node_list_gpu_node.csv";
const DEMAND_PERCENT: i64 = 130;

#[derive(clap::Args)]
pub struct Options {
    /// Holds openb_node_list_gpu_node.csv and openb_pod_list_LIST.csv
    directory: PathBuf,
    /// A+B is the pods of both lists together
    #[arg(long, value_delimiter = ',', default_value = "default,cpu250,gpushare100,gpuspec33,multigpu40")]
    lists: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "best-fit,fgd,default")]
    policies: Vec<Contender>,
    #[arg(long, default_value_t = 10)]
    seeds: u64,
    /// Change the sizes and frequencies of the list's shapes at random, differently for each seed
    #[arg(long)]
    perturb: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Contender {
    BestFit,
    Fgd,
    Default,
}

#[derive(Clone, Deserialize)]
pub struct Node {
    pub cpu_milli: i64,
    pub memory_mib: i64,
    pub gpu: usize,
    pub model: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct Pod {
    pub cpu_milli: i64,
    pub memory_mib: i64,
    pub num_gpu: usize,
    pub gpu_milli: i64,
    #[serde(default)]
    pub gpu_spec: String,
}

impl Pod {
    fn gpu(&self) -> i64 {
        self.num_gpu as i64 * self.gpu_milli
    }
}

fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let rows = csv::Reader::from_path(path).and_then(|mut reader| reader.deserialize().collect());
    rows.with_context(|| path.display().to_string())
}

fn gpu_capacity(nodes: &[Node]) -> i64 {
    nodes.iter().map(|node| node.gpu as i64 * 1000).sum()
}

/// Shuffles the pods, then appends random repeats or drops the last until GPU demand is 130% of capacity.
fn arrivals(pods: &[Pod], capacity: i64, seed: u64) -> Vec<&Pod> {
    let mut rng = Rng::with_seed(seed);
    let mut shuffled: Vec<&Pod> = pods.iter().collect();
    rng.shuffle(&mut shuffled);
    let mut demand = 0;
    let endless = shuffled.into_iter().chain(std::iter::repeat_with(|| &pods[rng.usize(0..pods.len())]));
    let within = |pod: &&Pod| {
        demand += pod.gpu();
        demand * 100 <= capacity * DEMAND_PERCENT
    };
    endless.take_while(within).collect()
}

fn workload(nodes: &[Node], pods: &[&Pod]) -> Workload {
    let resources = |cpu_milli: i64, memory_mib: i64, gpu_milli: i64| -> Resources {
        let units =
            [(CPU, cpu_milli as f64 / 1e3), (MEMORY, memory_mib as f64 / 1024.0), (GPU, gpu_milli as f64 / 1e3)];
        units.map(|(name, units)| (name.into(), Amount::from_f64(units))).into()
    };
    let host = |(at, node): (usize, &Node)| Host {
        name: at.to_string(),
        resources: resources(node.cpu_milli, node.memory_mib, node.gpu as i64 * 1000),
        labels: [("model".into(), node.model.clone())].into(),
    };
    let mut requests = HashMap::new();
    let item = |pod: &&Pod| {
        let request = requests.entry(Pod::clone(pod)).or_insert_with(|| {
            let models = (!pod.gpu_spec.is_empty())
                .then(|| ("model".into(), pod.gpu_spec.split('|').map(String::from).collect()));
            let resources = resources(pod.cpu_milli, pod.memory_mib, pod.gpu());
            Arc::new(Request { resources, require: models.into_iter().collect(), ..Request::default() })
        });
        Item { request: request.clone(), ..Item::default() }
    };
    Workload { hosts: nodes.iter().enumerate().map(host).collect(), items: pods.iter().map(item).collect() }
}

fn simulated(nodes: &[Node], pods: &[&Pod]) -> Vec<bool> {
    Scenario::new(workload(nodes, pods)).simulate(Policy::Default, 0).destinations.iter().map(Option::is_some).collect()
}

/// The percentage of GPU allocated when 100% has arrived, and at the end.
fn allocated(pods: &[&Pod], placed: &[bool], capacity: i64) -> [f64; 2] {
    let (mut arrived, mut totals) = (0, [0, 0]);
    for (pod, placed) in pods.iter().zip(placed) {
        arrived += pod.gpu();
        let gained = if *placed { pod.gpu() } else { 0 };
        totals = [totals[0] + if arrived <= capacity { gained } else { 0 }, totals[1] + gained];
    }
    totals.map(|total| total as f64 * 100.0 / capacity as f64)
}

/// The list with each shape a quarter to four times as frequent, and its CPU, memory and share up to a quarter off.
fn perturbed(pods: &[Pod], seed: u64) -> Vec<Pod> {
    let mut rng = Rng::with_seed(seed);
    let mut sorted = pods.to_vec();
    sorted.sort();
    let copies = |equal: &[Pod]| {
        let mut pod = equal[0].clone();
        pod.cpu_milli = pod.cpu_milli * rng.i64(75..=125) / 100;
        pod.memory_mib = pod.memory_mib * rng.i64(75..=125) / 100;
        if pod.gpu_milli < 1000 {
            pod.gpu_milli = (pod.gpu_milli * rng.i64(75..=125) / 100).min(1000);
        }
        vec![pod; (equal.len() as f64 * 4_f64.powf(rng.f64() * 2.0 - 1.0)).ceil() as usize]
    };
    sorted.chunk_by(|a, b| a == b).flat_map(copies).collect()
}

pub fn compare(options: &Options) -> Result<()> {
    let Options { directory, seeds, .. } = options;
    let nodes: Vec<Node> = read(&directory.join(NODE_LIST))?;
    let capacity = gpu_capacity(&nodes);
    for list in &options.lists {
        let mut pods: Vec<Pod> = Vec::new();
        for part in list.split('+') {
            pods.extend(read(&directory.join(format!("openb_pod_list_{part}.csv")))?);
        }
        print!("{list:20}");
        for contender in &options.policies {
            let run = |seed| {
                let mix = if options.perturb { perturbed(&pods, seed) } else { pods.clone() };
                let pods = arrivals(&mix, capacity, seed);
                // The paper sends ties to the first node in a random order.
                let mut shuffled = nodes.clone();
                Rng::with_seed(seed).shuffle(&mut shuffled);
                let placed = match contender {
                    Contender::Default => simulated(&nodes, &pods),
                    Contender::BestFit => references::best_fit(&shuffled, &pods),
                    Contender::Fgd => references::fgd(&shuffled, &pods, &mix),
                };
                allocated(&pods, &placed, capacity)
            };
            let sums = (1..=*seeds).map(run).fold([0.0; 2], |sums, run| [sums[0] + run[0], sums[1] + run[1]]);
            print!("  {contender:?} {:.2} / {:.2}", sums[0] / *seeds as f64, sums[1] / *seeds as f64);
        }
        println!();
    }
    Ok(())
}

pub fn speed(directory: &Path, sizes: &[usize]) -> Result<()> {
    let nodes: Vec<Node> = read(&directory.join(NODE_LIST))?;
    let pods: Vec<Pod> = read(&directory.join("openb_pod_list_default.csv"))?;
    for &hosts in sizes {
        let nodes: Vec<Node> = nodes.iter().cycle().take(hosts).cloned().collect();
        let capacity = gpu_capacity(&nodes);
        let pods = arrivals(&pods, capacity, 1);
        let scenario = Scenario::new(workload(&nodes, &pods));
        let started = cpu_seconds();
        let outcome = scenario.simulate(Policy::Default, 0);
        let rate = outcome.decisions as f64 / (cpu_seconds() - started);
        println!(
            "{hosts:7} hosts: {rate:.0} decisions per CPU second, {:.2}% of GPU allocated",
            outcome.all.allocation[GPU] * 100.0
        );
    }
    Ok(())
}
