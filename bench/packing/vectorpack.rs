//! `plan` on the instances of "Classification and evaluation of the algorithms for vector bin packing".

use crate::cpu_seconds;
use anyhow::{Context, Result, ensure};
use scalebox_capacity::plan::{Plan, solve};
use scalebox_capacity::{Item, Workload};
use scalebox_model::{Amount, Resources};
use scalebox_placement::{Host, Request};
use serde::Deserialize;
use std::path::Path;

pub struct Options {
    pub seconds: f64,
    pub every: usize,
    pub only: String,
    pub misses: bool,
}

#[derive(Deserialize)]
struct Known {
    instance_name: String,
    #[serde(rename = "OPT")]
    optimum: i64,
    best_overall: i64,
}

pub fn compare(directory: &Path, options: &Options) -> Result<()> {
    for set in ["panigrahy", "new", "triplet"] {
        let table = directory.join(format!("{set}-known.tsv"));
        let mut reader =
            csv::ReaderBuilder::new().delimiter(b'\t').from_path(&table).context(table.display().to_string())?;
        let mut known: Vec<Known> = reader.deserialize().collect::<Result<_, _>>()?;
        known.retain(|known| known.optimum > 0 && known.instance_name.contains(&options.only));
        let (mut count, mut gap, mut published, mut proved, mut slowest) = (0.0, 0.0, 0.0, 0, 0.0_f64);
        for Known { instance_name, optimum, best_overall } in known.iter().step_by(options.every) {
            let Some(workload) = read(&directory.join(set).join(format!("{instance_name}.vbp")))? else { continue };
            let started = cpu_seconds();
            let plan = solve(&workload, Amount(0), 0, &|| cpu_seconds() - started >= options.seconds);
            slowest = slowest.max(cpu_seconds() - started);
            check(&workload, &plan, *optimum).context(instance_name.clone())?;
            if options.misses && plan.hosts_used as i64 > *optimum {
                println!("{set} {instance_name}: {} for {optimum}, published {best_overall}", plan.hosts_used);
            }
            let percent_above = |hosts: i64| (hosts - optimum) as f64 * 100.0 / *optimum as f64;
            count += 1.0;
            gap += percent_above(plan.hosts_used as i64);
            published += percent_above(*best_overall);
            proved += usize::from(plan.is_optimal());
        }
        if count > 0.0 {
            let (gap, published) = (gap / count, published / count);
            println!(
                "{set:9} {count} instances: gap {gap:.2}%, published {published:.2}%, {proved} proved, slowest {slowest:.2} s"
            );
        }
    }
    Ok(())
}

/// `None` for an instance with a negative size, which no request can have.
fn read(path: &Path) -> Result<Option<Workload>> {
    let text = std::fs::read_to_string(path).context(path.display().to_string())?;
    if text.contains('-') {
        return Ok(None);
    }
    let numbers: Vec<u64> = text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let width = numbers[0] as usize;
    let resources =
        |sizes: &[u64]| -> Resources { (0..width).map(|at| (format!("r{at}"), Amount::whole(sizes[at]))).collect() };
    let copies = |row: &[u64]| {
        let request = Request { resources: resources(row), ..Request::default() }.into();
        vec![Item { request, ..Item::default() }; row[width] as usize]
    };
    let items: Vec<Item> = numbers[width + 2..].chunks(width + 1).flat_map(copies).collect();
    let hosts = vec![Host { resources: resources(&numbers[1..]), ..Host::default() }; items.len()];
    Ok(Some(Workload { hosts, items }))
}

fn check(workload: &Workload, plan: &Plan, optimum: i64) -> Result<()> {
    let mut free: Vec<Resources> = workload.hosts.iter().map(|host| host.resources.clone()).collect();
    for (item, destination) in workload.items.iter().zip(&plan.destinations) {
        let free = &mut free[destination.as_ref().context("an item has no host")?.host];
        for (free, size) in free.values_mut().zip(item.request.resources.values()) {
            free.0 = free.0.checked_sub(size.0).context("a host is overfull")?;
        }
    }
    ensure!(plan.lower_bound <= Amount::whole(optimum as u64), "the lower bound is above the optimum");
    Ok(())
}
