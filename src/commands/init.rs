//! `init`.

use crate::output;
use anyhow::{Context as _, Result, ensure};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

const FILES: [(&str, &str, u32); 2] =
    [("app.yaml", include_str!("init/app.yaml"), 0o666), ("split/run.sh", include_str!("init/run.sh"), 0o777)];

#[derive(clap::Args)]
pub struct Init {
    /// Where to write it; the directory is made if need be
    #[arg(default_value = ".")]
    dir: PathBuf,
}

impl Init {
    pub fn execute(self) -> Result<()> {
        for path in FILES.map(|(name, ..)| self.dir.join(name)) {
            ensure!(path.symlink_metadata().is_err(), "{} exists already, so nothing was written", path.display());
        }
        for (name, text, mode) in FILES {
            let path = self.dir.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(&self.dir))
                .and_then(|()| std::fs::File::options().write(true).create_new(true).mode(mode).open(&path))
                .and_then(|mut file| file.write_all(text.as_bytes()))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let dir = self.dir.to_string_lossy();
        output::note(format_args!("wrote an app; `scalebox run --wait {}` runs it", shlex::try_quote(&dir)?));
        Ok(())
    }
}
