//! Whether a task's earlier success can stand for it. A slot's runner and `run --dry-run` both ask here.

mod fingerprint;
mod key;
mod members;
mod places;

pub use key::{Keys, ModuleKey, TaskFacts, check_inputs};
pub use members::{MemberHash, MembersHash};
pub use places::{check_origins, place_of};

use fingerprint::Fingerprint;
use key::{Key, MissingInput};
use scalebox_model::{NewTask, Product, ResultHash, TaskPaths, Text, has_script_name, limits};
use scalebox_protocol::{Origin, OutputClaim, Report};
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The first byte of a record. One of another format is not reused.
const FORMAT: u8 = 1;

/// What a success leaves for a later run of the same task.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Success {
    key: Key,
    /// The files that its command names and that it has changed, such as a log. They are no part of its key.
    changed: Vec<String>,
    /// One of those that it has removed, as `gzip` does. Without that file its outputs cannot be made again.
    consumed: Option<String>,
    outputs: Vec<Fingerprint>,
    pub emits: Vec<NewTask>,
    pub stdout: Text,
    stdout_cut_from: Option<u64>,
    /// What a resident script has returned.
    result: Option<String>,
}

/// Why a task is not skipped.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Reason {
    #[error("no outputs declared")]
    NoOutputs,
    #[error("forced")]
    Forced,
    #[error("new")]
    New,
    #[error("no result to reuse")]
    NotRecorded,
    #[error("command changed")]
    Command,
    #[error("code changed")]
    Code,
    #[error("image changed")]
    Image,
    #[error("variables changed")]
    Variables,
    #[error("body, fields or headers changed")]
    Task,
    #[error("inputs or outputs renamed, added or removed")]
    Paths,
    #[error("input {0} changed")]
    Input(String),
    #[error("output {0} missing")]
    OutputMissing(String),
    #[error("output {0} changed")]
    OutputChanged(String),
    #[error("earlier tasks changed")]
    Upstream,
}

impl Reason {
    pub fn without_record(claim: Option<&OutputClaim>, is_forced: bool) -> Self {
        match claim.and_then(|claim| claim.origins.first()) {
            None => Self::NoOutputs,
            Some(_) if is_forced => Self::Forced,
            Some(Origin::Task) => Self::NotRecorded,
            Some(_) => Self::New,
        }
    }
}

pub enum Verdict {
    /// With the flag, the record has times that will save reading next time, and is worth storing again.
    Skip(Success, bool),
    Run(Reason, Start),
}

/// What a task's files were like when it started.
pub struct Start {
    key: Key,
    /// Those that an earlier run of the task left unchanged.
    known_inputs: Vec<String>,
}

/// What a run that has succeeded has made.
pub struct Made {
    pub product: Product,
    /// None if an input has changed meanwhile, or a file cannot be compared.
    pub success: Option<Success>,
}

#[derive(Debug, thiserror::Error)]
#[error("the task exited 0, but its output `{0}` is missing")]
pub struct MissingOutput(String);

impl Start {
    /// A file that the task was given, and that is gone now.
    pub fn consumed(&self, paths: &TaskPaths) -> Option<String> {
        paths.inputs.iter().chain(self.key.named.keys()).find(|path| !Path::new(path).exists()).cloned()
    }
}

fn outputs_hash(outputs: &[String], fingerprints: &[Fingerprint]) -> ResultHash {
    key::digest(&(outputs, Vec::from_iter(fingerprints.iter().map(|output| output.content))))
}

impl Success {
    fn decode(record: &Text) -> Option<Self> {
        postcard::from_bytes(record.0.strip_prefix(&[FORMAT])?).ok()
    }

    /// None if it is too large, or its follow-on tasks would mean something else in another app.
    pub fn encode(&self) -> Option<Text> {
        let is_tied = |task: &NewTask| {
            task.app.is_some() || task.after.is_some() || task.headers.keys().any(|name| key::names_an_id(name))
        };
        let record = postcard::to_extend(self, vec![FORMAT]).expect("plain data");
        (record.len() <= limits::REUSE_RECORD_BYTES && !self.emits.iter().any(is_tied)).then_some(Text(record))
    }

    pub fn with_result(self, report: &Report, stdout: Text) -> Self {
        let details = report.measured.details.as_deref();
        let (stdout_cut_from, result) = details.map(|it| (it.stdout_cut_from, it.result.clone())).unwrap_or_default();
        Self { emits: report.emits.clone(), stdout, stdout_cut_from, result, ..self }
    }

    pub fn replay(self, report: &mut Report) {
        (report.emits, report.measured.stdout) = (self.emits, self.stdout);
        if self.stdout_cut_from.is_some() || self.result.is_some() {
            let details = report.measured.details_mut();
            (details.stdout_cut_from, details.result) = (self.stdout_cut_from, self.result);
        }
    }

    pub fn product(&self, paths: &TaskPaths) -> Product {
        Product { outputs: paths.outputs.clone(), hash: outputs_hash(&paths.outputs, &self.outputs) }
    }
}

fn is_same(a: Option<Fingerprint>, b: Option<Fingerprint>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a.content == b.content)
}

/// All but the upstream tasks.
fn first_difference(earlier: &Key, now: &Key, paths: &TaskPaths) -> Option<Reason> {
    let parts = [
        (earlier.command != now.command, Reason::Command),
        (earlier.code.map(|code| code.content) != now.code.map(|code| code.content), Reason::Code),
        (earlier.image != now.image, Reason::Image),
        ((earlier.environment, earlier.expressions) != (now.environment, now.expressions), Reason::Variables),
        (earlier.task != now.task, Reason::Task),
        (earlier.paths != now.paths, Reason::Paths),
    ];
    parts.into_iter().find_map(|(differs, reason)| differs.then_some(reason)).or_else(|| {
        let declared = paths.inputs.iter().zip(earlier.inputs.iter().copied().zip(now.inputs.iter().copied()));
        let file = |key: &Key, name: &String| key.named.get(name).copied().flatten();
        let named =
            earlier.named.keys().chain(now.named.keys()).map(|name| (name, (file(earlier, name), file(now, name))));
        declared.chain(named).find(|(_, (a, b))| !is_same(*a, *b)).map(|(name, _)| Reason::Input(name.clone()))
    })
}

impl Keys {
    pub fn judge(
        &mut self,
        task: TaskFacts,
        claim: Option<&OutputClaim>,
        is_forced: bool,
    ) -> Result<Verdict, MissingInput> {
        let Some(mut earlier) = claim.and_then(|claim| Success::decode(claim.last_success.as_ref()?)) else {
            let reason = Reason::without_record(claim, is_forced);
            return Ok(Verdict::Run(reason, Start { key: self.take(task, None, &[])?, known_inputs: Vec::new() }));
        };
        self.fingerprinter.has_better_stamp = false;
        let mut key = self.take(task, Some(&earlier.key), &earlier.changed)?;
        let reason = if is_forced { Some(Reason::Forced) } else { first_difference(&earlier.key, &key, task.paths) };
        let reason = reason
            .or_else(|| self.changed_output(task.paths, &mut earlier.outputs))
            .or_else(|| (earlier.key.upstream != key.upstream).then_some(Reason::Upstream));
        let Some(reason) = reason else {
            return Ok(Verdict::Skip(Success { key, ..earlier }, self.fingerprinter.has_better_stamp));
        };
        let has_outputs = || task.paths.outputs.iter().any(|path| Path::new(path).exists());
        if let Some(gone) = earlier.consumed.filter(|path| !is_forced && !Path::new(path).exists() && has_outputs()) {
            return Err(MissingInput(gone));
        }
        if !earlier.changed.is_empty() {
            key = self.take(task, Some(&key), &[])?;
        }
        Ok(Verdict::Run(reason, Start { key, known_inputs: earlier.key.named.into_keys().collect() }))
    }

    fn changed_output(&mut self, paths: &TaskPaths, outputs: &mut [Fingerprint]) -> Option<Reason> {
        for (path, earlier) in paths.outputs.iter().zip(outputs) {
            match self.fingerprinter.take(path.as_ref(), Some(*earlier)) {
                Ok(now) if now.content == earlier.content => *earlier = now,
                _ if Path::new(path).exists() => return Some(Reason::OutputChanged(path.clone())),
                _ => return Some(Reason::OutputMissing(path.clone())),
            }
        }
        None
    }

    fn fingerprints(&mut self, paths: &[String]) -> Option<Vec<Fingerprint>> {
        paths.iter().map(|path| self.fingerprinter.take(path.as_ref(), None).ok()).collect()
    }

    /// A key has the hash that a member reported, which says nothing of files that have been replaced since.
    fn is_still_there(&mut self, member: &Product) -> bool {
        self.fingerprints(&member.outputs).is_some_and(|now| outputs_hash(&member.outputs, &now) == member.hash)
    }

    /// Call it after a run that has exited 0. `consumed` is what [`Start::consumed`] says now, `members` are the
    /// products of its members that have outputs, and `stdout` stands for what it has printed.
    pub fn finish(
        &mut self,
        task: TaskFacts,
        start: Start,
        consumed: Option<String>,
        members: &[Product],
        stdout: ResultHash,
    ) -> Result<Made, MissingOutput> {
        if let Some(missing) = task.paths.outputs.iter().find(|path| !Path::new(path).exists()) {
            return Err(MissingOutput(missing.clone()));
        }
        self.look_afresh();
        let Start { key: before, known_inputs } = start;
        let mut key =
            self.take(task, Some(&before), &[]).unwrap_or_else(|_| Key { inputs: Vec::new(), ..before.clone() });
        let file =
            |key: &Key, name: &String| key.named.get(name).map(|file| file.map(|file| (file.content, file.modified)));
        let mut changed = Vec::from_iter(before.named.keys().chain(key.named.keys()).cloned());
        changed.retain(|name| file(&before, name) != file(&key, name));
        changed.sort();
        changed.dedup();
        key.named.retain(|name, _| !changed.contains(name));
        // Nothing tells who has changed a file. One that looks like an input is taken to be one.
        let is_input = |name: &String| known_inputs.contains(name) || has_script_name(name.as_ref());
        let has_same_inputs = key.inputs.len() == before.inputs.len()
            && key.inputs.iter().zip(&before.inputs).all(|(a, b)| is_same(*a, *b))
            && key.code.map(|code| code.content) == before.code.map(|code| code.content)
            && !changed.iter().any(|name| is_input(name) && before.named.contains_key(name))
            && !self.has_loaded_other_than(&key, &[&changed[..], &task.paths.outputs].concat())
            && members.iter().all(|member| self.is_still_there(member));
        let Some(outputs) = self.fingerprints(&task.paths.outputs).filter(|outputs| !outputs.is_empty()) else {
            // A result that cannot be vouched for is like no other.
            let is_known = task.paths.outputs.is_empty() && has_same_inputs;
            let hash = if is_known { key::digest(&(key.digest(), stdout)) } else { scalebox_protocol::random_bytes() };
            return Ok(Made { product: Product { outputs: task.paths.outputs.clone(), hash }, success: None });
        };
        let success = Success {
            key,
            changed,
            consumed,
            outputs,
            emits: Vec::new(),
            stdout: Text::default(),
            stdout_cut_from: None,
            result: None,
        };
        Ok(Made { product: success.product(task.paths), success: has_same_inputs.then_some(success) })
    }
}
