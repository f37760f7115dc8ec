//! Logging in to PostgreSQL: passwords, TLS, and what is said when it fails.

use crate::database::{Database, PASSWORD};
use crate::support::*;

/// Runs a server until it is up, and gives whether its sessions use TLS, or why it ended.
fn log_in(sandbox: &Sandbox, database: &Database, server: Call) -> Result<bool, String> {
    let mut server = server.spawn();
    wait_until("the server to start or end", || sandbox.has_server() || !server.is_running());
    if !server.is_running() {
        assert_eq!(server.wait().code, 1);
        return Err(server.stderr());
    }
    let query = "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'scalebox' \
                 ORDER BY backend_start DESC LIMIT 1";
    Ok(database.sql(query) == "t")
}

#[test]
fn the_password_comes_from_three_places_and_shows_nowhere() {
    let (sandbox, database) = (Sandbox::new(), Database::start());
    let bare = database.url().replace(&format!(":{PASSWORD}"), "");
    let start = || sandbox.scalebox(format!("server start --store {bare}"));
    let error = log_in(&sandbox, &database, start().env("PGPASSWORD", "wrong")).unwrap_err();
    assert_contains(&error, "password authentication failed for user \"scalebox\"");
    assert_eq!((error.lines().count(), database.log().matches("password authentication failed").count()), (1, 1));
    let nowhere = sandbox.scalebox(format!("server start {}-missing", database.store())).fails(1);
    assert!(nowhere.contains("database \"state-missing\" does not exist") && !nowhere.contains(PASSWORD), "{nowhere}");
    log_in(&sandbox, &database, start().env("PGPASSWORD", PASSWORD)).unwrap();
    sandbox.shell(&format!("umask 077; echo '127.0.0.1:*:state:scalebox:{PASSWORD}' > ~/.pgpass")).ok();
    log_in(&sandbox, &database, start()).unwrap();

    let server = sandbox.start_server(&database.store());
    sandbox.agent_pid("h0");
    let arguments = std::fs::read_to_string(format!("/proc/{}/cmdline", server.pid())).unwrap();
    for shown in [arguments, sandbox.scalebox("status").ok(), sandbox.scalebox("status --json").ok()] {
        assert!(shown.contains(&bare) && !shown.contains(PASSWORD), "{shown}");
    }
    assert!(!server.stderr().contains(PASSWORD));
    sandbox.shell(&format!("grep -rI {PASSWORD} $SCALEBOX_HOME")).exits(1);

    drop(server);
    assert_contains(&sandbox.scalebox("app list").fails(1), &format!("server start --store {bare}"));
    assert!(!sandbox.home().join("state.db").exists());
}

#[test]
fn tls_follows_sslmode() {
    let (sandbox, mut database) = (Sandbox::new(), Database::start());
    let attempt = |database: &Database, host: &str, query: &str| {
        let url = format!("{}?{query}", database.url().replace("127.0.0.1", host));
        log_in(&sandbox, database, sandbox.scalebox("server start --store").arg(url).dir(database.files.dir()))
    };
    let refusal = |database: &Database, query| attempt(database, "127.0.0.1", query).unwrap_err();
    assert_eq!(attempt(&database, "127.0.0.1", ""), Ok(false));
    assert_contains(&refusal(&database, "sslmode=require"), "does not support TLS");

    let setup = r#"
        set -e; umask 077
        request() { openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost "$@"; }
        request -x509 -keyout other.key -out other.crt
        request -x509 -subj /CN=root -keyout root.key -out root.crt
        request -keyout data/server.key -out server.csr
        sign() { openssl x509 -req -in server.csr -CA root.crt -CAkey root.key "$@"; }
        sign -out plain.crt
        sign -out named.crt -extfile <(echo subjectAltName=DNS:localhost)
        openssl req -x509 -key data/server.key -subj /CN=localhost -out own.crt
        echo 'ssl = on' >> data/postgresql.conf
        printf 'local all all trust\nhostssl all all all scram-sha-256\n' > data/pg_hba.conf"#;
    database.shell(setup).ok();
    for (certificate, root) in [("named.crt", "root.crt"), ("plain.crt", "root.crt"), ("own.crt", "own.crt")] {
        database.crash();
        database.shell(&format!("cp {certificate} data/server.crt")).ok();
        database.resume();
        let verify = |host, mode| attempt(&database, host, &format!("sslmode=verify-{mode}&sslrootcert={root}"));
        assert_eq!([verify("localhost", "full"), verify("127.0.0.1", "ca")], [Ok(true), Ok(true)], "{certificate}");
        assert_contains(&verify("127.0.0.1", "full").unwrap_err(), "invalid peer certificate");
        assert_contains(&refusal(&database, "sslmode=require&sslrootcert=other.crt"), "invalid peer certificate");
    }
    for query in ["", "sslmode=allow", "sslmode=require"] {
        assert_eq!(attempt(&database, "127.0.0.1", query), Ok(true), "{query}");
    }
    assert_contains(&refusal(&database, "sslmode=disable"), "no pg_hba.conf entry");
    assert_contains(&refusal(&database, "sslmode=verify-ca"), "needs a root certificate");
}
