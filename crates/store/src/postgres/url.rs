//! Reading a database's URL as libpq does, with its variables for what the URL leaves out.

use super::password;
use super::tls::Tls;
use percent_encoding::percent_decode_str;
use std::collections::BTreeMap;
use std::path::PathBuf;
use tokio_postgres::Config;

const VARIABLES: [(&str, &str); 11] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];

/// Ours differ from libpq's where a server must notice a dead link, and must not settle on a replica.
const DEFAULTS: [(&str, &str); 9] = [
    ("host", SOCKET_DIRECTORY),
    ("port", "5432"),
    ("application_name", "scalebox"),
    ("connect_timeout", "10"),
    ("keepalives_idle", "5"),
    ("keepalives_interval", "2"),
    ("keepalives_retries", "3"),
    ("sslmode", "prefer"),
    ("target_session_attrs", "read-write"),
];
pub(super) const SOCKET_DIRECTORY: &str = "/var/run/postgresql";

pub(super) type Settings = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Postgres {
    pub(super) config: Config,
    pub(super) tls: Tls,
    shown: String,
}

impl Postgres {
    pub fn is_url(text: &str) -> bool {
        text.starts_with("postgres://") || text.starts_with("postgresql://")
    }

    /// No error quotes the URL, since a mistake may put a password anywhere in it.
    pub fn from_url(url: &str) -> Result<Self, String> {
        let (mut settings, shown) = split(url)?;
        let variables = VARIABLES.iter().filter_map(|(name, variable)| Some((*name, std::env::var(variable).ok()?)));
        for (name, value) in variables.chain(DEFAULTS.map(|(name, value)| (name, value.into()))) {
            if !value.is_empty() {
                settings.entry(name.into()).or_insert(value);
            }
        }
        let tls = Tls::take_from(&mut settings)?;
        let password_file = take_file(&mut settings, "passfile", ".pgpass");
        let mut config = configure(&settings)?;
        if let Some(file) = password_file.filter(|_| config.get_password().is_none())
            && let Some(password) = password::look_up(&file, &config)?
        {
            config.password(password);
        }
        Ok(Self { config, tls, shown })
    }
}

/// The URL with no password.
impl std::fmt::Display for Postgres {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.shown.fmt(f)
    }
}

/// The file that a setting names, else the one in the user's home if it is there.
pub(super) fn take_file(settings: &mut Settings, name: &str, in_home: &str) -> Option<PathBuf> {
    let usual = || Some(std::env::home_dir()?.join(in_home)).filter(|path| path.exists());
    settings.remove(name).map(PathBuf::from).or_else(usual)
}

/// The URL's settings, and its text with no password.
fn split(url: &str) -> Result<(Settings, String), String> {
    let (scheme, rest) = url.split_once("://").ok_or("it does not start with postgres://")?;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (credentials, places) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    if !authority.contains('@') && authority.contains(':') && url.contains('@') && !query.contains("user=") {
        return Err("write / ? and @ in a password as %2F, %3F and %40".into());
    }
    let (hosts, ports): (Vec<_>, Vec<_>) = places.split(',').map(host_and_port).unzip();
    let (hosts, ports) = (hosts.join(","), if ports.concat().is_empty() { String::new() } else { ports.join(",") });
    let mut pairs =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    let mut shown = format!("{scheme}://{user}{}{places}/{database}", if user.is_empty() { "" } else { "@" });
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let (name, value) = parameter.split_once('=').ok_or("a parameter after the ? has no =")?;
        pairs.push((name, value));
        if !decode(name)?.ends_with("password") {
            shown = format!("{shown}{}{parameter}", if shown.contains('?') { '&' } else { '?' });
        }
    }
    let pairs = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    Ok((pairs.map(|(name, value)| Ok((decode(name)?, decode(value)?))).collect::<Result<_, String>>()?, shown))
}

fn host_and_port(place: &str) -> (&str, &str) {
    let (host, port) = place.rsplit_once(':').filter(|_| !place.ends_with(']')).unwrap_or((place, ""));
    (host.trim_matches(['[', ']']), port)
}

fn decode(text: &str) -> Result<String, String> {
    percent_decode_str(text).decode_utf8().map(Into::into).map_err(|_| "a part of it is not UTF-8".into())
}

fn configure(settings: &Settings) -> Result<Config, String> {
    let mut text = String::new();
    for (name, value) in settings {
        let values = if name == "host" || name == "port" { value.split(',').collect() } else { vec![value.as_str()] };
        for value in values {
            text += &format!("{name}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"));
        }
    }
    let mut config: Config = text.parse().map_err(|error| super::session::in_words(&error))?;
    if config.get_user().is_none() {
        config
            .user(whoami::username().map_err(|error| format!("it names no user, and this one has no name: {error}"))?);
    }
    if config.get_tcp_user_timeout().is_none() {
        config.tcp_user_timeout(std::time::Duration::from_secs(10));
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_settings_and_is_shown_without_its_password() {
        let (settings, shown) = split("postgres://me:p%2Fw@d@one:1,[::1]/db?password=x%27y&sslmode=require").unwrap();
        assert_eq!(shown, "postgres://me@one:1,[::1]/db?sslmode=require");
        let config = configure(&settings).unwrap();
        assert_eq!((config.get_ports(), config.get_hosts().len()), (&[1, 5432][..], 2));
        assert_eq!(config.get_password(), Some(&b"x'y"[..]));
        assert_eq!(split("postgres://me:p%2Fw@d@one/db").unwrap().0["password"], "p/w@d");
        assert_eq!(split("postgresql:///db?host=/run/a%20b").unwrap().0["host"], "/run/a b");
    }

    #[test]
    fn mistakes_are_named_and_not_quoted() {
        for (url, part) in [
            ("postgres://me:hunter/2@host/db", "%2F"),
            ("postgres://me:hunter?2@host/db", "%3F"),
            ("postgres://me:hunter2/db", "port"),
            ("postgres://me:hunter2@host/db?sslmod=require", "sslmod"),
            ("postgres://me:hunter2@host/db?sslmode=yes", "verify-full"),
        ] {
            let error = Postgres::from_url(url).err().unwrap();
            assert!(error.contains(part) && !error.contains("hunter"), "{error}");
        }
    }
}
