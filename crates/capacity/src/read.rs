//! The hosts file and the requests file.

use crate::{Item, Workload};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use scalebox_model::{Amount, Resources, limits, parse_bool};
use scalebox_placement::{GPU, Group, HOST_LABEL, Host, MAX_DEVICES, Request};
use scalebox_sheet::{Row, Sheet};
use std::path::Path;
use std::sync::Arc;
use unicode_normalization::UnicodeNormalization;

/// About 300 years, which leaves room for times since the Unix epoch.
const MOST_SECONDS: f64 = 1e10;
/// Of all gangs of a file together, since each takes as much memory as a row.
const MOST_MEMBERS: usize = 10_000_000;

impl Workload {
    /// The workload, and a note for each column that was passed over.
    pub fn read(hosts: &Path, requests: &Path) -> Result<(Self, Vec<String>)> {
        let (mut hosts, mut requests) = (Sheet::read(hosts)?, Sheet::read(requests)?);
        let notes = crate::columns::pass_over_text(&mut hosts, &mut requests)?;
        hosts.check_cells_are_one_line().and(requests.check_cells_are_one_line())?;
        let hosts = read_hosts(&hosts)?;
        let items = RequestReader::new(&requests, &hosts).read()?;
        Ok((Self { hosts, items }, notes))
    }
}

pub(crate) fn parse_milliseconds(seconds: &str) -> Result<u64, String> {
    match seconds.parse::<f64>() {
        Ok(value) if value < 0.0 => Err(format!("`{seconds}` is negative")),
        Ok(value) if value <= MOST_SECONDS => Ok((value * 1e3).round() as u64),
        Ok(value) if value > MOST_SECONDS => Err(format!("`{seconds}` is past the limit of {MOST_SECONDS} seconds")),
        _ => Err(format!("`{seconds}` is not a number of seconds")),
    }
}

fn parse_whole(text: &str) -> Result<i64, String> {
    let whole = text.parse::<f64>().ok().filter(|value| value.fract() == 0.0 && value.abs() <= 1e15);
    whole.map(|value| value as i64).ok_or_else(|| format!("`{text}` is not a whole number"))
}

fn parse_limit(text: &str) -> Result<u32, String> {
    let limit = u32::try_from(parse_whole(text)?).ok().filter(|limit| *limit > 0);
    limit.ok_or_else(|| format!("`{text}` is not a count of 1 or more; leave the cell empty for no limit"))
}

fn parse_members(text: &str) -> Result<usize, String> {
    let members = parse_whole(text).ok().filter(|members| (1..=limits::GANG_MEMBERS.into()).contains(members));
    let refusal = || format!("`{text}` is not a whole number from 1 to the limit of {}", limits::GANG_MEMBERS);
    members.map(|members| members as usize).ok_or_else(refusal)
}

/// Each row's name, checked to be there and to be unique.
fn names(sheet: &Sheet) -> Result<Vec<&str>> {
    let column = sheet.column("name").expect("a sheet has names");
    let mut lines = FxHashMap::default();
    for row in &sheet.rows {
        let name = row.get(column);
        if name.is_empty() {
            return Err(sheet.error(row, column, "the name is empty"));
        }
        if let Some(first) = lines.insert(name, row.line) {
            return Err(sheet.error(row, column, format!("the name `{name}` is repeated from row {first}")));
        }
    }
    if let [above @ .., last] = sheet.rows.as_slice() {
        let sums = |at: usize| {
            let amount = |row| sheet.amount(row, at).ok().flatten().map(|amount| u128::from(amount.0));
            amount(last).is_some_and(|total| total > 0 && total == above.iter().filter_map(amount).sum())
        };
        let name = last.get(column).to_lowercase();
        if (name.contains("total") || name == "sum") && (0..sheet.columns.len()).any(sums) {
            return Err(sheet.error(last, column, "this row adds up the rows above it; remove it"));
        }
    }
    Ok(sheet.rows.iter().map(|row| row.get(column)).collect())
}

/// `East` beside `east` would count as two zones or groups, and let replicas that must be apart meet.
fn check_spellings(sheet: &Sheet, is_checked: impl Fn(&str) -> bool) -> Result<()> {
    for at in (0..sheet.columns.len()).filter(|at| is_checked(&sheet.columns[*at])) {
        let mut spellings = FxHashMap::default();
        for row in &sheet.rows {
            let value = row.get(at);
            let first = *spellings
                .entry(value.trim_end_matches('.').nfkc().collect::<String>().to_lowercase())
                .or_insert(value);
            if first != value {
                return Err(sheet.error(row, at, format!("`{value}` is spelled `{first}` above; use one spelling")));
            }
        }
    }
    Ok(())
}

fn read_hosts(sheet: &Sheet) -> Result<Vec<Host>> {
    check_spellings(sheet, |column| column.starts_with("label."))?;
    let read_host = |(row, name): (&Row, &str)| {
        let mut host = Host { name: name.into(), ..Host::default() };
        for (at, column) in sheet.columns.iter().enumerate().filter(|(at, _)| !row.get(*at).is_empty()) {
            match column.strip_prefix("label.") {
                Some(label) => drop(host.labels.insert(label.into(), row.get(at).into())),
                None if column == "name" => {}
                None => add_resource(&mut host.resources, sheet, row, at, Amount(0))?,
            }
        }
        Ok(host)
    };
    sheet.rows.iter().zip(names(sheet)?).map(read_host).collect()
}

/// Above `largest_share`, `gpu` must be whole.
fn add_resource(resources: &mut Resources, sheet: &Sheet, row: &Row, at: usize, largest_share: Amount) -> Result<()> {
    let Some(amount) = sheet.amount(row, at)?.filter(|amount| amount.0 > 0) else { return Ok(()) };
    let name = &sheet.columns[at];
    if name == GPU && amount > largest_share && !amount.0.is_multiple_of(Amount::ONE.0) {
        return Err(sheet.error(row, at, format!("`{amount}` is not a whole number of devices")));
    }
    if name == GPU && amount > Amount::whole(MAX_DEVICES as u64) {
        return Err(sheet.error(row, at, format!("`{amount}` is past the limit of {MAX_DEVICES} devices on a host")));
    }
    resources.insert(name.clone(), amount);
    Ok(())
}

fn alternatives(text: &str) -> Vec<String> {
    text.split('|').map(str::trim).filter(|value| !value.is_empty()).map(String::from).collect()
}

struct RequestReader<'a> {
    sheet: &'a Sheet,
    host_positions: FxHashMap<&'a str, usize>,
    offered: FxHashSet<&'a str>,
    groups: FxHashMap<&'a str, GroupRules>,
}

/// A rule that one member of a group states holds for them all.
#[derive(Default)]
struct GroupRules {
    id: u64,
    spread: Option<String>,
    max_per_host: Option<u32>,
}

impl<'a> RequestReader<'a> {
    fn new(sheet: &'a Sheet, hosts: &'a [Host]) -> Self {
        Self {
            sheet,
            host_positions: hosts.iter().map(|host| host.name.as_str()).zip(0..).collect(),
            offered: hosts.iter().flat_map(|host| host.resources.keys()).map(String::as_str).collect(),
            groups: FxHashMap::default(),
        }
    }

    fn read(mut self) -> Result<Vec<Item>> {
        let names = names(self.sheet)?;
        check_spellings(self.sheet, |column| column == "group")?;
        self.read_groups()?;
        let mut distinct: FxHashSet<Arc<Request>> = FxHashSet::default();
        let (mut items, mut members) = (Vec::new(), 0);
        for (row, name) in self.sheet.rows.iter().zip(names) {
            let (mut item, mut request) = (Item { name: name.into(), ..Item::default() }, Request::default());
            for at in (0..self.sheet.columns.len()).filter(|at| !row.get(*at).is_empty()) {
                self.read_cell(row, at, &mut item, &mut request)?;
            }
            if let Some(rules) = request.group.as_ref().map(|group| &self.groups[group.name.as_str()]) {
                (request.spread, request.max_per_host) = (rules.spread.clone(), rules.max_per_host);
            }
            if let Some(at) = self.sheet.column("gang").filter(|_| item.later_members > 0) {
                members += item.later_members + 1;
                if members > MOST_MEMBERS {
                    return Err(self.sheet.error(
                        row,
                        at,
                        format!("gangs are past the limit of {MOST_MEMBERS} members"),
                    ));
                }
                if item.host.is_some() {
                    return Err(self.sheet.error(row, at, "a gang cannot have a `host`; give each member a row"));
                }
                if request.spread.is_some() || request.max_per_host.is_some() {
                    let id = (self.groups.len() + items.len()) as u64;
                    request.group.get_or_insert_with(|| Group { id, name: name.into() });
                }
            }
            // It is stopped at its limit.
            item.run_ms = item.run_ms.into_iter().chain(item.limit_ms).min();
            item.request = distinct.get(&request).cloned().unwrap_or_else(|| Arc::new(request));
            distinct.insert(item.request.clone());
            let last = item.later_members;
            items.extend((0..last).map(|rank| Item { rank, later_members: last - rank, ..item.clone() }));
            items.push(Item { rank: last, later_members: 0, ..item });
        }
        Ok(items)
    }

    fn read_groups(&mut self) -> Result<()> {
        let sheet = self.sheet;
        let Some(group_at) = sheet.column("group") else { return Ok(()) };
        let (spread_at, limit_at) = (sheet.column("spread"), sheet.column("max_per_host"));
        for row in sheet.rows.iter().filter(|row| !row.get(group_at).is_empty()) {
            let id = self.groups.len() as u64;
            let rules = self.groups.entry(row.get(group_at)).or_insert_with(|| GroupRules { id, ..Default::default() });
            let clash =
                |at| sheet.error(row, at, format!("an earlier row of group `{}` says otherwise", row.get(group_at)));
            if let Some(at) = spread_at
                && let Some(label) = sheet.parsed(row, at, |text| Ok(spread_label(text)))?
                && *rules.spread.get_or_insert_with(|| label.clone()) != label
            {
                return Err(clash(at));
            }
            if let Some(at) = limit_at
                && let Some(limit) = sheet.number(row, at, parse_limit)?
                && *rules.max_per_host.get_or_insert(limit) != limit
            {
                return Err(clash(at));
            }
        }
        Ok(())
    }

    fn group(&self, name: &str) -> Result<Group, String> {
        let rules = self.groups.get(name).ok_or_else(|| format!("no request is in group `{name}`"))?;
        Ok(Group { id: rules.id, name: name.into() })
    }

    fn read_cell(&self, row: &Row, at: usize, item: &mut Item, request: &mut Request) -> Result<()> {
        let (sheet, text) = (self.sheet, row.get(at));
        let host = |name: &str| {
            self.host_positions
                .get(name)
                .copied()
                .ok_or_else(|| format!("unknown host `{name}`: the hosts file lacks it"))
        };
        let yes_or_no = |text: &str| parse_bool(text).ok_or_else(|| format!("`{text}` is not yes or no"));
        let groups = |text: &str| alternatives(text).iter().map(|name| self.group(name)).collect();
        match sheet.columns[at].as_str() {
            "name" => {}
            "host" => item.host = sheet.parsed(row, at, host)?,
            "arrive_s" => item.arrive_ms = sheet.number(row, at, parse_milliseconds)?,
            "run_s" => item.run_ms = sheet.number(row, at, parse_milliseconds)?,
            "task_max_seconds" => item.limit_ms = sheet.number(row, at, parse_milliseconds)?.filter(|limit| *limit > 0),
            "gang" => item.later_members = sheet.number(row, at, parse_members)?.unwrap_or(1) - 1,
            "group" => request.group = sheet.parsed(row, at, |name| self.group(name))?,
            "avoid" => request.avoid = sheet.parsed(row, at, groups)?.unwrap_or_default(),
            "spread" => request.spread = Some(spread_label(text)),
            "max_per_host" => request.max_per_host = sheet.number(row, at, parse_limit)?,
            "priority" => request.priority = sheet.number(row, at, parse_whole)?.unwrap_or_default(),
            "best_effort" => request.best_effort = sheet.parsed(row, at, yes_or_no)?.unwrap_or_default(),
            column if let Some(label) = column.strip_prefix("require.") => {
                if label == HOST_LABEL {
                    sheet
                        .parsed(row, at, |text| alternatives(text).iter().try_for_each(|name| host(name).map(drop)))?;
                }
                request.require.insert(label.into(), alternatives(text));
            }
            column if let Some(label) = column.strip_prefix("prefer.") => {
                request.prefer.insert(label.into(), alternatives(text));
            }
            resource => {
                add_resource(&mut request.resources, sheet, row, at, Amount::ONE)?;
                if request.resources.contains_key(resource) && !self.offered.contains(resource) {
                    return Err(sheet.error(row, at, format!("no host has the resource `{resource}`")));
                }
            }
        }
        Ok(())
    }
}

pub(crate) fn spread_label(text: &str) -> String {
    text.to_lowercase().trim_start_matches("label.").into()
}
