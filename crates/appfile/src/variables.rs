//! `${NAME}` and `${NAME:-default}`, their sources, and what tasks inherit from the submitter.

use crate::Context;
use crate::env_file::{Assignment, is_variable_name, parse_env_file};
use crate::report::{Report, Severity, SourceFile, SourceSpan, Span};
use crate::text_file::read_text;
use scalebox_model::{Invocation, LOCAL_CLUSTER, OsText, Submitter, limits, remove_platform_values};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

const MOST_NESTING: usize = 64;
/// All the text that references may put into one app.
const MOST_EXPANDED_BYTES: usize = 4 * limits::APP_FILE_BYTES;

struct Definition {
    value: String,
    place: Option<SourceSpan>,
    fault: Option<&'static str>,
    /// This command's `-e` names its file.
    is_newly_named: bool,
}

/// One definition of a name: the name, and its rank among that name's definitions.
type DefinitionId = (String, usize);

pub(crate) struct Variables<'a> {
    context: &'a Context<'a>,
    pwd: PathBuf,
    /// The cluster whose data root is `CLUSTER_DATA_DIR`.
    pub cluster: String,
    pub data_root: Option<String>,
    pub invocation: Invocation,
    /// The earlier shell's values, less those that an env file which is newly named defines.
    earlier_values: BTreeMap<String, String>,
    /// From env files, weakest first.
    definitions: BTreeMap<String, Vec<Definition>>,
    /// How many definitions of each name come from the user's and the machine's files, which are not the app's own.
    site_counts: BTreeMap<String, usize>,
    resolved: HashMap<DefinitionId, Result<String, String>>,
    resolving: Vec<DefinitionId>,
    expanded_bytes: usize,
}

impl<'a> Variables<'a> {
    fn new(context: &'a Context<'a>, pwd: &Path) -> Self {
        Self {
            context,
            pwd: pwd.into(),
            cluster: LOCAL_CLUSTER.into(),
            data_root: None,
            invocation: Invocation { erased_values: context.earlier.erased_values.clone(), ..Invocation::default() },
            earlier_values: context.earlier.shell_values.clone(),
            definitions: BTreeMap::new(),
            site_counts: BTreeMap::new(),
            resolved: HashMap::new(),
            resolving: Vec::new(),
            expanded_bytes: 0,
        }
    }

    pub fn load(context: &'a Context<'a>, app_dir: &Path, pwd: &Path, report: &mut Report) -> Self {
        let mut variables = Self::new(context, pwd);
        for file in context.site_env_files.iter().filter(|file| file.exists()) {
            variables.load_file(file, false, report);
        }
        variables.site_counts = variables.definitions.iter().map(|(name, all)| (name.clone(), all.len())).collect();
        let own_file = app_dir.join("scalebox.env");
        if own_file.exists() {
            variables.load_file(&own_file, false, report);
        }
        let is_new = !context.env_files.is_empty();
        let named: Vec<_> = match is_new {
            true => context.env_files.iter().map(|file| context.working_dir.join(file)).collect(),
            false => context.earlier.env_files.iter().map(PathBuf::from).collect(),
        };
        for file in named {
            let layers = files_beneath(&file).filter(|weaker| weaker.exists()).chain([file.clone()]);
            layers.for_each(|layer| variables.load_file(&layer, is_new, report));
            variables.invocation.env_files.push(file.to_string_lossy().into());
        }
        variables
    }

    fn load_file(&mut self, path: &Path, is_newly_named: bool, report: &mut Report) {
        let name = path.strip_prefix(&self.context.working_dir).unwrap_or(path).to_string_lossy();
        let text = match read_text(path, &name, limits::APP_FILE_BYTES) {
            Ok(text) => text,
            Err(message) => return report.error(None, message),
        };
        // A pipe, as in `-e <(…)`, cannot be read again.
        let lasting = path.canonicalize().ok().filter(|path| path.is_file());
        self.invocation.loaded_env_files.extend(lasting.map(OsText::from));
        let file = SourceFile::unquoted(&name);
        for (line, found) in parse_env_file(&text) {
            let place = file.at(Span::line(line));
            match found {
                Ok(Assignment { name, value, fault }) => {
                    if is_newly_named {
                        self.earlier_values.remove(&name);
                        self.invocation.erased_values.remove(&name);
                    }
                    self.definitions.entry(name).or_default().push(Definition { value, place, fault, is_newly_named });
                }
                Err(message) => report.error(place, message),
            }
        }
    }

    /// The text with its references replaced, or the error of each one that fails.
    pub fn expand(&mut self, text: &str) -> Result<String, Vec<String>> {
        self.expand_at(text, 0)
    }

    fn expand_at(&mut self, mut rest: &str, depth: usize) -> Result<String, Vec<String>> {
        let (mut text, mut errors) = (String::new(), Vec::new());
        while let Some((before, after)) = rest.split_once('$') {
            text += before;
            let Some(opened) = after.strip_prefix('{') else {
                text.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            };
            let Some(end) = closing_brace(opened) else {
                return Err(vec!["`${` has no closing `}`; write `$$` for a dollar".into()]);
            };
            match self.reference(&opened[..end], depth) {
                Ok(value) => text += &value,
                Err(error) if errors.last() == Some(&error) => {}
                Err(error) => errors.push(error),
            }
            rest = &opened[end + 1..];
        }
        if errors.is_empty() { Ok(text + rest) } else { Err(errors) }
    }

    fn reference(&mut self, reference: &str, depth: usize) -> Result<String, String> {
        let (name, default) = reference.split_once(":-").map_or((reference, None), |(name, or)| (name, Some(or)));
        if !is_variable_name(name) {
            return Err(format!(
                "`${{{reference}}}` is neither ${{NAME}} nor ${{NAME:-default}}; write `$$` for a dollar"
            ));
        }
        if depth > MOST_NESTING {
            return Err(format!("references are nested past the limit of {MOST_NESTING}"));
        }
        if self.expanded_bytes > MOST_EXPANDED_BYTES {
            return Err(format!("variables grow the text past the limit of {MOST_EXPANDED_BYTES} bytes"));
        }
        let value = match (self.value(name, depth)?, default) {
            (Some(value), _) if !value.is_empty() || default.is_none() => value,
            (_, Some(default)) => self.expand_at(default, depth + 1).map_err(first)?,
            _ => return Err(format!("the variable `{name}` is not defined{}", self.used_by())),
        };
        self.expanded_bytes += value.len();
        Ok(value)
    }

    fn used_by(&self) -> String {
        let user =
            self.resolving.last().and_then(|(name, rank)| Some(name).zip(self.definitions[name][*rank].place.as_ref()));
        user.map(|(name, place)| format!("; `{name}` uses it at {place}")).unwrap_or_default()
    }

    fn value(&mut self, name: &str, depth: usize) -> Result<Option<String>, String> {
        if name == "PWD" {
            return as_text(name, self.pwd.as_os_str()).map(Some);
        }
        let exported = self.context.variable(name).map(|value| as_text(name, value)).transpose()?;
        if let Some(value) = exported.or_else(|| self.earlier_values.get(name).cloned()) {
            self.invocation.erased_values.remove(name);
            self.invocation.shell_values.insert(name.into(), value.clone());
            return Ok(Some(value));
        }
        if self.invocation.erased_values.contains(name) {
            return Err(format!(
                "the variable `{name}` came from the shell, and its value was erased when the app ended; export it again"
            ));
        }
        // In `A=${A}:more` the name means the definition that this one replaces.
        let visible = match self.resolving.last() {
            Some((own, rank)) if own == name => *rank,
            _ => self.definitions.get(name).map_or(0, Vec::len),
        };
        match visible.checked_sub(1) {
            Some(rank) => self.resolve((name.into(), rank), depth).map(Some),
            None if name == "CLUSTER_DATA_DIR" => {
                let root = self.data_root.take().map_or_else(|| (self.context.data_root)(&self.cluster), Ok)?;
                Ok(Some(self.data_root.insert(root).clone()))
            }
            None => Ok(None),
        }
    }

    fn resolve(&mut self, id: DefinitionId, depth: usize) -> Result<String, String> {
        if let Some(known) = self.resolved.get(&id) {
            return known.clone();
        }
        if self.resolving.contains(&id) {
            return Err(format!("the variable `{}` depends on itself{}", id.0, self.used_by()));
        }
        let written = self.definitions[&id.0][id.1].value.clone();
        self.resolving.push(id.clone());
        let value = self.expand_at(&written, depth + 1).map_err(first);
        self.resolving.pop();
        self.resolved.insert(id, value.clone());
        value
    }

    /// Call it last: only the values that have been used matter.
    pub fn report_faults(&self, report: &mut Report) {
        for (name, rank) in self.resolved.keys() {
            if let Definition { place, fault: Some(fault), .. } = &self.definitions[name][*rank] {
                report.error(place.clone(), format!("the value of `{name}` cannot be used, since {fault}"));
            }
        }
    }

    /// A file that `-e` gives to a command is there only for its tasks, so none of its names may be left out.
    pub fn check_named_files(&mut self, report: &mut Report) {
        let named = self.definitions.iter().filter(|(_, all)| all.last().is_some_and(|last| last.is_newly_named));
        for name in named.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            if let Some(Err((place, cause))) = self.file_value(&name) {
                report.error(place, cause);
            }
        }
    }

    pub fn is_in_a_file(&self, name: &str) -> bool {
        self.definitions.contains_key(name)
    }

    /// The names that env files define, with their values. One that cannot be worked out is left out.
    pub fn file_values(&mut self) -> Vec<(String, String)> {
        let names: Vec<_> = self.definitions.keys().cloned().collect();
        names.into_iter().filter_map(|name| self.reference(&name, 0).ok().map(|value| (name, value))).collect()
    }

    pub fn submitter(&mut self, report: &mut Report) -> Submitter {
        let mut environment = self.context.environment.clone();
        remove_platform_values(&mut environment);
        let mut scratch_dir = |name| {
            let value = self.file_value(name)?.map_err(|(place, message)| report.error(place, message));
            value.ok().filter(|value| !value.is_empty())
        };
        let (local_tmpdir, local_shmdir) = (scratch_dir("LOCAL_TMPDIR"), scratch_dir("LOCAL_SHMDIR"));
        let mut file_variables = Vec::new();
        let unexported = self.definitions.keys().filter(|name| !environment.contains_key(OsStr::new(name)));
        for name in unexported.cloned().collect::<Vec<_>>() {
            match self.file_value(&name).expect("an env file defines it") {
                Ok(value) => file_variables.push((name.into(), value.into())),
                // The original's env files hold such names for other apps. If this app used it, that was an error.
                Err((place, cause)) if report.errors() == 0 => {
                    report.add(Severity::Warning, place, &format!("tasks do not get `{name}`: {cause}"));
                }
                Err(_) => {}
            }
        }
        let of_app = self.definitions.iter().filter(|(name, all)| self.site_counts.get(*name) != Some(&all.len()));
        Submitter {
            container_names: of_app.map(|(name, _)| name.clone()).collect(),
            working_dir: self.context.working_dir.clone().into(),
            environment: environment.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            file_variables,
            local_tmpdir,
            local_shmdir,
            ..self.context.attributes.clone()
        }
    }

    /// None if no env file defines the name.
    fn file_value(&mut self, name: &str) -> Option<Result<String, (Option<SourceSpan>, String)>> {
        let place = self.definitions.get(name)?.last()?.place.clone();
        Some(self.reference(name, 0).map_err(|message| (place, message)))
    }
}

/// What the `-e` files define, for a command that reads no app. A name that cannot be worked out is left out.
pub fn read_named_files(context: &Context, report: &mut Report) -> Option<Vec<(String, String)>> {
    let mut variables = Variables::load(context, &context.working_dir, &context.working_dir, report);
    let mut values = variables.file_values();
    let is_usable = |last: &Definition| last.is_newly_named && last.fault.is_none();
    values.retain(|(name, _)| variables.definitions[name].last().is_some_and(is_usable));
    report.accept(values)
}

/// What a command gives to the ended app that it revives: its own variables, over those of the app's env files.
/// `context.earlier` is the app's.
pub fn read_reviver(context: &Context, cluster: &str, report: &mut Report) -> Option<Submitter> {
    let earlier = &context.earlier;
    let pwd = earlier.file_and_pwd.as_ref().map_or(&*context.working_dir, |(_, pwd)| Path::new(&pwd.0));
    let mut variables = Variables::new(context, pwd);
    variables.cluster = cluster.into();
    earlier.loaded_env_files.iter().for_each(|file| variables.load_file(Path::new(&file.0), false, report));
    let submitter = variables.submitter(report);
    variables.report_faults(report);
    report.accept(submitter)
}

fn as_text(name: &str, value: &OsStr) -> Result<String, String> {
    value
        .to_str()
        .map(Into::into)
        .ok_or_else(|| format!("the value of `{name}` is not UTF-8, so no app file can use it"))
}

fn first(mut errors: Vec<String>) -> String {
    errors.swap_remove(0)
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut depth = 0;
    text.find(|c| {
        depth += i64::from(c == '{') - i64::from(c == '}');
        depth < 0
    })
}

/// `a.env` and `a_b.env` for `a_b_c.env`.
fn files_beneath(file: &Path) -> impl Iterator<Item = PathBuf> {
    let stem = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".env")).unwrap_or_default();
    stem.match_indices('_').map(move |(at, _)| file.with_file_name(format!("{}.env", &stem[..at])))
}
