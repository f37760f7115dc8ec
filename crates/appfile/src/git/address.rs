//! `git+URL[@REF][#SUBDIR]`, and keeping its credentials out of sight.

use std::path::{Component, Path};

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
    pub(super) url: String,
    /// `scheme://user:password@host`, if the URL had them.
    pub(super) login: Option<String>,
    pub(super) reference: Option<String>,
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

    /// As git tells them apart: a colon before any slash makes a URL or `host:path`.
    pub(super) fn is_path(&self) -> bool {
        !self.url.split('/').next().is_some_and(|start| start.contains(':'))
    }

    pub(super) fn commit_prefix(&self) -> Option<&str> {
        self.reference.as_deref().filter(|name| name.len() >= 4 && name.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }
}
