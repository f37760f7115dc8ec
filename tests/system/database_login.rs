//! Logging in to PostgreSQL: passwords, TLS, and what is said when it fails.

use crate::database::{Database, PASSWORD, free_port};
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
    let server = start().env("PGPASSWORD", PASSWORD).spawn();
    wait_until("the server to start", || sandbox.has_server());
    sandbox.shell(&format!("grep -q {PASSWORD} /proc/{}/environ", sandbox.agent_pid("h0"))).exits(1);
    drop(server);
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
    let _server = sandbox.start_server("");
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
        request -subj /CN=scalebox -keyout client.key -out client.csr
        sign -in client.csr -out client.crt
        sign -out named.crt -extfile <(echo subjectAltName=DNS:localhost)
        openssl req -x509 -key data/server.key -subj /CN=localhost -addext subjectAltName=DNS:localhost -out own.crt
        faketime '-2 years' openssl req -x509 -key data/server.key -subj /CN=localhost -out expired.crt
        echo 'ssl = on' >> data/postgresql.conf
        printf 'local all all trust\nhostssl all all all scram-sha-256\n' > data/pg_hba.conf"#;
    database.shell(setup).ok();
    let certificates = [("named.crt", "root.crt"), ("own.crt", "own.crt")];
    for (version, (certificate, root)) in ["1.3", "1.2"].iter().flat_map(|it| certificates.map(|pair| (it, pair))) {
        let limit = format!("echo \"ssl_max_protocol_version = 'TLSv{version}'\" >> data/postgresql.conf");
        database.reconfigure(&format!("cp {certificate} data/server.crt; {limit}"));
        let verify = |host, mode| attempt(&database, host, &format!("sslmode=verify-{mode}&sslrootcert={root}"));
        assert_eq!([verify("localhost", "full"), verify("127.0.0.1", "ca")], [Ok(true), Ok(true)], "{certificate}");
        assert_contains(&verify("127.0.0.1", "full").unwrap_err(), "invalid peer certificate");
        assert_contains(&refusal(&database, "sslmode=require&sslrootcert=other.crt"), "invalid peer certificate");
    }
    database.reconfigure("cp named.crt data/server.crt");
    let with_system_roots = |roots, host, query| {
        let url = format!("{}?sslrootcert=system{query}", database.url().replace("127.0.0.1", host));
        let start = sandbox.scalebox("server start --store").arg(url).env("SSL_CERT_FILE", database.files.path(roots));
        log_in(&sandbox, &database, start)
    };
    assert_eq!(with_system_roots("root.crt", "localhost", ""), Ok(true));
    assert_contains(&with_system_roots("root.crt", "127.0.0.1", "").unwrap_err(), "not valid for name");
    assert_contains(&with_system_roots("other.crt", "localhost", "").unwrap_err(), "UnknownIssuer");
    assert_contains(&with_system_roots("root.crt", "localhost", "&sslmode=require").unwrap_err(), "verify-full");
    database.reconfigure("cp expired.crt data/server.crt");
    assert_contains(&refusal(&database, "sslmode=verify-ca&sslrootcert=expired.crt"), "expired");
    // A certificate of version 1 serves only where it is not checked.
    database.reconfigure("cp plain.crt data/server.crt");
    assert_contains(&refusal(&database, "sslmode=verify-ca&sslrootcert=root.crt"), "UnsupportedCertVersion");
    for query in ["", "sslmode=allow", "sslmode=require"] {
        assert_eq!(attempt(&database, "127.0.0.1", query), Ok(true), "{query}");
    }
    assert_contains(&refusal(&database, "sslmode=disable"), "no pg_hba.conf entry");
    assert_contains(&refusal(&database, "sslmode=verify-ca"), "needs a root certificate");
    assert_contains(&refusal(&database, "sslmode=require&ssl_min_protocol_version=TLSv1.3"), "ProtocolVersion");
    let start = |query| sandbox.scalebox("server start --store").arg(format!("{}?{query}", database.url()));
    assert_eq!(log_in(&sandbox, &database, start("ssl=true").env("PGSSLMODE", "disable")), Ok(true));
    let list = sandbox.write(sandbox.user_home().join(".postgresql/root.crl"), "");
    assert_contains(&refusal(&database, "sslmode=verify-ca&sslrootcert=own.crt"), "revocation lists");
    std::fs::remove_file(list).unwrap();

    database.reconfigure(
        r#"echo "ssl_ca_file = '../root.crt'" >> data/postgresql.conf; sed -i s/scram-sha-256/cert/ data/pg_hba.conf"#,
    );
    assert_eq!(attempt(&database, "127.0.0.1", "sslcert=client.crt&sslkey=client.key"), Ok(true));
    assert_contains(&refusal(&database, "sslmode=require"), "requires a valid client certificate");
    assert_contains(&refusal(&database, "sslcert=client.crt"), "sslkey");
}

#[test]
fn direct_negotiation_starts_with_tls_and_names_the_protocol() {
    let (sandbox, listener) = (Sandbox::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("postgres://me@{}/db?sslmode=require&sslnegotiation=direct", listener.local_addr().unwrap());
    let _server = sandbox.scalebox("server start --store").arg(url).spawn();
    let (mut stream, mut acceptor) = (listener.accept().unwrap().0, rustls::server::Acceptor::default());
    let accepted =
        wait_for("the greeting", || acceptor.read_tls(&mut stream).map(|_| acceptor.accept().ok()?).unwrap());
    assert!(accepted.client_hello().alpn().unwrap().eq([b"postgresql"]));
}

#[test]
fn of_several_hosts_the_first_that_takes_writes_is_used() {
    let (sandbox, mut replica, primary) = (Sandbox::new(), Database::start(), Database::start());
    replica.reconfigure("touch data/standby.signal");
    let frozen = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let start = |ports: &[u16], password: &str| {
        let hosts: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
        let url = format!("postgres://scalebox@{}/state?connect_timeout=3", hosts.join(","));
        log_in(&sandbox, &primary, sandbox.scalebox("server start --store").arg(url).env("PGPASSWORD", password))
    };
    start(&[frozen.local_addr().unwrap().port(), replica.port, primary.port], PASSWORD).unwrap();
    assert_contains(&start(&[replica.port], PASSWORD).unwrap_err(), "does not allow writes");
    assert_contains(&start(&[replica.port, primary.port], "wrong").unwrap_err(), "password authentication failed");
    assert!(!primary.log().contains("password authentication failed"));
}

#[test]
fn a_running_server_does_not_repeat_a_wrong_password_and_takes_up_a_changed_file() {
    let (sandbox, database) = (Sandbox::new(), Database::start());
    let write = |password: &str| sandbox.shell(&format!("umask 077; echo '*:*:*:*:{password}' > ~/.pgpass")).ok();
    write(PASSWORD);
    let server = sandbox.start_server(&database.store().replace(&format!(":{PASSWORD}"), ""));
    database.sql("ALTER ROLE scalebox PASSWORD 'another'");
    database.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'scalebox'");
    wait_until("the refusal", || server.stderr().contains("password authentication failed"));
    assert_contains(&sandbox.scalebox("status").fails(1), "password authentication failed");
    assert_eq!(database.log().matches("password authentication failed").count(), 1);
    write("another");
    assert_eq!(sandbox.scalebox("run --wait -- echo").stdin("a\n").ok(), "a\n");
}

#[test]
fn a_pooler_serves_in_session_mode_and_is_refused_in_transaction_mode() {
    let (sandbox, database, port) = (Sandbox::new(), Database::start(), free_port());
    let pool = |mode| format!("{mode} = host=127.0.0.1 port={} dbname=state pool_mode={mode}", database.port);
    let own = format!("listen_addr=127.0.0.1\nlisten_port={port}\nunix_socket_dir=\nauth_file=users");
    database.files.write("users", format!("\"scalebox\" \"{PASSWORD}\"\n"));
    database
        .files
        .write("pools.ini", format!("[databases]\n{}\n{}\n[pgbouncer]\n{own}\n", pool("session"), pool("transaction")));
    let pooler = database.shell("exec /usr/sbin/pgbouncer pools.ini").spawn();
    wait_until("the pooler", || pooler.stderr().contains("process up"));
    let store = |mode| format!("--store postgres://scalebox:{PASSWORD}@127.0.0.1:{port}/{mode}");
    assert_contains(&sandbox.scalebox(format!("server start {}", store("transaction"))).fails(1), "session mode");
    let _server = sandbox.start_server(&store("session"));
    assert_eq!(sandbox.scalebox("run --wait -- echo").stdin("a\n").ok(), "a\n");
}
