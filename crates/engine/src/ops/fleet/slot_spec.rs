//! What an agent is told of a slot that it should start.

use crate::ops::apps::nesting;
use crate::state::{Owner, State, Stored};
use scalebox_model::*;
use scalebox_protocol::SlotSpec;
use std::collections::{BTreeMap, BTreeSet};

/// Under a data root, which other servers with apps of the same id may share.
fn checkpoints_of(state: &State, app: AppId) -> String {
    format!(".checkpoints-{app}-{}", state.app(app).created.0)
}

pub(crate) fn checkpoint_paths(state: &State, app: AppId) -> Vec<Vec<u8>> {
    let modules = state.app(app).modules.iter().map(|module| &state.module(*module).live);
    let claiming = modules.filter(|module| !module.demand.resources.is_empty());
    let path = |root: String| format!("{root}/{}", checkpoints_of(state, app)).into_bytes();
    let paths: BTreeSet<_> = claiming.map(|module| path(state.data_root(&module.spec.cluster))).collect();
    paths.into_iter().collect()
}

pub(super) fn slot_spec(state: &State, id: SlotId, runner: RunnerId) -> Stored<SlotSpec> {
    let slot = state.slot(id);
    let module = state.module(slot.module);
    let (spec, app) = (&module.live.spec, &state.app(module.app).live.spec);
    let mut parameters =
        state.cluster_spec(&spec.cluster).map(|cluster| cluster.parameters.clone()).unwrap_or_default();
    parameters.extend(state.host(slot.host).parameters.clone().into_iter().chain(spec.settings.clone()));
    Ok(SlotSpec {
        runner,
        slot: id,
        seq: slot.seq,
        index: slot.index,
        group_prefix: slot.group_prefix.clone(),
        app: module.app,
        module: slot.module,
        module_name: spec.name.clone(),
        is_head: spec.admission.vtask_role == Some(VtaskRole::Head),
        module_names: app.modules.iter().map(|module| module.name.as_str()).collect(),
        sink_module: app.default_sink(spec).map(Into::into),
        cluster: spec.cluster.clone(),
        address: state.host(slot.host).address.clone().unwrap_or_default(),
        data_root: state.data_root(&spec.cluster),
        launch: spec.launch.clone(),
        task_min_seconds: spec.faults.task_min_seconds,
        grant: nesting::grant_of(state, id),
        service: spec.service.clone(),
        checkpoints: state.claims_resources(id).then(|| checkpoints_of(state, module.app)),
        submitter: app.submitter.clone(),
        is_submitters_machine: state.is_submitters_machine(module.app, slot.host)
            || app.loan.is_some() && app.submitter.container.is_none(),
        app_asks_for_gpus: app.asks_for_gpus() || has_tasks_with_gpus(state, slot.module),
        globals: globals_of(state, &spec.launch)?,
        parameters,
    })
}

fn has_tasks_with_gpus(state: &State, id: ModuleId) -> bool {
    let has_devices = || state.module(id).live.slots.running.iter().any(|slot| !state.devices_of(*slot).is_empty());
    state.sizes(id).is_some_and(|sizes| sizes.asks_for_gpus() || has_devices())
}

fn globals_of(state: &State, launch: &Launch) -> Stored<BTreeMap<String, String>> {
    let values = launch.environments.iter().map(|(_, value)| value);
    let limits = launch.disk.dir_quota.iter().chain(&launch.disk.free_space).flat_map(|limit| [&limit.dir, &limit.gb]);
    let mut globals = BTreeMap::new();
    for name in
        launch.command.iter().chain(&launch.image).chain(values).chain(limits).flat_map(|text| expression_globals(text))
    {
        if let Some(value) = state.store().variable(Owner::SERVER, &name)? {
            globals.insert(name, value);
        }
    }
    Ok(globals)
}
