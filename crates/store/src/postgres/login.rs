//! Logging in to the first of a URL's hosts that takes writes.

use super::session::{in_words, within};
use super::tls::Tls;
use super::url::{Settings, take_file};
use super::{Postgres, password};
use scalebox_engine::{StoreError, Stored};
use std::sync::PoisonError;
use std::time::{Duration, Instant};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, Error};

const SOCKET_DIRECTORY: &str = "/var/run/postgresql";
/// Each try of a wrong password could count towards locking the account.
const WRONG_PASSWORD_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct History {
    /// Which of the hosts last took a log-in. It is tried first.
    last_host: usize,
    wrong_password: Option<WrongPassword>,
}

struct WrongPassword {
    password: Option<Vec<u8>>,
    refused: Instant,
    words: String,
}

impl History {
    fn recent_refusal(&self, target: &Target) -> Option<String> {
        let wrong = self.wrong_password.as_ref().filter(|wrong| wrong.refused.elapsed() < WRONG_PASSWORD_PAUSE)?;
        (wrong.password.as_deref() == target.config.get_password()).then(|| wrong.words.clone())
    }
}

/// One host. The driver could go through several, but would wait for ever at one that accepts and then says nothing.
pub(super) struct Target {
    name: String,
    config: Config,
    tls: Tls,
    timeout: Option<Duration>,
}

/// Files are read anew each time, so a running server takes up a changed password or certificate.
pub(super) fn targets(settings: &Settings) -> Result<Vec<Target>, String> {
    let mut shared = settings.clone();
    let lists = ["host", "hostaddr", "port"].map(|name| shared.remove(name).unwrap_or_default());
    let lists = lists.each_ref().map(|list| list.split(',').collect::<Vec<_>>());
    let count = lists[0].len().max(lists[1].len());
    if lists.iter().any(|list| ![1, count].contains(&list.len())) {
        return Err(format!("it names {count} hosts, and another number of ports or addresses"));
    }
    let target = |index| Target::new(shared.clone(), lists.each_ref().map(|list| list[index % list.len()]));
    (0..count).map(target).collect()
}

pub(super) async fn connect(database: &Postgres) -> Stored<Client> {
    let targets = targets(&database.settings).map_err(StoreError)?;
    let history = || database.logins.lock().unwrap_or_else(PoisonError::into_inner);
    let (first, mut failures) = (history().last_host, Vec::new());
    for (index, target) in targets.iter().enumerate().cycle().skip(first).take(targets.len()) {
        if let Some(words) = history().recent_refusal(target) {
            return Err(StoreError(words));
        }
        let errors = match within(target.timeout, async { Ok(target.connect().await) }).await {
            Ok(Ok(client)) => {
                history().last_host = index;
                return Ok(client);
            }
            Ok(Err(errors)) => errors,
            Err(silence) => {
                failures.push(format!("{}: {silence}", target.name));
                continue;
            }
        };
        failures.extend(errors.iter().map(|error| format!("{}: {}", target.name, in_words(error))));
        if errors.iter().any(|error| error.code() == Some(&SqlState::INVALID_PASSWORD)) {
            let password = target.config.get_password().map(Vec::from);
            history().wrong_password =
                Some(WrongPassword { password, refused: Instant::now(), words: failures.join("; ") });
            break;
        }
    }
    failures.dedup();
    Err(StoreError(failures.join("; ")))
}

impl Target {
    fn new(mut settings: Settings, [host, address, port]: [&str; 3]) -> Result<Self, String> {
        let host = [host, address].into_iter().find(|name| !name.is_empty()).unwrap_or(SOCKET_DIRECTORY);
        let tls = Tls::take_from(&mut settings, host.starts_with('/') && address.is_empty())?;
        let password_file = take_file(&mut settings, "passfile", ".pgpass");
        settings.extend([("host".into(), host.into()), ("port".into(), port.into())]);
        settings.extend((!address.is_empty()).then(|| ("hostaddr".into(), address.into())));
        let mut config = configure(&settings)?;
        let (user, port) = (config.get_user().unwrap_or_default(), config.get_ports()[0].to_string());
        let listed_host = if host == SOCKET_DIRECTORY { "localhost" } else { host };
        if let Some(file) = password_file.filter(|_| config.get_password().is_none())
            && let Some(password) =
                password::look_up(&file, [listed_host, &port, config.get_dbname().unwrap_or(user), user])?
        {
            config.password(password);
        }
        let timeout = config.get_connect_timeout().copied();
        if let Some(timeout) = timeout {
            // That leaves time for a second address of the name.
            config.connect_timeout(timeout / 2);
        }
        Ok(Self { name: format!("{host}:{port}"), config, tls, timeout })
    }

    async fn connect(&self) -> Result<Client, Vec<Error>> {
        let attempt = async |mode| self.config.clone().ssl_mode(mode).connect(self.tls.connector.clone()).await;
        let (client, connection) = match (attempt(self.tls.tries.0).await, self.tls.tries.1) {
            (Err(first), Some(other)) if may_depend_on_tls(&first) => {
                attempt(other).await.map_err(|second| vec![first, second])?
            }
            (connected, _) => connected.map_err(|error| vec![error])?,
        };
        tokio::spawn(connection);
        Ok(client)
    }
}

fn configure(settings: &Settings) -> Result<Config, String> {
    let quoted = |(name, value): (_, &String)| format!("{name}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"));
    let mut config: Config =
        settings.iter().map(quoted).collect::<String>().parse().map_err(|error| in_words(&error))?;
    if config.get_user().is_none() {
        config
            .user(whoami::username().map_err(|error| format!("it names no user, and this one has no name: {error}"))?);
    }
    Ok(config)
}

/// A wrong password is not tried twice.
fn may_depend_on_tls(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
        || cause.and_then(std::io::Error::get_ref).is_some_and(|cause| cause.is::<rustls::Error>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio_postgres::config::SslMode;

    fn targets_of(url: &str) -> Vec<Target> {
        targets(&Postgres::from_url(url).unwrap().settings).unwrap()
    }

    #[test]
    fn only_a_unix_socket_goes_without_the_tls_that_is_asked_for() {
        let modes = |url| targets_of(url).iter().map(|target| target.tls.tries.0).collect::<Vec<_>>();
        assert_eq!(modes("postgres://me@/db?hostaddr=127.0.0.1&sslmode=require"), [SslMode::Require]);
        assert_eq!(modes("postgres://me@one,%2Frun/db?ssl=true"), [SslMode::Require, SslMode::Disable]);
    }

    #[test]
    fn the_settings_of_libpq_reach_the_driver() {
        let query = "keepalives_count=7&gssencmode=disable&client_encoding=UTF8&target_session_attrs=primary";
        let targets = targets_of(&format!("postgres://me:x%27%5Cy@one:1,[::1]/db?{query}"));
        assert_eq!(targets.iter().map(|target| &target.name).collect::<Vec<_>>(), ["one:1", "::1:5432"]);
        let config = &targets[1].config;
        assert_eq!((config.get_keepalives_retries(), config.get_password()), (Some(7), Some(&br"x'\y"[..])));
    }
}
