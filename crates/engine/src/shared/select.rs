//! Finding semaphores and variables by name, regex or group.

use super::{check_name, not_found};
use crate::{Engine, Handled, Owner};
use scalebox_model::{is_regex, limits};
use scalebox_protocol::{Extreme, Refusal, RefusalKind, Reply};

pub(super) enum Selection<T> {
    One((String, T)),
    Many(Vec<(String, T)>),
}

impl<T> Selection<T> {
    pub fn members_mut(&mut self) -> &mut [(String, T)] {
        match self {
            Self::One(member) => std::slice::from_mut(member),
            Self::Many(members) => members,
        }
    }

    pub fn into_members(self) -> Vec<(String, T)> {
        match self {
            Self::One(member) => vec![member],
            Self::Many(members) => members,
        }
    }

    pub fn into_reply(self, one: fn(T) -> Reply, many: fn(Vec<(String, T)>) -> Reply) -> Reply {
        match self {
            Self::One((_, value)) => one(value),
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

/// As `J0437+4715` or `a (1).txt`: a regex by its characters, but more likely made from a body.
fn may_be_a_name(text: &str) -> bool {
    !text.contains(['*', '^', '$', '[', '{', '|', '\\']) && !text.contains(".+")
}

/// An empty answer for a missing name would pass for success.
fn matches_of<T>(kind: &str, text: &str, matches: Vec<(String, T)>) -> Handled<Selection<T>> {
    if matches.is_empty() && may_be_a_name(text) {
        Err(not_found(kind, text).into())
    } else {
        Ok(Selection::Many(matches))
    }
}

fn kind_of_variable(owner: Owner) -> &'static str {
    if owner == Owner::SERVER { "global" } else { "variable" }
}

impl Engine {
    /// A name that exists is never read as a regex, so names made from file names work.
    pub(super) fn select_semaphores(&self, owner: Owner, name: &str, auto_create: bool) -> Handled<Selection<i64>> {
        match self.store.semaphore(owner, name)? {
            Some(value) => Ok(Selection::One((name.into(), value))),
            None if auto_create && (!is_regex(name) || may_be_a_name(name)) => {
                Ok(check_name(name).map(|()| Selection::One((name.into(), 0)))?)
            }
            None if is_regex(name) => matches_of("semaphore", name, self.matching_semaphores(owner, name)?),
            None => Err(not_found("semaphore", name).into()),
        }
    }

    pub(super) fn matching_semaphores(&self, owner: Owner, pattern: &str) -> Handled<Vec<(String, i64)>> {
        let regex = compile(pattern)?;
        let mut semaphores = self.store.semaphores(owner, &literal_prefix(pattern))?;
        semaphores.retain(|(name, _)| regex.find(name.as_bytes()).is_some_and(|found| found.start() == 0));
        Ok(semaphores)
    }

    pub(super) fn select_variables(&self, owner: Owner, name: &str) -> Handled<Selection<String>> {
        match self.store.variable(owner, name)? {
            Some(value) => Ok(Selection::One((name.into(), value))),
            None if is_regex(name) => matches_of(kind_of_variable(owner), name, self.matching_variables(owner, name)?),
            None => Err(not_found(kind_of_variable(owner), name).into()),
        }
    }

    /// As [`Self::select_variables`], with no values.
    pub(super) fn select_variable_names(&self, owner: Owner, name: &str) -> Handled<Vec<String>> {
        if !is_regex(name) || self.store.variable(owner, name)?.is_some() {
            return self.select_variables(owner, name).map(|_| vec![name.into()]);
        }
        let mut names = Vec::new();
        self.scan_variables(owner, name, |name, _| {
            names.push(name.into());
            true
        })?;
        Ok(names)
    }

    pub(super) fn matching_variables(&self, owner: Owner, pattern: &str) -> Handled<Vec<(String, String)>> {
        const LIMIT: usize = limits::LISTED_VALUES_BYTES;
        let (mut variables, mut bytes) = (Vec::new(), 0);
        self.scan_variables(owner, pattern, |name, value| {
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
    fn scan_variables(&self, owner: Owner, pattern: &str, mut take: impl FnMut(&str, &str) -> bool) -> Handled<()> {
        if !is_regex(pattern) {
            return Ok(self.store.variables(owner, pattern, &mut take)?);
        }
        let regex = compile(pattern)?;
        let is_anchored = pattern.starts_with('^') && !pattern.contains('|');
        let prefix = if is_anchored { literal_prefix(pattern) } else { String::new() };
        Ok(self
            .store
            .variables(owner, &prefix, &mut |name, value| !regex.is_match(name.as_bytes()) || take(name, value))?)
    }

    /// Ties go to the lowest name.
    pub(super) fn group_extreme(&self, owner: Owner, pattern: &str, extreme: Extreme) -> Handled<(String, i64)> {
        let rank =
            |(_, value): &(String, i64)| if extreme == Extreme::Min { i128::from(*value) } else { -i128::from(*value) };
        let member = self.matching_semaphores(owner, pattern)?.into_iter().min_by_key(rank);
        Ok(member.ok_or_else(|| not_found("semaphore that matches", pattern))?)
    }

    pub(super) fn group_distance(&self, owner: Owner, argument: &str, from: Extreme) -> Handled<i64> {
        let parts = argument.strip_prefix('(').and_then(|rest| rest.rsplit_once(')'));
        let (prefix, rest) = parts
            .ok_or_else(|| RefusalKind::Invalid.because(format!("`{argument}` is not of the form (PREFIX)REST")))?;
        let name = format!("{prefix}{rest}");
        let value = self.store.semaphore(owner, &name)?.ok_or_else(|| not_found("semaphore", &name))?;
        let (_, extreme) = self.group_extreme(owner, &regex::escape(prefix), from)?;
        Ok(if from == Extreme::Min { value.saturating_sub(extreme) } else { extreme.saturating_sub(value) })
    }
}
