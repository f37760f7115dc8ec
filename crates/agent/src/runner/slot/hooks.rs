//! `activate`, `setup.sh`, `check.sh` and `teardown.sh`: what each one's end means for the slot.

use super::{Program, Slot, Stage, tail_of};
use crate::cgroups::memory_reason;
use crate::runner::AgentLink;
use crate::runner::output::Capped;
use crate::runner::programs::Hook;
use crate::wire::FromRunner;
use scalebox_model::{Cause, Outcome, OutputPolicy, Wait, limits};
use std::time::Instant;

impl Slot {
    pub(super) fn start_hook(&mut self, agent: &mut AgentLink, hook: Hook) {
        if !self.programs.has(hook) {
            return self.hook_ended(agent, hook, Outcome::SUCCESS, String::new());
        }
        self.pipes.hooks.reset();
        let task = self.waiting.front().filter(|_| hook == Hook::Check).map(|batch| &batch[0]);
        match self.start_dir.enter().and_then(|()| self.programs.start_hook(hook, task)) {
            Ok(pid) => self.supervise(Program::Hook(hook, Capped::new(&OutputPolicy::default())), pid, Instant::now()),
            Err(message) if self.puts_off_hook(agent, hook, &message) => {}
            Err(message) => self.hook_ended(agent, hook, Outcome::of(Cause::CouldNotStart), message),
        }
    }

    pub(super) fn hook_ended(&mut self, agent: &mut AgentLink, hook: Hook, outcome: Outcome, output: String) {
        let words = memory_reason(outcome.cause).map_or_else(|| tail_of(&output), Into::into);
        let is_repeat = hook == Hook::Check && std::mem::replace(&mut self.last_check_output, output.clone()) == output;
        if self.programs.has(hook) && !is_repeat {
            agent.send(&FromRunner::HookOutput { hook: hook.to_string(), output });
        }
        self.work_dir.clear();
        self.work_dir.keep();
        match hook {
            Hook::Activate if self.stage != Stage::Activating => {}
            Hook::Activate if outcome.is_success() => {
                let failed = |cause| Stage::Ended(Some(format!("{hook} failed: {cause}")));
                self.stage = self.programs.adopt_activation().map_or_else(failed, |()| Stage::New);
            }
            Hook::Setup if outcome.is_success() && self.config.service.is_some() => {}
            Hook::Setup if outcome.is_success() => agent.send(&FromRunner::Up),
            Hook::Check if outcome.is_success() => {}
            Hook::Check if outcome.cause == Cause::Interrupted => self.checked = None,
            Hook::Check if outcome.cause != Cause::CouldNotStart => {
                self.checked = None;
                agent.send(&FromRunner::CheckFailed(Wait::Check { code: outcome.code, output: words }));
                self.give_back(agent, |_| true);
            }
            _ if outcome.is_success() || matches!(outcome.cause, Cause::Interrupted | Cause::Preempted) => {
                self.stage = Stage::Ended(None)
            }
            _ if outcome.cause == Cause::Timeout => {
                let limit = format!("{} s, or task_max_seconds if that is longer", limits::TEARDOWN_SECONDS);
                self.stage = Stage::Ended(Some(format!("{hook} ran past the limit of {limit}")));
            }
            _ => {
                let reason = format!("{hook} failed with code {}: {words}", outcome.code);
                self.stage = Stage::Ended(Some(reason.trim_end_matches([':', ' ']).into()));
            }
        }
    }
}
