//! A task's key: all that its result is taken to depend on.

use super::fingerprint::{Fingerprint, Fingerprinter};
use crate::container::PathMap;
use crate::hash::stable_hash;
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use xxhash_rust::xxh3::xxh3_128;

/// The headers that the engine writes, or that say only where, when or with how much a task runs.
const ENGINE_HEADERS: [&str; 14] = [
    "task_id",
    "conflict_action",
    "sort_tag",
    "task_max_seconds",
    "to_host",
    "to_ip",
    "to_slot",
    "to_slot_index",
    "from_module",
    "from_host",
    "from_ip",
    "from_cluster",
    "last_from_module",
    "last_from_ip",
];

fn is_engines(header: &str) -> bool {
    ENGINE_HEADERS.contains(&header) || header.starts_with("_vtask_") || header.starts_with("slot_req.")
}

/// Whether the header would mean something else in another app.
pub(super) fn names_an_id(header: &str) -> bool {
    ["to_slot", "task_id"].contains(&header) || header.starts_with("_vtask_")
}

pub(super) fn digest(value: &impl Serialize) -> ResultHash {
    xxh3_128(&postcard::to_stdvec(value).expect("plain data")).to_le_bytes()
}

/// The part of a key that all of a module's tasks share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleKey {
    command: u64,
    environment: u64,
    /// Of the image's digest, and of what the slot's expressions read. A dry run may not know them, and then takes them
    /// to be those of the last success.
    image: Option<u64>,
    expressions: Option<u64>,
    words: Vec<String>,
    code_dir: Option<OsText>,
    /// For a dry run, which looks from outside the module's container. A file that is in none of these mounts is the
    /// image's, and is taken to be as at the last success.
    pub(crate) mounts: Option<PathMap>,
}

impl ModuleKey {
    /// `values` are the slot's globals and parameters. None for an app with no outputs.
    pub fn new(
        launch: &Launch,
        submitter: &Submitter,
        values: Option<[&BTreeMap<String, String>; 2]>,
        image_digest: Option<&str>,
        code_dir: Option<&Path>,
    ) -> Option<Self> {
        let KeySources { words, variables, gang, .. } = launch.files.key.as_ref()?;
        let texts = launch.environments.iter().map(|(_, value)| value).chain(&launch.command).chain(&launch.image);
        let read = texts.flat_map(|text| {
            let named =
                [expression_globals(text), expression_parameters(text)].into_iter().zip(values.into_iter().flatten());
            named.flat_map(|(names, values)| names.into_iter().map(|name| values.get(&name)))
        });
        let is_users = |name: &&String| platform_variables().all(|own| own != *name);
        let named = variables.iter().filter(is_users).map(|name| submitter.variable(name).map(OsText::from));
        let dir = &submitter.working_dir;
        Some(Self {
            command: stable_hash(digest(&(
                dir,
                &launch.run,
                &launch.command,
                &launch.volumes,
                &launch.output,
                launch.resident.is_some(),
                gang,
            ))),
            environment: stable_hash(digest(&(&launch.environments, &launch.activate, Vec::from_iter(named)))),
            expressions: values.map(|_| stable_hash(Vec::from_iter(read))),
            image: image_digest.map(|digest| stable_hash((&launch.image, digest))),
            words: words.iter().filter_map(|word| expanded(word, submitter)).collect(),
            code_dir: code_dir.map(Into::into),
            mounts: None,
        })
    }
}

/// The word as a shell would read it. None if it has a `$` that the submitter's variables do not explain.
fn expanded(word: &str, submitter: &Submitter) -> Option<String> {
    let word = word.strip_prefix("~/").map_or(word.into(), |rest| format!("$HOME/{rest}"));
    let mut pieces = word.split('$');
    let mut text = String::from(pieces.next()?);
    for piece in pieces {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        match &piece[..piece.len() - rest.len()] {
            "PWD" => text.push('.'),
            name => text.push_str(submitter.variable(name)?.to_str()?),
        }
        text.push_str(rest);
    }
    Some(text)
}

/// What is known of one task before its files are looked at.
#[derive(Clone, Copy)]
pub struct TaskFacts<'a> {
    pub body: &'a [u8],
    pub fields: &'a Fields,
    pub headers: &'a Headers,
    pub paths: &'a TaskPaths,
    /// Of the members that it follows or gathers, and of all that it comes after.
    pub upstream: [ResultHash; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub(super) command: u64,
    pub(super) environment: u64,
    pub(super) image: u64,
    pub(super) expressions: u64,
    /// Of its body, fields and own headers.
    pub(super) task: u64,
    /// Of the names of its inputs and outputs.
    pub(super) paths: u64,
    pub(super) upstream: u64,
    pub(super) code: Option<Fingerprint>,
    /// None for one that cannot be compared, such as a pipe.
    pub(super) inputs: Vec<Option<Fingerprint>>,
    /// The files that the body, a field or a word of the command names. None for one that cannot be compared.
    pub(super) named: BTreeMap<String, Option<Fingerprint>>,
}

impl Key {
    /// It leaves out the files' times, so that `touch` changes nothing.
    pub fn digest(&self) -> ResultHash {
        let files = self.inputs.iter().chain(self.named.values()).chain([&self.code]);
        let contents = Vec::from_iter(files.map(|file| file.map(|file| file.content)));
        digest(&(
            self.command,
            self.environment,
            self.image,
            self.expressions,
            self.task,
            self.paths,
            self.upstream,
            contents,
        ))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the input `{0}` is missing")]
pub struct MissingInput(pub String);

pub fn check_inputs(paths: &TaskPaths) -> Result<(), MissingInput> {
    paths.inputs.iter().try_for_each(|input| check_input(input))
}

fn check_input(path: &str) -> Result<(), MissingInput> {
    if Path::new(path).exists() { Ok(()) } else { Err(MissingInput(path.into())) }
}

/// Takes the keys of one module's tasks. Relative paths start at the process's own directory.
pub struct Keys {
    module: ModuleKey,
    pub(super) fingerprinter: Fingerprinter,
    /// What the command's words name, and the code. They are looked at once for all the tasks that wait.
    words: HashMap<String, Option<Option<Fingerprint>>>,
    code: Option<Option<Fingerprint>>,
    /// The same as they were when a slot that keeps some of them loaded began.
    loaded: Option<Loaded>,
}

struct Loaded {
    words: Vec<(String, Fingerprint)>,
    code: Option<ResultHash>,
}

impl Keys {
    pub fn new(module: ModuleKey) -> Self {
        Self { module, fingerprinter: Fingerprinter::default(), words: HashMap::new(), code: None, loaded: None }
    }

    /// Call it before the slot runs something whose effect outlasts a task: `activate`, `setup.sh` or a resident script.
    pub fn note_loading(&mut self) {
        if self.loaded.is_some() {
            return;
        }
        let files = self.module.words.iter().filter(|word| Path::new(word).is_file());
        let taken = |word: &String| Some((word.clone(), self.fingerprinter.take(word.as_ref(), None).ok()?));
        let words = files.filter_map(taken).collect();
        let code = self.code(None).map(|code| code.content);
        self.loaded = Some(Loaded { words, code });
    }

    /// Whether the slot may still act on an earlier text of a file, other than those in `ignored`.
    pub(super) fn has_loaded_other_than(&mut self, key: &Key, ignored: &[String]) -> bool {
        let Some(Loaded { words, code }) = &mut self.loaded else { return false };
        let mut has_changed = |(word, then): &mut (String, Fingerprint)| {
            let now = self.fingerprinter.take(word.as_ref(), Some(*then)).ok();
            now.filter(|now| now.content == then.content).map(|same| *then = same).is_none()
        };
        *code != key.code.map(|code| code.content)
            || words.iter_mut().filter(|(word, _)| !ignored.contains(word)).any(&mut has_changed)
    }

    /// Call it when new tasks have come, and when a script has run.
    pub fn look_afresh(&mut self) {
        self.words.clear();
        self.code = None;
    }

    /// `earlier` saves reading the files that have kept their times. The names in `ignored` are not looked at.
    pub(super) fn take(
        &mut self,
        task: TaskFacts,
        earlier: Option<&Key>,
        ignored: &[String],
    ) -> Result<Key, MissingInput> {
        let mut inputs = Vec::with_capacity(task.paths.inputs.len());
        for (index, path) in task.paths.inputs.iter().enumerate() {
            let taken = self.fingerprinter.take(path.as_ref(), earlier.and_then(|key| *key.inputs.get(index)?));
            inputs.push(taken.map(Some).or_else(|_| check_input(path).map(|()| None))?);
        }
        let own_headers = Vec::from_iter(task.headers.iter().filter(|(name, _)| !is_engines(name)));
        Ok(Key {
            command: self.module.command,
            environment: self.module.environment,
            image: self.module.image.or(earlier.map(|key| key.image)).unwrap_or_default(),
            expressions: self.module.expressions.or(earlier.map(|key| key.expressions)).unwrap_or_default(),
            task: stable_hash((task.body, task.fields, own_headers)),
            paths: stable_hash((&task.paths.inputs, &task.paths.outputs)),
            upstream: stable_hash(task.upstream),
            code: self.code(earlier),
            inputs,
            named: self.named(task, earlier, ignored),
        })
    }

    fn code(&mut self, earlier: Option<&Key>) -> Option<Fingerprint> {
        let dir = Path::new(&self.module.code_dir.as_ref()?.0);
        *self.code.get_or_insert_with(|| {
            // Code that lies among the data is only its scripts. In a container the two are told by their inodes.
            let identity = |dir: &Path| dir.metadata().ok().map(|found| std::os::unix::fs::MetadataExt::ino(&found));
            let here = std::env::current_dir().unwrap_or_default();
            let holds_data = here.ancestors().any(|above| identity(above) == identity(dir));
            let is_code = |path: &Path| {
                let name = path.file_name().unwrap_or_default().as_encoded_bytes();
                !name.starts_with(b".") && name != b"__pycache__" && (!holds_data || has_script_name(path))
            };
            self.fingerprinter.take_filtered(dir, earlier.and_then(|key| key.code), &is_code).ok()
        })
    }

    fn named(
        &mut self,
        task: TaskFacts,
        earlier: Option<&Key>,
        ignored: &[String],
    ) -> BTreeMap<String, Option<Fingerprint>> {
        let TaskPaths { inputs, outputs } = task.paths;
        // A gather's inputs may be a million, and its own words are few.
        let is_declared = |name: &str| inputs.iter().take(64).chain(outputs).chain(ignored).any(|path| path == name);
        let mut look = |name: &str, takes_directory: bool| {
            let before = earlier.and_then(|key| key.named.get(name).copied());
            let path = match self.module.mounts.as_ref().filter(|_| name.starts_with('/')) {
                None => Cow::from(Path::new(name)),
                Some(mounts) if let Some(path) = mounts.on_host(name.as_ref()) => path.into(),
                Some(_) => return before,
            };
            let found = path.metadata().ok()?;
            let counts = found.is_file() || found.is_dir() && takes_directory && !holds_own_work(&path, outputs);
            counts.then(|| self.fingerprinter.take(&path, before.flatten()).ok())
        };
        let mut named = BTreeMap::new();
        for word in self.module.words.iter().filter(|word| !is_declared(word)) {
            let found = self.words.get(word).copied().unwrap_or_else(|| {
                let found = look(word, false);
                // What stands for an image's file is each task's own.
                if self
                    .module
                    .mounts
                    .as_ref()
                    .is_none_or(|mounts| !word.starts_with('/') || mounts.mount_of(word.as_ref()).is_some())
                {
                    self.words.insert(word.clone(), found);
                }
                found
            });
            named.extend(found.map(|found| (word.clone(), found)));
        }
        let body = str::from_utf8(task.body).ok();
        let fields = task.fields.values().map(String::as_str).filter(|value| Some(*value) != body);
        for value in body.into_iter().chain(fields).filter(|value| !is_declared(value)) {
            named.extend(look(value, true).map(|found| (value.to_owned(), found)));
        }
        // A file whose name is no text cannot be listed, so the task is never skipped.
        if body.is_none() {
            named.insert(String::from_utf8_lossy(task.body).into(), None);
        }
        named
    }
}

/// Whether the directory holds the task's outputs, or the directory in which all tasks work.
fn holds_own_work(dir: &Path, outputs: &[String]) -> bool {
    let here = std::env::current_dir().unwrap_or_default();
    let (here, dir) = (here.to_string_lossy(), dir.canonicalize().unwrap_or_default());
    let dir = full_path(&here, &dir.to_string_lossy());
    outputs.iter().map(String::as_str).chain(["."]).any(|path| full_path(&here, path).starts_with(&dir))
}
