//! Finding semaphores and variables by name, regex or group.

use super::group_names::{self, SECOND_KIND, stored_name};
use super::values::check_name;
use crate::state::{Fault, Handled, Owner, State};
use scalebox_model::*;
use scalebox_protocol::{Extreme, Name, Refusal, RefusalKind, Reply};
use std::collections::BTreeMap;

pub(crate) enum Selection<T> {
    One((String, T)),
    /// One that a change would create.
    Missing((String, T)),
    Many(Vec<(String, T)>),
}

impl<T> Selection<T> {
    pub fn members_mut(&mut self) -> &mut [(String, T)] {
        match self {
            Self::One(member) | Self::Missing(member) => std::slice::from_mut(member),
            Self::Many(members) => members,
        }
    }

    pub fn into_members(self) -> Vec<(String, T)> {
        match self {
            Self::One(member) | Self::Missing(member) => vec![member],
            Self::Many(members) => members,
        }
    }

    pub fn into_reply(self, one: fn(T) -> Reply, many: fn(Vec<(String, T)>) -> Reply) -> Reply {
        match self {
            Self::One((_, value)) | Self::Missing((_, value)) => one(value),
            Self::Many(members) => many(members),
        }
    }
}

fn compile(pattern: &str) -> Result<regex::bytes::Regex, Refusal> {
    limits::regex(pattern).map_err(|error| RefusalKind::Invalid.because(error))
}

/// Text with which every match starts, so that the store reads a range and not every name.
fn literal_prefix(pattern: &str) -> String {
    let literals = regex_syntax::parse(pattern).map(|hir| regex_syntax::hir::literal::Extractor::new().extract(&hir));
    let prefix = literals.as_ref().ok().and_then(|literals| literals.longest_common_prefix()).unwrap_or_default();
    prefix.utf8_chunks().next().map_or("", |chunk| chunk.valid()).to_owned()
}

/// Refuses a name that does not exist. `matches` is what the same text would select as a regex.
fn missing<T, M>(kind: &str, name: &str, matches: Handled<Vec<M>>) -> Handled<T> {
    let mut refusal = not_found(kind, name);
    match matches {
        Ok(matches) if is_regex(name) && !matches.is_empty() => {
            refusal.message += &format!("; with --regex it would match {}", counted(matches.len() as u64, kind));
        }
        Err(error @ Fault::Store(_)) => return Err(error),
        _ => {}
    }
    Err(refusal.into())
}

fn kind_of_variable(owner: Owner) -> &'static str {
    if owner == Owner::SERVER { "global" } else { "variable" }
}

pub(super) fn select_semaphores(
    state: &State,
    owner: Owner,
    name: &Name,
    auto_create: bool,
) -> Handled<Selection<i64>> {
    let text = &name.text;
    match state.store().semaphore(owner, &stored_name(state, owner, text))? {
        Some(value) if !name.is_regex => Ok(Selection::One((text.clone(), value))),
        _ if name.looks_like_regex() => matching_semaphores(state, owner, text).map(Selection::Many),
        _ if auto_create => Ok(check_name(text).map(|()| Selection::Missing((text.clone(), 0)))?),
        _ => missing("semaphore", text, matching_semaphores(state, owner, text)),
    }
}

pub(super) fn matching_semaphores(state: &State, owner: Owner, pattern: &str) -> Handled<Vec<(String, i64)>> {
    let regex = compile(pattern)?;
    let mut semaphores = state.store().semaphores(owner, &literal_prefix(pattern))?;
    let matches = |(name, _): &(String, i64)| regex.find(name.as_bytes()).is_some_and(|found| found.start() == 0);
    semaphores.retain(matches);
    if pattern.contains(SECOND_KIND) {
        // A counter that matches under both of its names must be selected only once.
        let counters = group_names::counters(state, owner)?.into_iter().filter(matches);
        let renamed: BTreeMap<_, _> = counters.map(|named| (stored_name(state, owner, &named.0), named)).collect();
        semaphores.retain(|(name, _)| !renamed.contains_key(name));
        semaphores.extend(renamed.into_values());
        semaphores.sort();
    }
    Ok(semaphores)
}

pub(super) fn select_variables(state: &State, owner: Owner, name: &Name) -> Handled<Selection<String>> {
    let text = &name.text;
    match state.store().variable(owner, text)? {
        Some(value) if !name.is_regex => Ok(Selection::One((text.clone(), value))),
        _ if name.looks_like_regex() => matching_variables(state, owner, text).map(Selection::Many),
        _ => missing(kind_of_variable(owner), text, matching_variable_names(state, owner, text)),
    }
}

/// As [`select_variables`], with no values.
pub(super) fn select_variable_names(state: &State, owner: Owner, name: &Name) -> Handled<Vec<String>> {
    if name.is_regex || name.looks_like_regex() && state.store().variable(owner, &name.text)?.is_none() {
        return matching_variable_names(state, owner, &name.text);
    }
    select_variables(state, owner, name).map(|_| vec![name.text.clone()])
}

fn matching_variable_names(state: &State, owner: Owner, pattern: &str) -> Handled<Vec<String>> {
    let mut names = Vec::new();
    scan_variables(state, owner, pattern, |name, _| {
        names.push(name.into());
        true
    })?;
    Ok(names)
}

/// A pattern with no regex character in it is the start of the names.
pub(super) fn listed_variables(state: &State, owner: Owner, pattern: &str) -> Handled<Vec<(String, String)>> {
    let anchored = format!("^{}", regex::escape(pattern));
    matching_variables(state, owner, if is_regex(pattern) { pattern } else { &anchored })
}

fn matching_variables(state: &State, owner: Owner, pattern: &str) -> Handled<Vec<(String, String)>> {
    const LIMIT: usize = limits::LISTED_VALUES_BYTES;
    let (mut variables, mut bytes) = (Vec::new(), 0);
    scan_variables(state, owner, pattern, |name, value| {
        bytes += name.len() + value.len();
        variables.push((name.into(), value.into()));
        bytes <= LIMIT
    })?;
    if bytes > LIMIT {
        let message = format!("the values that match are past the limit of {LIMIT} bytes: give a narrower pattern");
        return Err(RefusalKind::Invalid.because(message).into());
    }
    Ok(variables)
}

/// Unlike a semaphore's, a variable's regex is searched anywhere in the name.
fn scan_variables(state: &State, owner: Owner, pattern: &str, mut take: impl FnMut(&str, &str) -> bool) -> Handled<()> {
    let regex = compile(pattern)?;
    let is_anchored = pattern.starts_with('^') && !pattern.contains('|');
    let prefix = if is_anchored { literal_prefix(pattern) } else { String::new() };
    Ok(state
        .store()
        .variables(owner, &prefix, &mut |name, value| !regex.is_match(name.as_bytes()) || take(name, value))?)
}

/// Ties go to the lowest name.
pub(super) fn group_extreme(state: &State, owner: Owner, pattern: &str, extreme: Extreme) -> Handled<(String, i64)> {
    let rank =
        |(_, value): &(String, i64)| if extreme == Extreme::Min { i128::from(*value) } else { -i128::from(*value) };
    let member = matching_semaphores(state, owner, pattern)?.into_iter().min_by_key(rank);
    Ok(member.ok_or_else(|| not_found("semaphore that matches", pattern))?)
}

pub(super) fn group_distance(state: &State, owner: Owner, argument: &str, from: Extreme) -> Handled<i64> {
    let parts = argument.strip_prefix('(').and_then(|rest| rest.rsplit_once(')'));
    let (prefix, rest) =
        parts.ok_or_else(|| RefusalKind::Invalid.because(format!("`{argument}` is not of the form (PREFIX)REST")))?;
    let name = format!("{prefix}{rest}");
    let value = state.store().semaphore(owner, &stored_name(state, owner, &name))?;
    let value = value.ok_or_else(|| not_found("semaphore", &name))?;
    let (_, extreme) = group_extreme(state, owner, &regex::escape(prefix), from)?;
    Ok(if from == Extreme::Min { value.saturating_sub(extreme) } else { extreme.saturating_sub(value) })
}

pub(super) fn not_found(kind: &str, name: &str) -> Refusal {
    RefusalKind::NotFound.because(format!("there is no {kind} `{name}`"))
}
