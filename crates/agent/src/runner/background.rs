//! The processes that a script leaves running: how long they get, and what their ends mean for the run.

use super::phrases::{ending, listed, quoted};
use super::shell_line::RUN_PRELUDE;
use crate::processes::{Mark, SignalSets, Status, command_line, has_standard_output};
use crate::wire::RunnerConfig;
use rustix::process::{Pid, getpid};
use scalebox_model::{Cause, Outcome, Run};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Lets the likes of `exec > >(tee log)` write their last bytes, however short the grace is.
pub const LINGER: Duration = Duration::from_millis(100);
/// No event tells that a process has left the session, so the runner looks again and again.
const CHECK_PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
const MOST_NOTES: usize = 5;
/// What scripts end their helpers with.
const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGKILL, libc::SIGTERM];
/// These programs' code 1 is an answer, such as "no match", and a script that has read their output has no need to wait
/// for them.
const SEARCHERS: [&str; 9] = ["grep", "egrep", "fgrep", "zgrep", "rg", "pgrep", "which", "diff", "cmp"];
/// `ssh` exits so after any signal, as after a broken connection.
const SSH_ENDED: Outcome = Outcome { cause: Cause::Exit, code: 255 };
const ADVICE: &str = "end the script with `wait`, raise grace_seconds, or set `background: kill` if nothing needs it";

/// What `/proc` shows of a failed child until it is collected.
pub struct Zombie {
    pid: Pid,
    status: Status,
    mark: Option<Mark>,
    /// A shell makes what it starts with `&` ignore INT and QUIT.
    is_job: bool,
    catches_term: bool,
}

impl Zombie {
    pub fn of(pid: Pid) -> Option<Self> {
        let signals = SignalSets::of(pid)?;
        let is_job = signals.ignores(libc::SIGINT) && signals.ignores(libc::SIGQUIT);
        let catches_term = signals.may_have_got(libc::SIGTERM);
        Some(Self { pid, status: Status::of(pid)?, mark: Mark::of_process(pid), is_job, catches_term })
    }
}

/// A process that was seen after the script's end.
struct Survivor {
    name: String,
    /// Its signal sets when it was first seen.
    signals: SignalSets,
    /// The process had closed its output when the script ended, as a `<(…)` has once the script has read it to its end.
    was_done: bool,
    /// Whether it is the `ssh -W` that another `ssh` has started to reach a jump host. None until its words are seen.
    is_jump: Option<bool>,
}

pub struct Background {
    grace: Duration,
    /// The mark of what `setup.sh` has started.
    daemon_mark: Mark,
    /// The command has a `<(…)` and no `>(…)`, so a child that ends before it was most likely read from.
    reads_children: bool,
    survivors: HashMap<Pid, Survivor>,
    pub next_check: Option<Instant>,
    /// The first failure, with its message.
    pub failure: Option<(Outcome, String)>,
    pub notes: Vec<String>,
}

impl Background {
    /// None under `background: kill`.
    pub fn of(config: &RunnerConfig) -> Option<Self> {
        let holds = |part| match &config.run {
            Some(Run::Shell(line)) => line.contains(part),
            Some(Run::Argv(words)) => words.iter().any(|word| word.contains(part)),
            None => false,
        };
        (!config.kills_background).then(|| Self {
            grace: config.grace,
            daemon_mark: config.mark.for_daemons(),
            reads_children: holds("<(") && !holds(">("),
            survivors: HashMap::new(),
            next_check: None,
            failure: None,
            notes: Vec::new(),
        })
    }

    /// Says whether the processes that are left may go on. If not, the caller ends them.
    pub fn may_go_on(&mut self, left: &[Pid], script_ended: Instant, now: Instant) -> bool {
        let (mut children, mut daemons, mut awaits_zombie) = (Vec::new(), Vec::new(), false);
        for (pid, status) in left.iter().filter_map(|&pid| Some((pid, Status::of(pid)?))) {
            self.see(pid, &status);
            match status.is_zombie {
                true => awaits_zombie |= status.parent == getpid().as_raw_pid() && !is_daemon(&status),
                // A jump lasts as long as the connection that it carries, which may be a daemon's.
                false if is_daemon(&status) || self.survivors[&pid].is_jump == Some(true) => daemons.push(pid),
                false => children.push(pid),
            }
        }
        let is_awaited = !children.is_empty() || awaits_zombie || daemons.is_empty();
        let limit = script_ended + if is_awaited { self.grace.max(LINGER) } else { LINGER };
        if now < limit {
            self.next_check = Some(limit.min(now + (now - script_ended).clamp(CHECK_PAUSES[0], CHECK_PAUSES[1])));
            return true;
        }
        // Parents come first in `pids`, and a subshell's name says least, so the order is reversed.
        let names = |pids: &[Pid]| {
            let mut names: Vec<_> = pids.iter().rev().map(|pid| self.survivors[pid].name.clone()).collect();
            names.dedup();
            listed(names.into_iter(), ", ")
        };
        let (killed, ended) = (names(&children), names(&daemons));
        if !children.is_empty() {
            let seconds = self.grace.as_secs_f64();
            let message =
                format!("{killed} still ran {seconds} s after the script's end, and had to be killed: {ADVICE}");
            self.failure.get_or_insert((Outcome::of(Cause::Background), message));
        }
        if !daemons.is_empty() {
            self.notes.push(format!("a daemon was ended with the script: {ended}; setup.sh can start one that lasts"));
        }
        false
    }

    fn see(&mut self, pid: Pid, status: &Status) {
        let is_first_check = self.next_check.is_none();
        let survivor = self.survivors.entry(pid).or_insert_with(|| Survivor {
            name: quoted(&status.name),
            signals: SignalSets::of(pid).unwrap_or_default(),
            was_done: is_first_check,
            is_jump: None,
        });
        survivor.was_done = survivor.was_done && !has_standard_output(pid);
        let words = command_line(pid);
        if !words.is_empty() {
            survivor.is_jump = Some(status.name == "ssh" && words.iter().any(|word| word == "-W"));
        }
        match &words[..] {
            [] => {}
            [_, _, code, ..] if let Some(line) = code.strip_prefix(RUN_PRELUDE) => {
                survivor.name = format!("a subshell of {}", quoted(line));
            }
            words => survivor.name = quoted(&words.join(" ")),
        }
    }

    /// Call it for each failed child but the script, until the runner itself signals them.
    pub fn child_failed(&mut self, outcome: Outcome, zombie: &Zombie) {
        let survivor = self.survivors.get(&zombie.pid);
        if is_daemon(&zombie.status) || zombie.mark == Some(self.daemon_mark) || was_told_to_end(outcome, survivor) {
            return;
        }
        if is_ended_jump(outcome, zombie, survivor) {
            return;
        }
        let name = survivor.map_or_else(|| quoted(&zombie.status.name), |survivor| survivor.name.clone());
        let has_outlived_script = self.next_check.is_some() && survivor.is_none_or(|survivor| !survivor.was_done);
        let program = zombie.status.name.as_str();
        // `popen` starts `sh`, and its callers often read the output and never wait.
        let was_read = self.reads_children || program == "sh" || (outcome.code == 1 && SEARCHERS.contains(&program));
        if zombie.is_job || has_outlived_script || !was_read {
            let message = format!("{name} {}, in the background", ending(outcome));
            self.failure.get_or_insert((Outcome { cause: Cause::Background, ..outcome }, message));
        } else if self.notes.len() < MOST_NOTES {
            self.notes.push(format!("{name} {} before the script ended, and was not waited for", ending(outcome)));
        }
    }
}

fn is_daemon(status: &Status) -> bool {
    // A session whose leader is outside the container shows as 0, for the runner and its children alike.
    Status::of(getpid()).is_some_and(|runner| runner.session != status.session)
}

/// As it exits, `ssh -J` sends HUP to the `ssh` of its jump, and does not wait for it. A zombie has no words to show
/// that it was one, but only an `ssh` that has logged in catches signals.
fn is_ended_jump(outcome: Outcome, zombie: &Zombie, survivor: Option<&Survivor>) -> bool {
    let has_logged_in = zombie.status.name == "ssh" && zombie.catches_term;
    outcome == SSH_ENDED && survivor.and_then(|it| it.is_jump).unwrap_or(has_logged_in)
}

/// Whether the script may have ended this child, by a signal or by closing its pipe.
fn was_told_to_end(outcome: Outcome, survivor: Option<&Survivor>) -> bool {
    let signal = outcome.code - 128;
    // A signal from the script was still pending when the script ended, unless a handler had taken it.
    let may_have_got_it = || survivor.is_none_or(|it| it.was_done || it.signals.may_have_got(signal));
    let passes_it_on = outcome.cause == Cause::Exit && signal != libc::SIGKILL;
    signal == libc::SIGPIPE || (ENDING_SIGNALS.contains(&signal) && (may_have_got_it() || passes_it_on))
}
