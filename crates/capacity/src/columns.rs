//! Tells the columns that people add for themselves, such as `notes`, from those that a plan depends on.

use crate::read::spread_label;
use anyhow::Result;
use rustc_hash::FxHashSet;
use scalebox_model::{meant_resource, near_miss};
use scalebox_sheet::Sheet;

/// The columns of a requests file that are no resources, besides `require.X` and `prefer.X`.
const REQUEST_COLUMNS: [&str; 12] = [
    "name",
    "host",
    "arrive_s",
    "run_s",
    "group",
    "avoid",
    "spread",
    "max_per_host",
    "priority",
    "best_effort",
    "gang",
    "task_max_seconds",
];
/// Equal cells under such a heading in both files are chance, and no constraint.
const REMARKS: [&str; 7] = ["note", "notes", "comment", "comments", "remark", "remarks", "description"];
/// Enough for `GiB` and `cores`.
const MOST_UNIT_CHARS: usize = 5;

/// Takes the columns of text that no request uses out of both sheets, and gives a note for each.
pub(crate) fn pass_over_text(hosts: &mut Sheet, requests: &mut Sheet) -> Result<Vec<String>> {
    let mut in_requests = Vec::new();
    for (at, heading) in other_columns(requests, &REQUEST_COLUMNS, &["require", "prefer"]) {
        if is_text(requests, at) && meant_resource(heading).is_none() {
            check_no_constraint_is_meant(hosts, requests, at)?;
            in_requests.push(at);
        }
    }
    let mut notes: Vec<_> = in_requests.into_iter().map(|at| requests.pass_over(at)).collect();
    let mut in_hosts = Vec::new();
    for (at, heading) in other_columns(hosts, &["name"], &["label"]) {
        check_no_label_is_meant(hosts, requests, at)?;
        let holds_text = hosts.rows.iter().any(|row| hosts.amount(row, at).is_err());
        let is_requested = requests.column(heading).is_some_and(|at| requests.values(at).next().is_some());
        if holds_text && !is_requested && meant_resource(heading) != Some(heading) {
            in_hosts.push(at);
        }
    }
    notes.extend(in_hosts.into_iter().map(|at| hosts.pass_over(at)));
    Ok(notes)
}

/// The positions and headings of the columns that would be read as resources.
fn other_columns<'a>(sheet: &'a Sheet, names: &[&str], prefixes: &[&str]) -> Vec<(usize, &'a str)> {
    let has_prefix = |heading: &str| heading.split_once('.').is_some_and(|(prefix, _)| prefixes.contains(&prefix));
    let headings = sheet.columns.iter().map(String::as_str).enumerate();
    headings.filter(|(_, heading)| !heading.is_empty() && !names.contains(heading) && !has_prefix(heading)).collect()
}

/// Whether most cells are not even like an amount. A column of `4G`, or of numbers with one `n/a`, is a resource.
pub(crate) fn is_text(sheet: &Sheet, at: usize) -> bool {
    let is_like_an_amount = |cell: &&str| {
        let unit = cell.trim_start_matches('-').trim_start_matches(|c: char| c.is_ascii_digit() || ".,".contains(c));
        let is_unit =
            unit.trim().len() <= MOST_UNIT_CHARS && unit.trim().chars().all(|c| c.is_alphabetic() || c == '%');
        is_unit && cell.contains(|c: char| c.is_ascii_digit())
    };
    2 * sheet.values(at).filter(is_like_an_amount).count() < sheet.values(at).count()
}

/// To pass over a constraint under a wrong heading would give a plan that breaks it.
fn check_no_constraint_is_meant(hosts: &Sheet, requests: &Sheet, at: usize) -> Result<()> {
    let heading = requests.columns[at].as_str();
    let refuse = |meant: &str| Err(requests.header_error(at, &format!("unknown column; did you mean `{meant}`?")));
    if let Some(meant) = near_miss(heading, REQUEST_COLUMNS) {
        return refuse(meant);
    }
    let (prefix, label) = heading.split_once(['.', '_', ' ', '-', ':']).unwrap_or((heading, "LABEL"));
    let kinds = ["require", "prefer"];
    if let Some(kind) = near_miss(prefix, kinds).or(kinds.into_iter().find(|kind| *kind == prefix)) {
        return refuse(&format!("{kind}.{label}"));
    }
    let shares_a_value = |in_hosts: usize| {
        let offered: FxHashSet<_> = hosts.values(in_hosts).collect();
        !REMARKS.contains(&heading) && requests.values(at).any(|value| offered.contains(value))
    };
    let label = heading.trim_start_matches("label.");
    if hosts.column(&format!("label.{label}")).is_some() || hosts.column(heading).is_some_and(shares_a_value) {
        return refuse(&format!("require.{label}"));
    }
    let is_resource = |in_hosts: usize| hosts.values(in_hosts).next().is_some() && !is_text(hosts, in_hosts);
    if hosts.column(heading).is_some_and(is_resource) && !REMARKS.contains(&heading) {
        requests.rows.iter().try_for_each(|row| requests.amount(row, at).map(drop))?;
    }
    Ok(())
}

fn check_no_label_is_meant(hosts: &Sheet, requests: &Sheet, at: usize) -> Result<()> {
    let heading = hosts.columns[at].as_str();
    let label = match heading.split_once(['.', '_', ' ', '-', ':']) {
        Some((prefix, label)) if prefix == "label" || near_miss(prefix, ["label"]).is_some() => label,
        _ => heading,
    };
    let is_spread_by = |spread| requests.values(spread).any(|value| spread_label(value) == label);
    let is_used = ["require", "prefer"].iter().any(|kind| requests.column(&format!("{kind}.{label}")).is_some())
        || requests.column("spread").is_some_and(is_spread_by);
    if is_used && label != scalebox_placement::HOST_LABEL && hosts.column(&format!("label.{label}")).is_none() {
        return Err(hosts.header_error(at, &format!("requests use it as a label, so name it `label.{label}`")));
    }
    Ok(())
}
