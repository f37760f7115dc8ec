//! Programs compiled with Open MPI and with MPICH, under a plain `mpirun`, across three agents with no sshd.

use crate::support::*;

const ONE_CPU: &str = "--resource cpu=1";

fn parent_of(pid: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok().filter(|parent| *parent > 1)
}

fn all_reduce_survives_the_loss_of_an_agent(flavour: &str) {
    let mut fleet = Fleet::with_server_options("--host-timeout 2", &[]);
    fleet.scalebox("host drain h0").ok();
    ["n1", "n2", "n3"].into_iter().for_each(|host| fleet.join(host, ONE_CPU));
    fleet.write("all_reduce.c", include_str!("mpi/all_reduce.c"));
    fleet.shell(&format!("mpicc.{flavour} -o all_reduce all_reduce.c")).ok();
    let yaml = format!(
        "modules:\n  m:\n    run: mpirun.{flavour} ./all_reduce\n    parameters: {{gang: 3, gang_start: first}}\n    \
         environments: [OMPI_ALLOW_RUN_AS_ROOT=1, OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1]"
    );
    let app = fleet.run(&yaml, "a");
    let ranks: Vec<u32> = fleet.wait_for_lines("pids", 3).iter().map(|pid| pid.parse().unwrap()).collect();
    for host in ["n1", "n2", "n3"] {
        let agent = fleet.agent_pid(host);
        let is_its = |rank: &&u32| std::iter::successors(Some(**rank), |pid| parent_of(*pid)).any(|pid| pid == agent);
        assert_eq!(ranks.iter().filter(is_its).count(), 1, "the ranks in a slot of {host}");
    }

    fleet.agent_of("n2").kill();
    fleet.join("n4", ONE_CPU);
    fleet.wait_for_lines("pids", 6);
    assert!(!ranks.iter().any(|rank| is_alive(*rank)), "a rank of the first attempt is left over");
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(sorted_lines(&fleet.on(app, "app output")), ["rank 0 has 6", "rank 1 has 6", "rank 2 has 6"]);
    assert_eq!(fleet.table(app, "attempts"), ["2"]);
}

#[test]
fn open_mpi() {
    all_reduce_survives_the_loss_of_an_agent("openmpi");
}

#[test]
fn mpich() {
    all_reduce_survives_the_loss_of_an_agent("mpich");
}
