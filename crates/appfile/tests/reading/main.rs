//! The reader through its public interface, on files in a temporary directory.

mod apps;
mod errors;
mod git;
mod implied;
mod original;
mod variables;

use scalebox_appfile::{AppFile, AppSource, Context, Report, read_app};
use scalebox_model::{AppSpec, ModuleSpec};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

struct Project {
    _keep: tempfile::TempDir,
    dir: PathBuf,
    environment: BTreeMap<OsString, OsString>,
    env_files: Vec<PathBuf>,
}

impl Project {
    fn new() -> Self {
        let keep = tempfile::tempdir().unwrap();
        let dir = keep.path().canonicalize().unwrap().join("a (b)");
        std::fs::create_dir(&dir).unwrap();
        Self { _keep: keep, dir, environment: BTreeMap::new(), env_files: Vec::new() }
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        std::fs::create_dir_all(self.dir.join(name).parent().unwrap()).unwrap();
        std::fs::write(self.dir.join(name), content).unwrap();
        self
    }

    fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.environment.insert(name.into(), value.into());
        self
    }

    fn path(&self, name: &str) -> String {
        self.dir.join(name).to_str().unwrap().into()
    }

    fn context(&self) -> Context<'static> {
        Context {
            working_dir: self.dir.clone(),
            environment: self.environment.clone(),
            attributes: Default::default(),
            cluster: None,
            earlier: Default::default(),
            env_files: self.env_files.clone(),
            site_env_files: vec![self.dir.join("machine.env"), self.dir.join("user.env")],
            git_cache: self.dir.join("cache"),
            data_root: Box::new(|cluster| Ok(format!("/data/{cluster}"))),
        }
    }

    /// The result, and the messages without this project's own path.
    fn read_source(&self, source: AppSource) -> (Option<AppFile>, String) {
        let mut report = Report::default();
        let file = read_app(&source, &self.context(), &mut report);
        assert_eq!(file.is_none(), report.errors() > 0);
        (file, report.render(false).replace(self.dir.to_str().unwrap(), "DIR"))
    }

    fn read(&self, yaml: impl AsRef<[u8]>) -> (Option<AppFile>, String) {
        self.write("app.yaml", yaml).read_source(AppSource::File("app.yaml".into()))
    }

    #[track_caller]
    fn file(&self, yaml: impl AsRef<[u8]>) -> AppFile {
        let (file, messages) = self.read(yaml);
        assert_eq!(messages, "");
        file.unwrap()
    }

    #[track_caller]
    fn app(&self, yaml: impl AsRef<[u8]>) -> AppSpec {
        self.file(yaml).app.unwrap()
    }

    /// The module that has these lines as its keys.
    #[track_caller]
    fn module(&self, keys: &str) -> ModuleSpec {
        self.app(one_module(keys)).modules.remove(0)
    }

    #[track_caller]
    fn refusal(&self, yaml: impl AsRef<[u8]>) -> String {
        let (file, messages) = self.read(yaml);
        assert_eq!(file, None);
        messages
    }
}

/// An app whose one module, `m`, has these keys from line 3.
fn one_module(keys: &str) -> String {
    format!("modules:\n  m:\n{}", keys.lines().map(|line| format!("    {line}\n")).collect::<String>())
}

fn pairs<T: From<&'static str>>(pairs: &[(&'static str, &'static str)]) -> Vec<(T, T)> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}
