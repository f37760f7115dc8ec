//! What a module runs. It is stored once for each version of the module, and each attempt's record is made from it.

use crate::*;
use serde::{Deserialize, Serialize};

/// Where a container's scripts start unless it has the submitter's directory.
const CONTAINER_WORK_DIR: &str = "/work";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    run: Option<Run>,
    line: Option<LineSyntax>,
    takes_path_forms: bool,
    inputs: Vec<String>,
    outputs: Vec<String>,
    /// For a module with no `run`.
    script: Option<String>,
    pub directory: String,
    pub image: Option<String>,
    pub commit: Option<String>,
}

impl Provenance {
    pub fn of(app: &AppSpec, module: &ModuleSpec) -> Self {
        let Launch { run, line, files, code, image, environments, mounts_working_dir, .. } = module.launch.clone();
        let action = environments.into_iter().rfind(|(name, _)| name == "ACTION_RUN").map(|(_, script)| script);
        let commits = [code.as_ref().and_then(|code| code.commit.clone()), module.work_tree_commit.clone()];
        let script = action.filter(|script| !script.is_empty()).or(code.map(|code| format!("{}/run.sh", code.path)));
        let directory = match &app.submitter.container {
            Some(view) => view.working_dir.to_string_lossy().into(),
            None if image.is_none() || mounts_working_dir => app.submitter.working_dir.to_string_lossy().into(),
            None => CONTAINER_WORK_DIR.into(),
        };
        Self {
            script: script.filter(|_| run.is_none()),
            run,
            line,
            takes_path_forms: files.takes_path_forms,
            inputs: files.inputs,
            outputs: files.outputs,
            directory,
            image,
            commit: commits.into_iter().chain([app.commit.clone(), app.work_tree_commit.clone()]).flatten().next(),
        }
    }

    /// The command as it was written. None where the image has the script.
    pub fn template(&self) -> Option<String> {
        match &self.run {
            Some(Run::Shell(line)) => Some(line.trim_end().into()),
            Some(Run::Argv(words)) => Some(as_line(&bytes_of(words))),
            None => self.script.clone(),
        }
    }

    /// The command with one task's values. A placeholder whose value is not kept, such as a gather's list, stays.
    pub fn command(&self, body: &[u8], headers: &Headers, fields: &Fields) -> Option<String> {
        let words = match (&self.run, &self.line) {
            (Some(Run::Shell(_)), _) => return self.template(),
            (None, _) => vec![self.script.clone()?.into_bytes(), body.into()],
            (Some(Run::Argv(words)), Some(syntax)) => {
                let number = headers.get(JOB_NUMBER).map(String::as_str);
                let filled = LineCommand::new(words, syntax.clone()).argv(body, number, "{%}", |_| Ok(()));
                filled.unwrap_or_else(|_| bytes_of(words))
            }
            (Some(Run::Argv(words)), None) => self.filled(words, TaskValues { body, fields, lists: &Lists::default() }),
        };
        Some(as_line(&words))
    }

    fn filled(&self, words: &[String], values: TaskValues) -> Vec<Vec<u8>> {
        let parse = |texts: &[String]| texts.iter().map(|text| PathTemplate::parse(text)).collect();
        let templates = PathTemplates { inputs: parse(&self.inputs), outputs: parse(&self.outputs) };
        let paths = templates.expand(values).unwrap_or_default();
        let values_of = |subject: &Subject| values.of(subject, &paths).filter(|values| !values.is_empty());
        let fill = |word: &String| {
            let mut template = WordTemplate::parse(word, |subject| values_of(subject).is_some());
            if !self.takes_path_forms {
                template.keep_forms_of_the_body();
            }
            template.expand_lists(values_of).expect("only what has a value counts")
        };
        words.iter().flat_map(fill).collect()
    }
}

fn bytes_of(words: &[String]) -> Vec<Vec<u8>> {
    words.iter().map(|word| word.clone().into_bytes()).collect()
}

fn as_line(words: &[Vec<u8>]) -> String {
    String::from_utf8_lossy(&shell_line(words)).into()
}

/// The image that a container engine has found for a slot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotImage {
    pub name: String,
    pub digest: String,
}
