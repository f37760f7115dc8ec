//! Linux 3.10, as far as a filter can show it: every system call that is newer fails as unknown.

use crate::support::*;
use std::os::unix::process::CommandExt;

/// Calls are numbered in the order in which they were added, and this is the last one of 3.10.
const NEWEST_CALL: u32 = libc::SYS_finit_module as u32;

fn refuse_newer_calls() -> std::io::Result<()> {
    let step = |code: u32, skip_if_true, k| libc::sock_filter { code: code as u16, jt: skip_if_true, jf: 0, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGT, 1, NEWEST_CALL),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel copies the filter.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[test]
fn a_batch_job_runs_tasks_with_the_system_calls_of_linux_3_10() {
    let sandbox = Sandbox::new();
    sandbox.script("bin/sbatch", "cat > job; SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=1 sh job > log 2>&1 & echo 7");
    sandbox.script("bin/squeue", "[ -e cancelled ] || echo '7|RUNNING|1:00:00|None'");
    sandbox.script("bin/scancel", "touch cancelled");
    sandbox.script("bin/sinfo", "echo 'main*|1|16000|(null)'");
    let start = sandbox.shell("PATH=$PWD/bin:$PATH TMPDIR=$PWD exec scalebox server start --listen 127.0.0.1:0");
    // SAFETY: it makes only system calls.
    let _server = start.configure(|command| _ = unsafe { command.pre_exec(refuse_newer_calls) }).spawn();
    wait_until("the server to start", || sandbox.has_server());
    sandbox.app(
        "clusters: {hpc: {backend: {type: slurm}}}\ncluster: hpc\n\
         modules: {m: {run: 'grep Seccomp: /proc/self/status > $1; touch $WORK_DIR/left; [ $1 = good ]'}}",
    );
    let app = sandbox.scalebox("run --wait").stdin("good\nbad\n").exits(1).app_id();
    assert_eq!(table(&sandbox.tasks(app), "code host"), ["0 n1", "1 n1"]);
    assert_eq!(sandbox.read("good"), "Seccomp:\t2\n");
}
