//! The launch command. One template serves every way to start a slot, and its values never meet a shell.

use super::mounts::Mount;
use anyhow::{Context, bail, ensure};
use std::path::Path;

pub const ENVS: &str = "{{ENVS}}";
pub const VOLUMES: &str = "{{VOLUMES}}";
pub const IMAGE: &str = "{{IMAGE}}";
/// The word that stands for the runner.
pub const RUNNER: &str = "goagent";
/// The original Scalebox's images start their runner through this script, so it means the same.
const RUNNER_SCRIPT: &str = "entrypoint.sh";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(pub Vec<String>);

/// The words that take the placeholders' places.
#[derive(Default)]
pub struct Substitutions {
    pub envs: Vec<String>,
    pub volumes: Vec<String>,
    /// Options that must come just before the image.
    pub options: Vec<String>,
    pub image: String,
    pub runner: Vec<String>,
    /// Docker's way: the first word after the image is given as `--entrypoint`, to replace the image's own.
    pub has_entry_point: bool,
}

fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

impl Template {
    /// Splits first, so that no value of an expression can add a word.
    pub fn parse(command: &str, expand: impl Fn(&str) -> anyhow::Result<String>) -> anyhow::Result<Self> {
        let mut words = Vec::<String>::new();
        for word in shlex::split(command).context("it has an unclosed quote")? {
            // An expression may hold spaces.
            match words.last_mut() {
                Some(last) if last.contains("((") && last.matches('(').count() > last.matches(')').count() => {
                    *last = format!("{last} {word}");
                }
                _ => words.push(word),
            }
        }
        if let Some(word) =
            words.iter().find(|word| [ENVS, VOLUMES].iter().any(|name| word.contains(name) && word != name))
        {
            bail!("{ENVS} and {VOLUMES} must be words of their own, not part of `{word}`");
        }
        if words.first().is_some_and(|word| word.contains('=') && !word.starts_with('/')) {
            words.insert(0, "env".into());
        }
        words.iter().map(|word| expand(word)).collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn of(words: &[&str]) -> Self {
        Self(words.iter().map(|&word| word.into()).collect())
    }

    fn image_position(&self) -> Option<usize> {
        self.0.iter().position(|word| word.contains(IMAGE))
    }

    pub fn has_image(&self) -> bool {
        self.image_position().is_some()
    }

    fn options(&self) -> &[String] {
        &self.0[..self.image_position().unwrap_or(self.0.len())]
    }

    /// If the command calls one of these engines, gives the words before the verb, which start any other command of
    /// that engine.
    pub fn engine(&self, names: &[&str]) -> Option<Vec<String>> {
        let verb = self.options().iter().position(|word| ["run", "exec", "container"].contains(&word.as_str()))?;
        self.0[..verb].iter().any(|word| names.contains(&file_name(word))).then(|| self.0[..verb].into())
    }

    pub fn has_option(&self, names: &[&str]) -> bool {
        self.options().iter().any(|word| names.contains(&word.split('=').next().unwrap_or(word)))
    }

    /// The values of an option, in both forms: `--name value` and `--name=value`.
    pub fn values<'a>(&'a self, names: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let options = self.options();
        options.iter().enumerate().filter_map(move |(at, word)| match word.split_once('=') {
            Some((name, value)) => names.contains(&name).then_some(value),
            None => options.get(at + 1).filter(|_| names.contains(&word.as_str())).map(String::as_str),
        })
    }

    /// What the command mounts by itself. A tmpfs has no source.
    pub fn mounts(&self) -> Vec<Mount> {
        let volumes = self.values(&["-v", "--volume"]);
        let binds = self.values(&["-B", "--bind"]).flat_map(|list| list.split(','));
        let tmpfs = self.values(&["--tmpfs"]).map(|value| Mount::new("", value.split(':').next().unwrap_or(value)));
        let spelled_out = self.values(&["--mount"]).map(|value| {
            let fields = || value.split(',').map(|field| field.split_once('=').unwrap_or((field, "true")));
            let field = |names: &[&str]| fields().find(|(name, _)| names.contains(name)).map_or("", |(_, value)| value);
            let mount = if field(&["ro", "readonly"]) == "true" { Mount::read_only } else { Mount::new };
            mount(field(&["src", "source"]), field(&["dst", "destination", "target"]))
        });
        let mounts = volumes.chain(binds).map(Mount::parse).chain(tmpfs).chain(spelled_out);
        mounts.filter(|mount| Path::is_absolute(&mount.target)).collect()
    }

    /// The engine's client stays attached, so that its end is the container's end and its errors are heard.
    pub fn stay_attached(&mut self) {
        let is_terminal_flag = |word: &str| match word.strip_prefix("--") {
            Some(long) => ["detach", "interactive", "tty"].contains(&long.trim_end_matches("=true")),
            None => {
                word.len() > 1 && word.strip_prefix('-').is_some_and(|flags| flags.chars().all(|c| "dit".contains(c)))
            }
        };
        let end = self.options().len();
        let start = self.options().iter().position(|word| word == "run").unwrap_or(end);
        self.0.extract_if(start..end, |word| is_terminal_flag(word)).for_each(drop);
    }

    pub fn remove_option(&mut self, option: &str) {
        let end = self.options().len();
        self.0.extract_if(..end, |word| word == option).for_each(drop);
    }

    pub fn fill(&self, substitutions: &Substitutions) -> anyhow::Result<Vec<String>> {
        let (before, image, after) = match self.image_position() {
            Some(at) => (&self.0[..at], Some(&self.0[at]), &self.0[at + 1..]),
            None => (&[][..], None, &self.0[..]),
        };
        let replace = |words: &[String]| -> Vec<String> {
            let replacement = |word: &String| match word.as_str() {
                ENVS => substitutions.envs.clone(),
                VOLUMES => substitutions.volumes.clone(),
                _ => vec![word.clone()],
            };
            words.iter().flat_map(replacement).collect()
        };
        let (mut command, mut after) = (replace(before), replace(after));
        let runner = after.iter().position(|word| [RUNNER, RUNNER_SCRIPT].contains(&file_name(word)));
        after.splice(runner.map_or(after.len()..after.len(), |at| at..at + 1), substitutions.runner.iter().cloned());
        if let Some(image) = image {
            ensure!(!substitutions.image.is_empty(), "it holds {IMAGE}, but the module has no base_image");
            if !before.iter().any(|word| word == VOLUMES) {
                command.extend(substitutions.volumes.iter().cloned());
            }
            command.extend(substitutions.options.iter().cloned());
            if substitutions.has_entry_point {
                command.extend(["--entrypoint".into(), after.remove(0)]);
            }
            command.push(image.replace(IMAGE, &substitutions.image));
        }
        Ok([command, after].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(command: &str) -> Template {
        Template::parse(command, |word| Ok(word.replace("(( n % 2 ))", "1 $(x)"))).unwrap()
    }

    fn substitutions(has_entry_point: bool) -> Substitutions {
        let words = |words: &[&str]| Template::of(words).0;
        let (envs, volumes, runner) = (words(&["-e", "A=1"]), words(&["-v", "/a b:/c"]), words(&["/ld", "sb"]));
        Substitutions { envs, volumes, options: Vec::new(), image: "img".into(), runner, has_entry_point }
    }

    #[test]
    fn the_detached_docker_form_stays_attached_and_starts_the_runner() {
        let mut template = parse("sudo docker run -d --tmpfs=/work -e GPU=(( n % 2 )) {{ENVS}} {{VOLUMES}} {{IMAGE}}");
        template.stay_attached();
        assert_eq!(template.engine(&["docker"]).unwrap(), ["sudo", "docker"]);
        assert_eq!(template.mounts(), [Mount::new("", "/work")]);
        assert_eq!(
            template.fill(&substitutions(true)).unwrap().join("|"),
            "sudo|docker|run|--tmpfs=/work|-e|GPU=1 $(x)|-e|A=1|-v|/a b:/c|--entrypoint|/ld|img|sb"
        );
    }

    #[test]
    fn goagent_is_the_runner() {
        let command = parse("singularity exec {{ENVS}} {{VOLUMES}} {{IMAGE}} nice goagent").fill(&substitutions(false));
        assert_eq!(command.unwrap().join("|"), "singularity|exec|-e|A=1|-v|/a b:/c|img|nice|/ld|sb");
        assert_eq!(parse("taskset -c 0").fill(&substitutions(false)).unwrap().join("|"), "taskset|-c|0|/ld|sb");
    }

    #[test]
    fn so_is_the_originals_entry_point() {
        let command = parse("apptainer exec {{IMAGE}} /usr/local/bin/entrypoint.sh").fill(&substitutions(false));
        assert_eq!(command.unwrap().join("|"), "apptainer|exec|-v|/a b:/c|img|/ld|sb");
    }

    #[test]
    fn a_placeholder_inside_a_shell_string_is_refused() {
        assert!(Template::parse("sh -c 'docker run {{ENVS}} x'", |word| Ok(word.into())).is_err());
    }
}
