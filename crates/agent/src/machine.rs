//! This host: who it is, what it has, and the directories that its agent keeps.

use crate::attributes::{own_locality, own_umask};
use crate::cgroups::Cgroups;
use crate::discovery::{Discovered, Gpu, discover};
use crate::hash::stable_hash;
use crate::options::Options;
use crate::processes::Mark;
use crate::tools::Tools;
use anyhow::{Context, anyhow, ensure};
use rustix::process::{self, Resource, Rlimit};
use scalebox_model::{Amount, HEAD_HOST, LOCAL_CLUSTER, check_host_name};
use scalebox_protocol::{Hello, private_file, random_bytes};
use std::fs::{self, File, TryLockError};
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub struct Machine {
    pub name: String,
    /// Empty until a joining agent has reached its server.
    pub address: String,
    pub mark: Mark,
    pub tools: Tools,
    pub cgroups: Cgroups,
    pub gpus: Vec<Gpu>,
    pub has_time_limit: bool,
    pub umask: u32,
    /// The name of the agent's user.
    pub user: String,
    /// The main one first.
    pub groups: Vec<u32>,
    /// The user's own limit, for tasks whose submitter gives none. The agent raises its own, for its slots' sockets.
    pub open_files: Option<u64>,
    home: PathBuf,
    hello: Hello,
    lock: File,
}

impl Machine {
    /// None if another agent has this home.
    pub fn acquire(options: &Options) -> anyhow::Result<Option<Self>> {
        options.home.create().with_context(|| format!("cannot make {}", options.home.0.display()))?;
        let home = options.home.0.canonicalize()?;
        ensure!(
            home.to_str().is_some_and(|path| !path.contains(':')),
            "{} goes on PATH, so it must be UTF-8 with no colon",
            home.display()
        );
        let own_dir = home.join("agent");
        fs::create_dir_all(&own_dir)?;
        let lock = private_file().open(own_dir.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            other => other.with_context(|| format!("cannot lock {}", own_dir.display()))?,
        }
        let found = discover(options)?;
        let hello = make_hello(options, &found, machine_id(&own_dir.join("machine"))?)?;
        let open_files = process::getrlimit(Resource::Nofile);
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });
        Ok(Some(Self {
            name: hello.name.clone(),
            address: options.address.clone().or_else(|| options.join.is_none().then(own_address)).unwrap_or_default(),
            mark: Mark::of_agent(stable_hash((hello.machine, home.as_os_str().as_encoded_bytes()))),
            tools: Tools::install(own_dir.join("tools")).context("cannot install the helpers of tasks")?,
            cgroups: Cgroups::find(),
            gpus: found.gpus,
            has_time_limit: options.time_limit.is_some(),
            umask: own_umask(),
            user: std::env::var("USER").unwrap_or("scalebox".into()),
            groups: [process::getegid()].into_iter().chain(process::getgroups()?).map(|id| id.as_raw()).collect(),
            open_files: open_files.current,
            home,
            hello,
            lock,
        }))
    }

    /// The host's part of `Hello`. The caller adds its runners and attempts.
    pub fn hello(&self) -> Hello {
        Hello { address: self.address.clone(), enforcement: self.cgroups.enforcement(), ..self.hello.clone() }
    }

    pub fn offers(&self, resource: &str) -> Amount {
        self.hello.resources.get(resource).copied().unwrap_or_default()
    }

    pub fn home_is_removed(&self) -> bool {
        self.lock.metadata().is_ok_and(|lock| lock.nlink() == 0)
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn own_dir(&self, name: &str) -> PathBuf {
        self.home.join("agent").join(name)
    }

    pub fn scratch_dir(&self) -> PathBuf {
        self.home.join("scratch")
    }

    pub fn apps_dir(&self) -> PathBuf {
        self.scratch_dir().join("apps")
    }
}

fn make_hello(options: &Options, found: &Discovered, machine: u64) -> anyhow::Result<Hello> {
    let system = rustix::system::uname();
    let short_name = system.nodename().to_string_lossy().split('.').next().unwrap_or_default().to_owned();
    let name = options.name.clone().unwrap_or(if options.join.is_none() { HEAD_HOST.into() } else { short_name });
    check_host_name(&name).map_err(|cause| anyhow!("{cause}; --name sets another"))?;
    Ok(Hello {
        name,
        cluster: options.cluster.clone().unwrap_or(LOCAL_CLUSTER.into()),
        pid: std::process::id(),
        machine,
        kernel: fs::read_to_string(BOOT_ID).with_context(|| format!("cannot read {BOOT_ID}"))?,
        boot: u64::from_le_bytes(random_bytes()),
        resources: found.resources.clone(),
        labels: found.labels.clone(),
        devices: found.gpus.iter().map(|gpu| gpu.id.clone()).collect(),
        device_names: found.gpus.iter().map(|gpu| gpu.names.clone()).collect(),
        locality: own_locality(),
        ..Hello::default()
    })
}

fn machine_id(file: &Path) -> anyhow::Result<u64> {
    if let Some(id) = fs::read_to_string(file).ok().and_then(|text| text.trim().parse().ok()) {
        return Ok(id);
    }
    let id = u64::from_le_bytes(random_bytes());
    fs::write(file, format!("{id}\n")).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(id)
}

/// The first IPv4 address of an interface that is running, else the loopback one.
fn own_address() -> String {
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let found =
        interfaces.find(|interface| interface.is_oper_up() && !interface.is_loopback() && interface.ip().is_ipv4());
    found.map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.ip()).to_string()
}
