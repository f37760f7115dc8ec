//! Apps that tasks start. Such an app runs within its task's claim and waits for no room, so nesting cannot deadlock.

use super::status;
use crate::state::{Fault, State, Stored};
use scalebox_model::*;
use scalebox_placement::HOST_LABEL;
use scalebox_protocol::{Refusal, RefusalKind};

/// Binds a new app to the attempt: to its host, to a share of its claim and, if it has one, to its kind of container.
pub(crate) fn lend(
    state: &State,
    attempt: Option<AttemptId>,
    spec: &mut AppSpec,
    tasks: &[NewTask],
) -> Result<(), Refusal> {
    let attempt = attempt
        .ok_or_else(|| RefusalKind::Denied.because("only a task can start an app, and not a hook or a service"))?;
    if tasks.iter().any(|task| task.app.is_some()) {
        return Err(Refusal::invalid("a new app's start tasks cannot be for another app".into()));
    }
    if spec.on_end.is_some() {
        return Err(Refusal::invalid(
            "an app that a task starts cannot have `on_end`: the task itself waits for its end".into(),
        ));
    }
    let task = state.task_of(attempt).expect("a caller's attempt is current");
    let (lender, lender_app) = (&state.module(task.module).live.spec, &state.app(task.app).live.spec);
    let slot = state.attempts()[&attempt].slot;
    let (grant, host_id) = (grant_of(state, slot), state.slot(slot).host);
    let host = state.host(host_id);
    let cluster = if state.is_in(&lender.cluster, host_id) { &lender.cluster } else { &host.cluster };

    spec.loan = Some(Loan { task: task.id, attempt });
    (spec.cluster, spec.project) = (cluster.clone(), lender_app.project.clone());
    spec.slot_group.clear();
    spec.submitter.container = None;
    // Otherwise each nested task would start threads for all of the lender's CPUs.
    let threads = grant.threads();
    spec.submitter.environment.retain(|(name, value)| {
        !(THREAD_VARIABLES.iter().any(|known| name.0 == *known) && value.to_str() == threads.as_deref())
    });
    for module in &mut spec.modules {
        share_claim(module, &grant, &host.live.capacity)?;
        module.cluster.clone_from(cluster);
        module.needs = Needs {
            require: [(HOST_LABEL.into(), vec![host.name.clone()])].into(),
            ignores_memory_pressure: true,
            ..Needs::default()
        };
        module.slots.rules.truncate(1);
        module.slots.rules.iter_mut().for_each(|rule| rule.pattern = format!("^{}$", regex::escape(&host.name)));
        // There is no other host to turn to.
        (module.slots.autoscaling, module.faults.no_quarantine) = (None, true);
    }
    if lender.launch.image.is_some() {
        spec.modules.iter_mut().try_for_each(|module| copy_container(module, lender))?;
        let Submitter { working_dir, environment, .. } = std::mem::take(&mut spec.submitter);
        // A lender that is nested itself sees its own lender's `WORK_DIR`.
        let outer = lender_app.submitter.container.as_ref().map(|view| view.runner);
        let runner = outer.or(state.slot(slot).runner).expect("a slot with an attempt has a runner");
        let container = Some(ContainerView { runner, working_dir, environment });
        spec.submitter = Submitter { container, ..lender_app.submitter.clone() };
    }
    Ok(())
}

/// Gives the module as many slots as its request fits into the claim, and at least one. Where the task has not claimed
/// CPUs or memory, it may use all of its host's, and so may the module.
fn share_claim(module: &mut ModuleSpec, lent: &Grant, host: &Resources) -> Result<(), Refusal> {
    let mut asked = std::mem::take(&mut module.needs.resources);
    asked.retain(|_, amount| amount.0 > 0);
    let limits_cpu = lent.limits_cpu || asked.contains_key(CPU);
    let wanted = module.service.as_ref().map(|service| service.replicas).or(module.slots.unclaimed);
    if wanted.is_none() {
        asked.entry(CPU.into()).or_insert(Amount::ONE);
    }
    let (mut share, mut count) = (lent.resources.clone(), wanted.map_or(u64::MAX, u64::from));
    for (name, amount) in &asked {
        let of_host = host.get(name).filter(|_| [CPU, MEMORY].contains(&name.as_str()));
        let Some(&available) = lent.resources.get(name).or(of_host) else {
            return Err(Refusal::invalid(format!(
                "an app that a task starts runs within that task's claim, which has no {name}: ask for it in the \
                 task's `slot_req`"
            )));
        };
        share.insert(name.clone(), available.min(*amount));
        count = count.min(available.0 / amount.0);
    }
    let count = count.clamp(1, limits::SLOTS_PER_RULE.into());
    if let Some(cpu) = share.get_mut(CPU).filter(|_| !asked.contains_key(CPU)) {
        *cpu = Amount(cpu.0 / count).max(Amount::ONE.min(*cpu));
    }
    module.slots.unclaimed = module.slots.rules.is_empty().then_some(count as u32);
    module.slots.borrowed = Some(Grant {
        resources: share,
        limits_cpu,
        pinned_cores: 0,
        is_borrowed: true,
        learning: None,
        ..lent.clone()
    });
    Ok(())
}

/// What the slot has of its host, whether by its own claim or by a loan.
pub(crate) fn grant_of(state: &State, id: SlotId) -> Grant {
    let slot = state.slot(id);
    let borrowed = &state.module(slot.module).live.spec.slots.borrowed;
    borrowed.as_ref().map_or_else(|| state.grant(id), |share| share.for_slot(slot.seq))
}

/// The command was written for the files of the task's container, and must not reach past them.
fn copy_container(module: &mut ModuleSpec, lender: &ModuleSpec) -> Result<(), Refusal> {
    let own = &mut module.launch;
    if own.run.is_none()
        || own.image.is_some()
        || own.code.is_some()
        || own.command.is_some()
        || !own.volumes.is_empty()
    {
        return Err(Refusal::invalid(format!(
            "module {}: an app that a task starts from a container runs in that image, so it needs `run`, and can \
             have no image, code directory, command or volume of its own",
            module.name
        )));
    }
    let Launch { image, command, code, volumes, mounts_working_dir, options, .. } = lender.launch.clone();
    let options = SlotOptions { reserved_on_exit: false, always_running: false, ..options };
    *own = Launch { image, command, code, volumes, mounts_working_dir, options, ..std::mem::take(own) };
    // The launch command may name settings, and `default_runtime` chooses the engine.
    module.settings.clone_from(&lender.settings);
    Ok(())
}

pub(crate) fn check_not_nested(state: &State, id: AppId, change: &str) -> Result<(), Refusal> {
    match state.find_app(id)?.live.spec.loan {
        Some(Loan { task, .. }) => {
            Err(Refusal::invalid(format!("app {id} belongs to an attempt of task {task}, so it cannot be {change}")))
        }
        None => Ok(()),
    }
}

fn has_work_left(state: &State, id: AppId) -> bool {
    let app = state.app(id);
    app.live.open_tasks > 0 || state.has_work_in_pieces(id)
}

/// Why the attempt cannot count as a success, if it has left work behind that is about to be cancelled.
pub(crate) fn abandoned_work(state: &State, attempt: AttemptId) -> Option<String> {
    let mut apps = state.nested_apps(attempt);
    let app = apps.find(|app| state.app(*app).status == AppStatus::Running && has_work_left(state, *app))?;
    Some(format!("it ended before app {app}, which it had started, so that app was cancelled: use `run --wait`"))
}

pub(crate) fn end_nested_apps(state: &mut State, attempt: AttemptId) -> Stored<()> {
    for app in state.nested_apps(attempt).collect::<Vec<_>>() {
        state.edit_app(app).open_inputs.clear();
        // The connection that these came on is the agent's, which stays.
        state.watchers_mut().result_readers.retain(|reader| reader.app != app);
        if has_work_left(state, app) {
            end_app(state, app, AppStatus::Cancelled)?;
        } else if !state.app(app).status.has_ended() {
            end_app(state, app, AppStatus::Finished)?;
        }
    }
    Ok(())
}

pub(super) fn end_app(state: &mut State, app: AppId, status: AppStatus) -> Stored<()> {
    match status::set_app_status(state, app, status, None, None) {
        Err(Fault::Store(error)) => Err(error),
        Err(Fault::Refused(refusal)) => unreachable!("any app can be ended: {refusal}"),
        Ok(()) => Ok(()),
    }
}
