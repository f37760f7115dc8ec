//! A slot's part in a gang: the wait for the other members, and the variables and files by which they find each other.

use scalebox_model::{AttemptId, GangStart};
use scalebox_protocol::GangMember;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// What a member runs under `gang_start: first`, unless it is member 0.
pub const SERVE: [&str; 3] = ["scalebox", "gang", "serve"];
const LAUNCHER: &str = "#!/bin/sh\nexec scalebox gang exec -- \"$@\"\n";

/// How far the member that is next in the slot has come.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Barrier {
    #[default]
    None,
    Ready(AttemptId),
    /// With `MASTER_PORT`.
    Open(AttemptId, u16),
}

/// A port on which nothing listens, on any of the host's addresses.
pub fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?.local_addr()?.port())
}

pub fn serves_first(member: &GangMember) -> bool {
    member.start == GangStart::First && member.rank > 0
}

/// These replace any variables of the same names.
pub fn variables(member: &GangMember, port: u16, slot_dir: &Path) -> io::Result<Vec<(String, String)>> {
    let numbers = [
        ("GANG_RANK", member.rank),
        ("GANG_SIZE", member.size),
        ("RANK", member.rank),
        ("WORLD_SIZE", member.size),
        ("LOCAL_RANK", member.local_rank),
        ("LOCAL_WORLD_SIZE", member.local_size),
        ("MASTER_PORT", port.into()),
    ];
    let mut variables = Vec::from(numbers.map(|(name, number)| (name, number.to_string())));
    variables.push(("MASTER_ADDR", member.master.clone()));
    if member.start == GangStart::First {
        let launcher = write(slot_dir.join("gang-launcher"), LAUNCHER)?;
        std::fs::set_permissions(&launcher, PermissionsExt::from_mode(0o755))?;
        // Open MPI's daemons start further ones.
        variables.push(("OMPI_MCA_plm_rsh_agent", launcher.clone()));
        if member.rank == 0 {
            let hosts = write(slot_dir.join("gang-hosts"), &(member.names.join("\n") + "\n"))?;
            let names = ["GANG_HOSTFILE", "OMPI_MCA_orte_default_hostfile", "HYDRA_HOST_FILE"];
            variables.extend(names.map(|name| (name, hosts.clone())));
            variables.push(("HYDRA_LAUNCHER_EXEC", launcher));
            variables.extend(MPI_SETTINGS.map(|(name, value)| (name, value.into())));
        } else {
            // Daemons of one host crash if they share a session directory, and `mpirun` would pass its own on to all.
            variables.push(("OMPI_MCA_orte_tmpdir_base", slot_dir.to_string_lossy().into()));
        }
    }
    let own = variables.into_iter().map(|(name, value)| (name.into(), value));
    Ok(own.chain(member.device_variables.clone()).collect())
}

/// Both launchers would rather ask a batch system, in whose job the agent may run, for hosts and for a way to reach them.
const MPI_SETTINGS: [(&str, &str); 5] = [
    ("HYDRA_LAUNCHER", "rsh"),
    ("HYDRA_RMK", "user"),
    ("OMPI_MCA_plm", "rsh"),
    ("OMPI_MCA_ras", "^slurm,gridengine,tm,lsf"),
    ("OMPI_MCA_if_base_do_not_resolve", "1"),
];

/// These count only where the user has not set them.
pub fn defaults(member: &GangMember) -> impl Iterator<Item = (&'static str, &'static str)> {
    let defaults = [
        Some(("OMPI_MCA_orte_set_default_slots", "1")),
        // Each member looks like a host of its own, so the ranks of one host would all be bound to its first core.
        Some(("OMPI_MCA_hwloc_base_binding_policy", "none")),
        member.is_on_loopback.then_some(("OMPI_MCA_btl_tcp_if_include", "lo")),
        member.is_on_loopback.then_some(("HYDRA_IFACE", "lo")),
    ];
    let is_launcher = member.start == GangStart::First && member.rank == 0;
    defaults.into_iter().flatten().filter(move |_| is_launcher)
}

fn write(path: PathBuf, text: &str) -> io::Result<String> {
    std::fs::write(&path, text).map(|()| path.to_string_lossy().into())
}
