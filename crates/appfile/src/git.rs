//! Code from git: `git+URL[@REF][#SUBDIR]`, pinned to a commit and checked out once.

use crate::Context;
use std::collections::HashMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

const PREFIX: &str = "git+";

pub fn is_git_address(text: &str) -> bool {
    text.starts_with(PREFIX)
}

/// Stars out the `user:password` of every URL in `text`, and keeps its length.
pub(crate) fn hide_credentials(text: &str) -> String {
    let mut parts = text.split("://");
    let mut hidden = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let word = part.split(char::is_whitespace).next().unwrap_or_default();
        let authority = word.split('/').next().unwrap_or_default();
        let end = authority.rfind('@').or_else(|| word.find('@').filter(|_| has_bad_port(authority)));
        let user = &word[..end.unwrap_or(0)];
        let is_secret = user.contains(':') || hidden.ends_with("http") || hidden.ends_with("https");
        let length = if is_secret { user.len() } else { 0 };
        hidden += &format!("://{}{}", "*".repeat(part[..length].chars().count()), &part[length..]);
    }
    hidden
}

/// It is most likely a password that a `/` or `#` has cut short.
fn has_bad_port(host: &str) -> bool {
    host.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']') && port.parse::<u16>().is_err())
}

pub(crate) struct GitAddress {
    /// Without credentials.
    url: String,
    /// `scheme://user:password@host`, if the URL had them.
    login: Option<String>,
    reference: Option<String>,
    pub subdir: String,
}

impl std::str::FromStr for GitAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.strip_prefix(PREFIX).unwrap_or(text);
        let (address, subdir) = text.split_once('#').unwrap_or((text, ""));
        // An `@` before the path belongs to a user's name, as in `ssh://git@host/repo` and `git@host:repo`.
        let path_start = match address.split_once("://") {
            Some((_, rest)) => address.len() - rest.len() + rest.find('/').unwrap_or(rest.len()),
            None => address.find([':', '/']).unwrap_or(0),
        };
        let (origin, path) = address.split_at(path_start);
        let (path, reference) = path.rsplit_once('@').map_or((path, None), |(path, name)| (path, Some(name)));
        let (origin, login) = split_login(origin)?;
        let url = origin + path;
        if url.is_empty() || url.starts_with('-') || text.contains(char::is_control) {
            return Err(format!("`{url}` is not a git URL; write git+URL[@REF][#SUBDIR]"));
        }
        let is_refspec =
            |name: &&str| name.is_empty() || name.starts_with(['-', '+', '^']) || name.contains([':', '*']);
        if let Some(name) = reference.filter(is_refspec) {
            return Err(format!("`{name}` is not the name of a branch, tag or commit"));
        }
        let subdir = subdir.trim_matches('/');
        if Path::new(subdir).components().any(|part| part == Component::ParentDir) {
            return Err(format!("the subdirectory `{subdir}` leaves the repository"));
        }
        Ok(Self { url, login, reference: reference.map(String::from), subdir: subdir.into() })
    }
}

/// `scheme://host` without credentials, and the form with them.
fn split_login(origin: &str) -> Result<(String, Option<String>), String> {
    let Some((scheme, authority)) = origin.split_once("://") else { return Ok((origin.into(), None)) };
    let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    if has_bad_port(host) {
        return Err("the git URL has a bad port; in a password, write `/` as %2F and `#` as %23".into());
    }
    if user.is_empty() || !(user.contains(':') || scheme.starts_with("http")) {
        return Ok((origin.into(), None));
    }
    let (name, password) = user.split_once(':').unwrap_or((user, ""));
    Ok((format!("{scheme}://{host}"), Some(format!("{scheme}://{}:{password}@{host}", name.replace('@', "%40")))))
}

impl std::fmt::Display for GitAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{PREFIX}{}", self.url)?;
        if let Some(reference) = &self.reference {
            write!(f, "@{reference}")?;
        }
        if self.subdir.is_empty() { Ok(()) } else { write!(f, "#{}", self.subdir) }
    }
}

impl GitAddress {
    /// The name of an app that gives none.
    pub fn name(&self) -> String {
        let path = if self.subdir.is_empty() { &self.url } else { &self.subdir };
        path.trim_end_matches('/').rsplit(['/', ':']).next().unwrap_or(path).trim_end_matches(".git").into()
    }

    fn commit_prefix(&self) -> Option<&str> {
        self.reference.as_deref().filter(|name| name.len() >= 4 && name.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }
}

/// The cache holds `COMMIT/tree` and `COMMIT/git`. Each is built aside and renamed into place, so it is whole or absent.
pub(crate) struct Checkouts {
    cache: PathBuf,
    /// Within one app, a URL and a ref mean one commit, however the branch moves meanwhile.
    pinned: HashMap<(String, Option<String>), Result<String, String>>,
}

impl Checkouts {
    pub fn new(context: &Context) -> Self {
        Self { cache: context.git_cache.clone(), pinned: HashMap::new() }
    }

    /// The path that `address` names, and its commit. A URL that is a relative path starts at `base`.
    pub fn fetch(&mut self, address: &GitAddress, base: &Path) -> Result<(PathBuf, String), String> {
        let pinned = self.pinned.entry((address.url.clone(), address.reference.clone()));
        let commit = pinned.or_insert_with(|| check_out(&self.cache, address, base)).clone();
        let found = commit.and_then(|commit| Ok((self.find_subdir(&commit, &address.subdir)?, commit)));
        found.map_err(|cause| format!("cannot get {address}: {cause}"))
    }

    /// The commit, if the real path `path` lies in a checkout.
    pub fn commit_of(&self, path: &Path) -> Option<String> {
        let inside = path.strip_prefix(self.cache.canonicalize().ok()?).ok()?;
        inside.iter().next()?.to_str().map(String::from)
    }

    fn find_subdir(&self, commit: &str, subdir: &str) -> Result<PathBuf, String> {
        let checkout = self.cache.join(commit).canonicalize().map_err(|error| error.to_string())?;
        let tree = checkout.join("tree");
        match tree.join(subdir).canonicalize() {
            Ok(path) if path.starts_with(&tree) => Ok(path),
            Ok(_) => Err(format!("`{subdir}` is a link that leaves the repository")),
            Err(error) => {
                run(git(&checkout).args(["cat-file", "-e", &format!("{commit}:{subdir}")]))?;
                Err(error.to_string())
            }
        }
    }
}

fn check_out(cache: &Path, address: &GitAddress, base: &Path) -> Result<String, String> {
    if let Some(commit) = address.commit_prefix().filter(|commit| cache.join(commit).exists()) {
        return Ok(commit.into());
    }
    let in_cache = |error: io::Error| format!("{}: {error}", cache.display());
    fs::DirBuilder::new().recursive(true).mode(0o700).create(cache).map_err(in_cache)?;
    let draft = tempfile::Builder::new().prefix(".fetch").tempdir_in(cache).map_err(in_cache)?;
    run(git(draft.path()).args(["init", "--quiet", "--bare", "--template="]))?;
    let commit = fetch_commit(draft.path(), address, base)?;
    let checkout = cache.join(&commit);
    if !checkout.exists() {
        let tree = draft.path().join("tree");
        fs::create_dir(&tree).map_err(in_cache)?;
        run(git(draft.path()).arg("--work-tree").arg(&tree).args(["read-tree", "--reset", "-u", &commit]))?;
        sync_tree(&tree).map_err(in_cache)?;
        // The rename fails if another process has put the same commit there meanwhile.
        fs::rename(draft.path(), &checkout)
            .or_else(|error| checkout.exists().then_some(()).ok_or(error))
            .map_err(in_cache)?;
        fs::File::open(cache).and_then(|directory| directory.sync_all()).map_err(in_cache)?;
    }
    Ok(commit)
}

fn fetch_commit(checkout: &Path, address: &GitAddress, base: &Path) -> Result<String, String> {
    let fetch = |options: &[&str], refspecs: &[&str]| {
        let mut command = git(checkout);
        if let Some(login) = &address.login {
            // Through a helper and the environment, the password stays out of argv and of any credential store.
            let site = address.url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
            let helper = format!(r#"credential.{site}.helper=!printf 'url=%s\n' "$SCALEBOX_GIT_LOGIN"; :"#);
            command.args(["-c", "credential.helper=", "-c", &helper]).env("SCALEBOX_GIT_LOGIN", login);
        }
        command.args(["fetch", "--quiet", "--no-tags"]).args(options).arg("--").arg(&address.url).args(refspecs);
        run(command.current_dir(base))
    };
    let revision = if let Some(prefix) = address.commit_prefix() {
        // Servers hand out refs, not abbreviated commits, so the commit is looked for in their history.
        fetch(&[], &["refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*"])?;
        prefix
    } else {
        let reference = [address.reference.as_deref().unwrap_or("HEAD")];
        match fetch(&["--depth=1"], &reference) {
            // A plain web server cannot cut the history short.
            Err(message) if message.contains("shallow") => fetch(&[], &reference)?,
            fetched => fetched?,
        };
        "FETCH_HEAD"
    };
    run(git(checkout).args(["rev-list", "--max-count=1", &format!("{revision}^{{commit}}"), "--"]))
}

fn git(checkout: &Path) -> Command {
    let mut command = Command::new("git");
    // A git hook that calls us has these set for its own repository.
    for name in ["GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_QUARANTINE_PATH"] {
        command.env_remove(name);
    }
    command.env("GIT_DIR", checkout.join("git")).stdin(Stdio::null());
    command.args(["-c", "core.autocrlf=false", "-c", "gc.auto=0", "-c", "maintenance.auto=false"]);
    command
}

/// Its output, or its own words for what went wrong.
fn run(git: &mut Command) -> Result<String, String> {
    let output = git.output().map_err(|error| format!("cannot run git: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// The app will refer to these files after a power loss too.
fn sync_tree(dir: &Path) -> io::Result<()> {
    for entry in dir.read_dir()? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => sync_tree(&entry.path())?,
            kind if kind.is_file() => fs::File::open(entry.path())?.sync_all()?,
            _ => {}
        }
    }
    fs::File::open(dir)?.sync_all()
}
