//! A replica: the run script is the slot's whole life between `setup.sh` and `teardown.sh`.

use super::{Program, Slot, Stage, tail_of};
use crate::cgroups::memory_reason;
use crate::runner::AgentLink;
use crate::runner::output::Capped;
use crate::runner::readiness::Readiness;
use crate::wire::FromRunner;
use scalebox_model::{Outcome, OutputPolicy};
use std::time::Instant;

/// The name of the service's output in `slot show`.
const OUTPUT: &str = "service";

impl Slot {
    pub(super) fn start_service(&mut self, agent: &mut AgentLink) {
        self.pipes.hooks.reset();
        let readiness =
            self.config.service.as_ref().and_then(|service| service.ready.as_ref()).map(|_| Readiness::new());
        match self.start_dir.enter().and_then(|()| self.programs.start_service()) {
            Ok(pid) => {
                if readiness.is_none() {
                    agent.send(&FromRunner::Up);
                }
                self.supervise(Program::Service(Capped::new(&OutputPolicy::default()), readiness), pid, Instant::now());
            }
            Err(message) if self.ends_for_shortage(agent, &message) => {}
            Err(message) => self.stage = Stage::Ended(Some(message)),
        }
    }

    pub(super) fn probe_service(&mut self, agent: &mut AgentLink) {
        let Some((Program::Service(_, readiness), process)) = &mut self.running else { return };
        readiness.take_if(|_| process.is_ending());
        match readiness.as_mut().map(|readiness| readiness.has_passed(process, &mut self.programs)) {
            None | Some(Ok(false)) => {}
            Some(Ok(true)) => {
                *readiness = None;
                agent.send(&FromRunner::Up);
            }
            Some(Err(message)) => self.stage = Stage::Ended(Some(format!("ready: {message}"))),
        }
    }

    pub(super) fn service_ended(&mut self, agent: &mut AgentLink, outcome: Outcome, output: String) {
        let failure = self.programs.shell_failure(outcome, output.as_bytes()).map(|(_, message)| message);
        let failure = failure.unwrap_or_else(|| format!("it exited with code {}", outcome.code));
        let exited = || format!("{failure}: {}", tail_of(&output));
        let reason = memory_reason(outcome.cause).map_or_else(exited, Into::into);
        agent.send(&FromRunner::HookOutput { hook: OUTPUT.into(), output });
        if std::mem::replace(&mut self.stage, Stage::Ending) == Stage::Open {
            agent.send(&FromRunner::ServiceEnded(reason.trim_end_matches([':', ' ']).into()));
        }
    }
}
