//! Debian's PostgreSQL on loopback, for one test.

use crate::support::*;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

pub const PASSWORD: &str = "hunter2-of-the-database";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// Its role `scalebox` is no superuser, and its database `state` does not sort texts byte by byte.
pub struct Database {
    server: Option<Process>,
    pub port: u16,
    pub files: Sandbox,
}

fn programs() -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").expect("Debian's postgresql");
    versions.flatten().map(|version| version.path().join("bin")).max().unwrap()
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Database {
    pub fn start() -> Self {
        let (files, port) = (Sandbox::new(), free_port());
        if rustix::process::geteuid().is_root() {
            files.program("chown").arg("-R").arg(NOBODY.to_string()).arg(files.root()).ok();
        }
        let mut database = Self { server: None, port, files };
        let options =
            "-U postgres -E UTF8 --locale-provider=icu --icu-locale=en-US --auth-host=scram-sha-256 --no-sync";
        database.shell(&format!("initdb {options} data")).ok();
        database.resume();
        database.psql("postgres", &format!("CREATE ROLE scalebox LOGIN PASSWORD '{PASSWORD}'"));
        database.psql("postgres", "CREATE DATABASE state OWNER scalebox");
        database
    }

    /// As the owner of its files, with its programs on the path.
    pub fn shell(&self, line: &str) -> Call {
        let call = self.files.shell(&format!("PATH={}:$PATH; {line}", programs().display()));
        let call = call.env("PGHOST", self.files.dir()).env("PGPORT", self.port.to_string()).env("PGUSER", "postgres");
        call.configure(|command| {
            if rustix::process::geteuid().is_root() {
                command.uid(NOBODY).gid(NOBODY);
            }
        })
    }

    /// It skips the shutdown checkpoint, so that the next start recovers as from a crash.
    pub fn crash(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.signal(Signal::QUIT);
            server.wait();
        }
    }

    pub fn resume(&mut self) {
        let mut server = self.shell("exec postgres -D data -h 127.0.0.1 -k $PGHOST -c log_connections=on").spawn();
        wait_until("the database", || {
            assert!(server.is_running(), "the database has ended: {}", server.stderr());
            self.shell("pg_isready").run().code == 0
        });
        self.server = Some(server);
    }

    /// Changes its files, and starts it again.
    pub fn reconfigure(&mut self, line: &str) {
        self.crash();
        self.shell(line).ok();
        self.resume();
    }

    pub fn log(&self) -> String {
        self.server.as_ref().unwrap().stderr()
    }

    pub fn url(&self) -> String {
        format!("postgres://scalebox:{PASSWORD}@127.0.0.1:{}/state", self.port)
    }

    /// The option for a server.
    pub fn store(&self) -> String {
        format!("--store {}", self.url())
    }

    /// The rows, with `|` between their columns.
    #[track_caller]
    pub fn sql(&self, query: &str) -> String {
        self.psql("state", query)
    }

    #[track_caller]
    fn psql(&self, database: &str, query: &str) -> String {
        self.shell(&format!("psql -XAtq -v ON_ERROR_STOP=1 {database}")).stdin(query).ok().trim_end().into()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.crash();
    }
}
