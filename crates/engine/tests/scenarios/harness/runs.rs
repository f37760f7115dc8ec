//! What running tasks do: they make calls, and they end.

use super::host::{Run, syncing_message};
use super::*;

/// [`Scenario::run_with`] stops once nothing has run for this long.
const REST: Micros = 10 * SECOND;
const MOST_RUNS: usize = 1_000;

impl Scenario {
    pub fn finish(&mut self, body: &str) {
        self.finish_and_emit(body, "");
    }

    pub fn finish_and_emit(&mut self, body: &str, follow_on: &str) {
        self.end(body, |report| report.emits = tasks(follow_on));
    }

    /// With exit code 1.
    pub fn fail(&mut self, body: &str) {
        self.end(body, |report| report.outcome = Outcome::exit(1));
    }

    /// Ends a task that the engine has told to stop.
    pub fn obey_stop(&mut self, body: &str) {
        let cause = self.run(body).stop_cause.unwrap_or_else(|| panic!("{body} was not told to stop"));
        self.end(body, |report| report.outcome = Outcome::of(cause));
    }

    /// Ends the run with the report of a success, as `edit` leaves it.
    pub fn end(&mut self, body: &str, edit: impl FnOnce(&mut Report)) {
        let (host, runner, mut report) = self.take_run(body);
        edit(&mut report);
        let stops = host.slots.get_mut(&runner).unwrap().brake.stops_after(&report);
        host.report(report);
        host.give_back(|of, _| stops && of == runner);
        self.settle();
    }

    /// The runs succeed one after another, and then one commit starts the next. Gives, after each result, whether the
    /// engine expected another slot to join the batch.
    pub fn finish_in_one_batch(&mut self, bodies: &[&str]) -> Vec<bool> {
        let (now, mut expected) = (self.clock(), Vec::new());
        for body in bodies {
            let (host, _, report) = self.take_run(body);
            host.report(report);
            std::mem::take(&mut host.outbox).into_iter().for_each(|input| self.engine.apply(now, input).unwrap());
            self.engine.schedule(now).unwrap();
            expected.push(self.engine.expects_slots());
        }
        self.engine.commit().unwrap().into_iter().for_each(|effect| self.carry_out(effect));
        self.hosts.values_mut().for_each(|host| self.starts.extend(host.proceed(self.now)));
        expected
    }

    /// The run succeeds, and its result waits for [`Scenario::sync`].
    pub fn finish_unsynced(&mut self, body: &str, follow_on: &str) {
        let (host, _, report) = self.take_run(body);
        host.send(syncing_message(&report));
        host.syncing.push(Report { emits: tasks(follow_on), ..report });
        self.settle();
    }

    pub fn sync(&mut self, host: &str) {
        let host = self.host(host);
        std::mem::take(&mut host.syncing).into_iter().for_each(|report| host.report(report));
        self.settle();
    }

    /// The task leaves a file in its `VTASK_DIR`. The engine hears of it with the task's next call or its result.
    pub fn write_to_vtask_dir(&mut self, body: &str) {
        let (host, runner) = self.find_run(body);
        self.host(&host).slots.get_mut(&runner).unwrap().run.as_mut().unwrap().used_vtask_dir = true;
    }

    /// A change that the running task asks for.
    pub fn call(&mut self, body: &str, change: Change) -> Answer {
        self.ask_from(body, Request::Change(change))
    }

    pub fn ask_from(&mut self, body: &str, request: Request) -> Answer {
        let (call, (host, runner), run) = (self.new_call(request), self.find_run(body), self.run(body));
        let (id, attempt, used_vtask_dir) = (call.id, Some(run.tasks[0].attempt), run.used_vtask_dir);
        self.host(&host).send(FromAgent::Call { runner, attempt, call, used_vtask_dir });
        self.settle();
        self.answers.remove(&id).expect("the call is answered")
    }

    /// `task add --direct` inside the task.
    pub fn add_from(&mut self, body: &str, list: &str) {
        let (host, runner) = self.find_run(body);
        let app = self.hosts[&host].slots[&runner].spec.app;
        self.call(body, Change::AddTasks { app, tasks: tasks(list), direct: true }).unwrap();
    }

    /// Lets every task succeed, oldest run first, until no more start.
    pub fn run_to_rest(&mut self) {
        self.run_with(|scenario, body, _| scenario.finish(body));
    }

    /// The same, but every task on `bad_host` fails.
    pub fn run_with_bad_host(&mut self, bad_host: &str) {
        self.run_with(
            |scenario, body, host| if host == bad_host { scenario.fail(body) } else { scenario.finish(body) },
        );
    }

    /// `script` gets the body and the host of the oldest run, and must end it. A run that was told to stop obeys.
    pub fn run_with(&mut self, mut script: impl FnMut(&mut Self, &str, &str)) {
        for _ in 0..MOST_RUNS {
            let rest_ends = self.now + REST;
            while self.runs().next().is_none() && self.now < rest_ends {
                self.advance(self.deadline().unwrap_or(rest_ends).min(rest_ends) - self.now);
            }
            let Some((host, _, run)) = self.runs().min_by_key(|(.., run)| run.tasks[0].attempt) else { return };
            let (body, host) = (run.body(), host.to_owned());
            if run.stop_cause.is_some() { self.obey_stop(&body) } else { script(self, &body, &host) }
        }
        panic!("tasks start without end; these run now: {}", self.running());
    }

    /// Lets every run succeed after the time that `script` gives for its body and host, with the follow-on tasks that
    /// it gives. Says how long it took until nothing ran.
    pub fn run_timed(&mut self, script: impl Fn(&str, &str) -> (Micros, String)) -> Micros {
        let began = self.now;
        self.run_time = 0;
        loop {
            let end_of = |(host, _, run): (&str, RunnerId, &Run)| {
                let (time, follow_on) = script(&run.body(), host);
                let end = if run.stop_cause.is_some() { 0 } else { run.started + time };
                (end, format!("{}@{host}", run.body()), follow_on)
            };
            let Some((end, run, follow_on)) = self.runs().map(end_of).min() else { return self.now - began };
            match end.saturating_sub(self.now) {
                0 if self.run(&run).stop_cause.is_some() => self.obey_stop(&run),
                0 => self.finish_and_emit(&run, &follow_on),
                // A timer may start a run that ends sooner.
                left => self.advance(left.min(self.deadline().map_or(left, |deadline| deadline - self.now))),
            }
        }
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = (&str, RunnerId, &Run)> {
        self.hosts.iter().flat_map(|(name, host)| {
            host.slots.iter().filter_map(|(runner, slot)| Some((name.as_str(), *runner, slot.run.as_ref()?)))
        })
    }

    /// The oldest run of the body. `x@n1` chooses among runs on several hosts.
    pub(super) fn find_run(&self, name: &str) -> (String, RunnerId) {
        let named = self.runs().filter(|(host, _, run)| run.body() == name || format!("{}@{host}", run.body()) == name);
        let found = named.min_by_key(|(.., run)| run.tasks[0].attempt);
        let (host, runner, _) = found.unwrap_or_else(|| panic!("{name} is not among the runs: {}", self.running()));
        (host.into(), runner)
    }

    pub(super) fn run(&self, body: &str) -> &Run {
        let (host, runner) = self.find_run(body);
        self.hosts[&host].slots[&runner].run.as_ref().unwrap()
    }

    fn take_run(&mut self, body: &str) -> (&mut Host, RunnerId, Report) {
        let ((host, runner), ends) = (self.find_run(body), self.run(body).started + self.run_time);
        self.advance(ends.saturating_sub(self.now));
        let (now, host) = (self.now, self.host(&host));
        let run = host.slots.get_mut(&runner).unwrap().run.take().unwrap();
        (host, runner, run.report(Outcome::SUCCESS, now))
    }
}
