//! `run --dry-run` for an app file: which of its tasks would run, and why. It judges as a slot's runner does.

use crate::context::Context;
use crate::exit::Exit;
use crate::listing::Format;
use crate::output;
use anyhow::Result;
use scalebox_agent::{Keys, MemberHash, MembersHash, Reason, TaskFacts, Verdict, check_origins, foretell_key};
use scalebox_appfile::{Plan, PlannedTask};
use scalebox_model::{AppSpec, Fields, Headers, Member, counted, full_ancestors, full_path};
use scalebox_protocol::{OutputClaim, ask};
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};

const TASKS_PER_REQUEST: usize = 1_000;

#[derive(Serialize)]
struct Row<'a> {
    module: &'a str,
    body: &'a str,
    fields: &'a Fields,
    outputs: &'a [String],
    reason: String,
}

struct Forecast<'a> {
    app: &'a AppSpec,
    plan: &'a Plan,
    dir: String,
    /// What each task so far hands on. None if it would run.
    results: Vec<Option<MemberHash>>,
    /// For each module so far, the sum of those.
    sums: BTreeMap<&'a str, Option<u128>>,
    /// The outputs of the tasks that would run, and the directories above them, as full paths.
    remade: HashSet<String>,
    remade_within: HashSet<String>,
    rows: Vec<Row<'a>>,
    refused: u64,
}

/// `headers` are those that the command line gives to every start task.
pub fn list(app: &AppSpec, plan: &Plan, headers: &Headers, context: &mut Context) -> Result<()> {
    let sums =
        app.modules.iter().enumerate().map(|(number, module)| (&*module.name, (!plan.is_open(number)).then_some(0)));
    let (dir, sums) = (app.submitter.working_dir.to_string_lossy().into(), sums.collect());
    let (results, remade, remade_within, rows) = Default::default();
    let mut forecast = Forecast { app, plan, dir, results, sums, remade, remade_within, rows, refused: 0 };
    for mut tasks in plan.tasks.chunk_by(|a, b| a.module == b.module) {
        let mut keys = foretell_key(&app.modules[tasks[0].module].launch, &app.submitter).map(Keys::new);
        while !tasks.is_empty() {
            let paths =
                |task: &PlannedTask| task.paths.outputs.iter().map(|path| full_path(&forecast.dir, path)).collect();
            let claims =
                context.client.call(ask::OutputClaims(tasks.iter().take(TASKS_PER_REQUEST).map(paths).collect()))?;
            let answered;
            (answered, tasks) = tasks.split_at(claims.len());
            answered.iter().zip(claims).for_each(|(task, claim)| forecast.add(task, claim, keys.as_mut(), headers));
        }
    }
    let (format, would_run) = (context.format(), forecast.rows.len() as u64);
    if format == Format::Json || would_run > 0 {
        format.list(&forecast.rows, &["module", "body", "outputs", "reason"])?;
    }
    let up_to_date = plan.tasks.len() as u64 - would_run;
    output::note(format_args!("{} would run, and {up_to_date} are up to date", counted(would_run, "task")));
    let open = Vec::from_iter(
        (0..app.modules.len()).filter(|number| plan.is_open(*number)).map(|number| &*app.modules[number].name),
    );
    if !open.is_empty() {
        output::note(format_args!("tasks that scripts or piped lines add are not listed: {}", open.join(", ")));
    }
    if forecast.refused > 0 { Err(Exit::FAILED.into()) } else { Ok(()) }
}

impl<'a> Forecast<'a> {
    fn add(&mut self, task: &'a PlannedTask, mut claim: OutputClaim, keys: Option<&mut Keys>, headers: &Headers) {
        let module = &*self.app.modules[task.module].name;
        claim.replaces_any = self.app.invocation.forced.contains(module);
        let result = self.judge(task, &claim, keys, headers);
        let sum = self.sums.get_mut(module).expect("every module has one");
        *sum = sum.zip(result.as_ref().ok()).map(|(sum, hash)| sum.wrapping_add(u128::from_le_bytes(hash.result)));
        self.results.push(result.as_ref().ok().copied());
        let Err(mut reason) = result else { return };
        if let Err(refusal) = check_origins(&task.paths, &claim) {
            (reason, self.refused) = (format!("would fail: {refusal}"), self.refused + 1);
        }
        for full in task.paths.outputs.iter().map(|path| full_path(&self.dir, path)) {
            self.remade_within.extend(full_ancestors(&full).skip(1).map(String::from));
            self.remade.insert(full);
        }
        self.rows.push(Row { module, body: &task.body, fields: &task.fields, outputs: &task.paths.outputs, reason });
    }

    /// The error is why the task would run.
    fn judge(
        &self,
        task: &PlannedTask,
        claim: &OutputClaim,
        keys: Option<&mut Keys>,
        headers: &Headers,
    ) -> Result<MemberHash, String> {
        let spec = &self.app.modules[task.module];
        let Some(keys) = keys.filter(|_| !task.paths.outputs.is_empty()) else {
            return Err(Reason::NoOutputs.to_string());
        };
        // A task that would run may make the same bytes again, and then those after it are skipped after all.
        let (mut members, mut unsettled) = (MembersHash::new(&spec.launch.files), None);
        for member in task.members.iter() {
            match self.results[*member] {
                Some(hash) => members.add(&hash),
                None => unsettled = unsettled.or(Some(&self.app.modules[self.plan.tasks[*member].module].name)),
            }
        }
        let mut after = 0u128;
        for name in &spec.declared.after {
            unsettled = unsettled.or(self.sums[&**name].is_none().then_some(name));
            after = after.wrapping_add(self.sums[&**name].unwrap_or_default());
        }
        let is_open = |name: &&String| {
            self.app
                .modules
                .iter()
                .position(|module| module.name == **name)
                .is_some_and(|number| self.plan.is_open(number))
        };
        unsettled = unsettled.or(spec.launch.files.followed.iter().filter(|_| !task.is_start).find(is_open));
        let passed_on =
            headers.iter().filter(|(name, _)| task.is_start || name.starts_with('_') && task.follows_a_start_task);
        let headers = &passed_on.map(|(name, value)| (name.clone(), value.clone())).collect();
        let upstream = [members.finish(), after.to_le_bytes()];
        let facts =
            TaskFacts { body: task.body.as_bytes(), fields: &task.fields, headers, paths: &task.paths, upstream };
        let may_change = unsettled.map(|name| format!("unless {name} gives the same result again"));
        let is_remade = |input: &str| {
            let full = full_path(&self.dir, input);
            self.remade_within.contains(&full) || full_ancestors(&full).any(|path| self.remade.contains(path))
        };
        let verdict = keys.judge(facts, Some(claim), claim.replaces_any);
        match (verdict, may_change) {
            (Ok(Verdict::Skip(success, _)), None) => {
                let (module, body, fields) = (spec.name.clone(), task.body.as_str().into(), task.fields.clone());
                let member =
                    Member { module, body, fields, product: Some(success.product(&task.paths)), ..Member::default() };
                Ok(MemberHash::of(&member, &success.stdout, &mut Vec::new()))
            }
            (Ok(Verdict::Skip(..) | Verdict::Run(Reason::Upstream, _)), Some(may_change)) => Err(may_change),
            (Ok(Verdict::Run(Reason::Input(input), _)), Some(may_change)) if is_remade(&input) => Err(may_change),
            (Ok(Verdict::Run(reason, _)), _) => Err(reason.to_string()),
            (Err(_), Some(may_change)) if claim.last_success.is_some() && !claim.replaces_any => Err(may_change),
            (Err(_), _) => Err(Reason::without_record(Some(claim), claim.replaces_any).to_string()),
        }
    }
}
