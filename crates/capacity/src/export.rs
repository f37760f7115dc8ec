//! Writes the hosts, requests and result files.

use crate::{Destination, Item, Workload};
use anyhow::{Context, Result};
use scalebox_model::Resources;
use scalebox_placement::{Host, LabelChoices};
use scalebox_sheet::FORMULA_STARTS;
use std::io::Write;
use std::path::Path;

/// A row's cells that are not empty, by column.
type Cells = Vec<(String, String)>;

/// Writes what `--hosts` reads.
pub fn write_hosts(hosts: &[Host], out: impl Write) -> Result<()> {
    let cells = |host: &Host| {
        let labels = host.labels.iter().map(|(label, value)| (format!("label.{label}"), text(value)));
        [("name".into(), text(&host.name))].into_iter().chain(amounts(&host.resources)).chain(labels).collect()
    };
    write_rows(&hosts.iter().map(cells).collect::<Vec<_>>(), out)
}

/// Writes what `--requests` reads.
pub fn write_requests(workload: &Workload, out: impl Write) -> Result<()> {
    write_rows(&workload.items.iter().map(|item| request_cells(item, workload)).collect::<Vec<_>>(), out)
}

fn request_cells(item: &Item, workload: &Workload) -> Cells {
    let request = &item.request;
    let seconds = |milliseconds: u64| (milliseconds as f64 / 1e3).to_string();
    // A group with no row can be on no host.
    let present =
        |id| workload.items.iter().any(|other| other.request.group.as_ref().is_some_and(|group| group.id == id));
    let avoided: Vec<&str> =
        request.avoid.iter().filter(|group| present(group.id)).map(|group| group.name.as_str()).collect();
    let settings = [
        ("name", Some(text(&item.name))),
        ("host", item.host.map(|host| text(&workload.hosts[host].name))),
        ("group", request.group.as_ref().map(|group| text(&group.name))),
        ("spread", request.spread.as_deref().map(text)),
        ("max_per_host", request.max_per_host.map(|limit| limit.to_string())),
        ("avoid", (!avoided.is_empty()).then(|| text(&avoided.join("|")))),
        ("priority", (request.priority != 0).then(|| request.priority.to_string())),
        ("best_effort", request.best_effort.then(|| "yes".into())),
        ("arrive_s", item.arrive_ms.map(seconds)),
        ("run_s", item.run_ms.map(seconds)),
    ];
    let choices = |prefix: &str, choices: &LabelChoices| -> Cells {
        choices.iter().map(|(label, values)| (format!("{prefix}.{label}"), text(&values.join("|")))).collect()
    };
    let settings = settings.into_iter().filter_map(|(column, value)| Some((column.into(), value?)));
    let labels = [choices("require", &request.require), choices("prefer", &request.prefer)].concat();
    settings.chain(amounts(&request.resources)).chain(labels).collect()
}

fn amounts(resources: &Resources) -> impl Iterator<Item = (String, String)> {
    resources.iter().map(|(name, amount)| (name.clone(), amount.to_string()))
}

/// Keeps a spreadsheet from running it as a formula. The reader takes the mark off again.
fn text(value: &str) -> String {
    if value.starts_with(FORMULA_STARTS) { format!("'{value}") } else { value.into() }
}

fn write_rows(rows: &[Cells], out: impl Write) -> Result<()> {
    let mut columns = vec!["name"];
    for (column, _) in rows.iter().flatten() {
        if !columns.contains(&column.as_str()) {
            columns.push(column);
        }
    }
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(columns.iter().map(|column| text(column)))?;
    for row in rows {
        let value = |column: &&str| row.iter().find(|cell| cell.0 == *column).map_or("", |cell| &cell.1);
        writer.write_record(columns.iter().map(value))?;
    }
    Ok(writer.flush()?)
}

/// Writes `name,host,gpus` for every row. The members of a gang are split by blanks.
pub(crate) fn write_destinations(path: &Path, workload: &Workload, destinations: &[Option<Destination>]) -> Result<()> {
    let write = || -> Result<()> {
        let mut writer = csv::Writer::from_path(path)?;
        writer.write_record(["name", "host", "gpus"])?;
        for item in workload.rows() {
            let members = || destinations[workload.gang_of(item)].iter().flatten();
            let hosts: Vec<_> = members().map(|member| workload.hosts[member.host].name.as_str()).collect();
            let listed = |member: &Destination| Vec::from_iter(member.devices.iter().map(u32::to_string)).join("|");
            let devices: Vec<_> = members().map(listed).filter(|list| !list.is_empty()).collect();
            writer.write_record([text(&workload.items[item].name), text(&hosts.join(" ")), devices.join(" ")])?;
        }
        Ok(writer.flush()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Refuses an output path that is one of the inputs.
pub(crate) fn check_not_input(outputs: &[Option<&Path>], inputs: &[Option<&Path>]) -> Result<()> {
    for output in outputs.iter().flatten() {
        let same = |input: &&Path| input.is_file() && input.canonicalize().ok() == output.canonicalize().ok();
        anyhow::ensure!(
            !inputs.iter().flatten().any(same),
            "{} is an input, and would be overwritten",
            output.display()
        );
    }
    Ok(())
}
