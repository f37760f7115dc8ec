//! Reading a database's URL as libpq does, with its variables for what the URL leaves out.

use super::login;
use super::tls::SYSTEM_ROOTS;
use percent_encoding::percent_decode_str;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use tokio::sync::watch;

const VARIABLES: [(&str, &str); 19] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("gssencmode", "PGGSSENCMODE"),
    ("requiressl", "PGREQUIRESSL"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
];

/// To pass over one of these would lead to another database than the user means, or leave out a check.
const UNSUPPORTED: [(&str, &str); 5] = [
    ("service", "PGSERVICE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("requirepeer", "PGREQUIREPEER"),
    ("require_auth", "PGREQUIREAUTH"),
];

const WITHOUT_EFFECT: [&str; 7] = [
    "client_encoding",
    "fallback_application_name",
    "gsslib",
    "krbsrvname",
    "sslcompression",
    "sslsni",
    "ssl_max_protocol_version",
];

/// Ours differ from libpq's where a server must notice a dead link.
const DEFAULTS: [(&str, &str); 7] = [
    ("application_name", "scalebox"),
    ("connect_timeout", "10"),
    ("keepalives_idle", "5"),
    ("keepalives_interval", "2"),
    ("keepalives_retries", "3"),
    ("tcp_user_timeout", "10000"),
    ("sslmode", "prefer"),
];

pub(super) type Settings = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Postgres {
    pub(super) settings: Settings,
    pub(super) logins: Arc<Mutex<login::History>>,
    /// A change makes every open session fail, also one that is waiting for an answer.
    pub(super) cut: watch::Sender<()>,
    shown: String,
}

impl Postgres {
    pub fn is_url(text: &str) -> bool {
        text.starts_with("postgres://") || text.starts_with("postgresql://")
    }

    /// No error quotes the URL, since a mistake may put a password anywhere in it.
    pub fn from_url(url: &str) -> Result<Self, String> {
        let (mut settings, shown) = split(url)?;
        // What the URL says in an older way still comes before a variable.
        require_tls_if_asked(&mut settings);
        for (name, variable) in VARIABLES.into_iter().chain(UNSUPPORTED) {
            if let Some(value) = std::env::var(variable).ok().filter(|value| !value.is_empty()) {
                settings.entry(name.into()).or_insert(value);
            }
        }
        translate(&mut settings)?;
        login::targets(&settings)?;
        Ok(Self { settings, logins: Arc::default(), cut: watch::Sender::new(()), shown })
    }
}

/// From libpq's settings to the driver's.
fn translate(settings: &mut Settings) -> Result<(), String> {
    if let Some((name, variable)) = UNSUPPORTED.iter().find(|(name, _)| settings.contains_key(*name)) {
        return Err(format!("{name} ({variable}) is not supported"));
    }
    if settings.remove("gssencmode").is_some_and(|mode| mode == "require") {
        return Err("gssencmode=require is not supported".into());
    }
    settings.retain(|name, _| !WITHOUT_EFFECT.contains(&name.as_str()));
    require_tls_if_asked(settings);
    // Anyone can get a certificate from one of those roots, so only the name in it proves anything.
    if settings.get("sslrootcert").is_some_and(|roots| roots == SYSTEM_ROOTS)
        && settings.entry("sslmode".into()).or_insert("verify-full".into()) != "verify-full"
    {
        return Err("sslrootcert=system needs sslmode=verify-full".into());
    }
    if let Some(count) = settings.remove("keepalives_count") {
        settings.insert("keepalives_retries".into(), count);
    }
    // A replica is of no use to a server.
    settings.insert("target_session_attrs".into(), "read-write".into());
    for (name, value) in DEFAULTS {
        settings.entry(name.into()).or_insert(value.into());
    }
    Ok(())
}

fn require_tls_if_asked(settings: &mut Settings) {
    let older_ways = ["ssl", "requiressl"].map(|name| settings.remove(name));
    if older_ways.iter().flatten().any(|value| value == "true" || value == "1") {
        settings.entry("sslmode".into()).or_insert("require".into());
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
    let ends_early = !authority.contains('@') && authority.contains(':') && query.contains('@');
    if database.contains('@') || ends_early && !query.contains("user=") {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_settings_and_is_shown_without_its_password() {
        let (settings, shown) = split("postgres://me:p%2Fw@d@one:1,[::1]/db?password=x%27y&sslmode=require").unwrap();
        assert_eq!(shown, "postgres://me@one:1,[::1]/db?sslmode=require");
        assert_eq!(["host", "port", "password"].map(|name| &settings[name]), ["one,::1", "1,", "x'y"]);
        assert_eq!(split("postgres://me:p%2Fw@d@one/db").unwrap().0["password"], "p/w@d");
        assert_eq!(split("postgresql:///db?host=/run/a%20b").unwrap().0["host"], "/run/a b");
    }

    #[test]
    fn mistakes_are_named_and_not_quoted() {
        for (url, part) in [
            ("postgres://me:hunter/2@host/db", "%2F"),
            ("postgres://me:a@b/hunter2@host/db", "%2F"),
            ("postgres://me:hunter2@host/db?sslcrl=revoked.pem", "sslcrl"),
            ("postgres://me:hunter2@one,two,three/db?port=1,2", "3 hosts"),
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
