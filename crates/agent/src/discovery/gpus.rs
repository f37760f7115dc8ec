//! The GPUs that this agent may hand out, from the vendors' tools and the variables that narrow them.

use scalebox_model::{DeviceNames, parse_bool, visible_list};
use std::collections::{BTreeMap, BTreeSet};
use std::process::{Command, Stdio};
use std::time::Duration;

/// A tool hangs when its driver does, and the host's CPUs are still of use then.
const TOOL_TIMEOUT: Duration = Duration::from_secs(20);

/// Slurm sets one of these in a job that it has given GPUs.
const SLURM_GPUS: [&str; 3] = ["SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"];
/// `yes` in a job that has its node to itself, and so all of its GPUs, though the site's Slurm may know of none.
const WHOLE_NODE: &str = "SCALEBOX_WHOLE_NODE";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    /// An index or a UUID, as the variables take it.
    pub id: String,
    pub names: DeviceNames,
    name: String,
}

/// The visible devices, and the machine's others.
pub fn find() -> (Vec<Gpu>, Vec<Gpu>) {
    let nvidia = ask("nvidia-smi", &["--query-gpu=index,uuid,name", "--format=csv,noheader"]);
    let nvidia = nvidia.as_deref().map(read_nvidia).unwrap_or_default();
    let amd = nvidia.is_empty().then(|| ask("rocm-smi", &["--showproductname", "--json"])).flatten();
    let amd = amd.as_deref().map(read_rocm).unwrap_or_default();
    let mut others = [&nvidia[..], &amd].concat();
    let visible = allowed(nvidia, amd, |name| std::env::var(name).ok());
    // A visible device that could not be looked up, such as a MIG instance, may be any of the others or a part of one.
    others.retain(|other| visible.iter().all(|gpu| !gpu.names.index.is_empty() && gpu.names != other.names));
    (visible, others)
}

fn allowed(nvidia: Vec<Gpu>, amd: Vec<Gpu>, variable: impl Fn(&str) -> Option<String>) -> Vec<Gpu> {
    let is_amd = !amd.is_empty();
    let installed = if is_amd { amd } else { nvidia };
    let list = visible_list(is_amd, &variable);
    let shares_node = variable(WHOLE_NODE).and_then(|value| parse_bool(&value)) != Some(true);
    let job_has_none =
        variable("SLURM_JOB_ID").is_some() && shares_node && SLURM_GPUS.into_iter().find_map(variable).is_none();
    match list {
        Some(list) => narrow(&installed, &list),
        // The job was given no GPU, so any that show, where no cgroup hides them, are other jobs'.
        None if job_has_none => Vec::new(),
        None => installed,
    }
}

fn ask(tool: &'static str, arguments: &'static [&'static str]) -> Option<String> {
    let (sender, answer) = std::sync::mpsc::channel();
    let run = move || Command::new(tool).args(arguments).stdin(Stdio::null()).output();
    scalebox_outside::start_thread(move || drop(sender.send(scalebox_outside::outwait_shortage(run))));
    match answer.recv_timeout(TOOL_TIMEOUT) {
        Ok(Ok(output)) if output.status.success() => return Some(String::from_utf8_lossy(&output.stdout).into()),
        Ok(Ok(output)) => crate::log::warn(format_args!("{tool} ended with {}, so it lists no GPU", output.status)),
        Ok(Err(_not_installed)) => {}
        Err(_) => crate::log::warn(format_args!("{tool} does not answer, so it lists no GPU")),
    }
    None
}

/// Lines such as `0, GPU-5fd4…, NVIDIA A100-SXM4-80GB`.
fn read_nvidia(text: &str) -> Vec<Gpu> {
    let gpu = |line: &str| {
        let mut fields = line.splitn(3, ',').map(|field| field.trim().to_owned());
        let id = fields.next().filter(|index| index.parse::<u32>().is_ok())?;
        let names = DeviceNames { index: id.clone(), uuid: fields.next()?, is_amd: false };
        Some(Gpu { id, names, name: fields.next()? })
    };
    text.lines().filter_map(gpu).collect()
}

/// `{"card0": {"Card Series": "AMD Instinct MI210", …}, …}`, which warnings may come before.
fn read_rocm(text: &str) -> Vec<Gpu> {
    let json = text.find('{').and_then(|start| serde_json::from_str(&text[start..]).ok());
    let cards: serde_json::Map<_, _> = json.unwrap_or_default();
    let named = |(card, fields): (&String, &serde_json::Value)| {
        // Another maker's card, such as a server's display chip, has only complaints, under `GPU[N]`.
        let fields = fields.as_object().filter(|fields| !fields.keys().any(|field| field.starts_with("GPU[")))?;
        let series = fields.iter().find(|(field, _)| field.eq_ignore_ascii_case("card series"));
        let name = series.and_then(|(_, name)| name.as_str()).filter(|name| *name != "N/A");
        Some((card.strip_prefix("card")?.parse().ok()?, name.unwrap_or_default().into()))
    };
    let names: BTreeMap<u32, String> = cards.iter().filter_map(named).collect();
    let gpu = |(index, name): (u32, String)| {
        let names = DeviceNames { index: index.to_string(), uuid: String::new(), is_amd: true };
        Gpu { id: index.to_string(), names, name }
    };
    (0..).zip(names.into_values()).map(gpu).collect()
}

/// The devices that a list of visible devices names. As for the drivers, the list ends at the first entry that names no
/// single device. An entry that cannot be looked up is kept as it is: a MIG instance, an AMD UUID, or any where no tool
/// lists the devices.
fn narrow(installed: &[Gpu], list: &str) -> Vec<Gpu> {
    let knows_uuids = installed.iter().any(|gpu| !gpu.names.uuid.is_empty());
    let common_name = installed.first().filter(|first| installed.iter().all(|gpu| gpu.name == first.name));
    let find = |id: &str| {
        let is_uuid = id.starts_with("GPU-");
        let is_credible =
            id.starts_with("MIG-") || is_uuid && !knows_uuids || installed.is_empty() && id.parse::<u32>().is_ok();
        let named = installed.iter().filter(|gpu| gpu.id == id || is_uuid && gpu.names.uuid.starts_with(id));
        let (names, name) = match named.collect::<Vec<_>>()[..] {
            [gpu] => (gpu.names.clone(), gpu.name.clone()),
            [] if is_credible => (DeviceNames::default(), common_name.map(|gpu| gpu.name.clone()).unwrap_or_default()),
            _ => return None,
        };
        Some(Gpu { id: id.into(), names, name })
    };
    let mut seen = BTreeSet::new();
    let is_new =
        |gpu: &Gpu| seen.insert(if gpu.names.uuid.is_empty() { gpu.id.clone() } else { gpu.names.uuid.clone() });
    list.split(',').map(str::trim).map_while(find).filter(is_new).collect()
}

/// `A100` for `NVIDIA A100-SXM4-80GB`. A host with several models has them all, joined by `+`, so that it passes for
/// none of them.
pub fn model(gpus: &[Gpu]) -> Option<String> {
    let short = |gpu: &Gpu| {
        // A name from the PCI list is the chip's, with the product's in brackets.
        let product = gpu.name.rsplit('[').next().unwrap_or_default();
        let words: Vec<_> = product.split([' ', '-', '/', ']']).filter(|word| !word.is_empty()).collect();
        match words.iter().position(|word| word.contains(|c: char| c.is_ascii_digit())) {
            Some(at) if at > 0 && words[at].starts_with(|c: char| c.is_ascii_digit()) => words[at - 1..=at].concat(),
            Some(at) => words[at].into(),
            None => words.join("-"),
        }
    };
    let models: BTreeSet<_> = gpus.iter().map(short).filter(|model| !model.is_empty()).collect();
    (!models.is_empty()).then(|| Vec::from_iter(models).join("+"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREE: &str =
        "0, GPU-aa11, Tesla V100-PCIE-16GB\n1, GPU-bb22, NVIDIA H100 80GB HBM3\n2, GPU-cc33, NVIDIA GeForce RTX 4090\n";

    fn ids(installed: &str, list: &str) -> Vec<String> {
        narrow(&read_nvidia(installed), list).into_iter().map(|gpu| gpu.id).collect()
    }

    #[test]
    fn a_list_of_visible_devices_is_read_as_the_driver_reads_it() {
        assert_eq!(ids(THREE, "2, GPU-aa"), ["2", "GPU-aa"]);
        assert_eq!(ids(THREE, "1,7,0"), ["1"]);
        assert_eq!(ids(THREE, "1,GPU-bb22,1"), ["1"]);
        assert_eq!(ids("", "2,3"), ["2", "3"]);
        assert_eq!(ids(THREE, "0,GPU-dd44,1"), ["0"]);
        assert_eq!(ids(THREE, "0,GPU-,1"), ["0"]);
        for none in ["", "-1", "NoDevFiles"] {
            assert!(ids(THREE, none).is_empty() && ids("", none).is_empty());
        }
    }

    #[test]
    fn models_have_their_short_names() {
        assert_eq!(model(&read_nvidia(THREE)).unwrap(), "H100+RTX4090+V100");
        let instances = narrow(&read_nvidia("0, GPU-aa11, NVIDIA A100-SXM4-80GB"), "MIG-1f,MIG-2e");
        assert_eq!((instances.len(), model(&instances).unwrap().as_str()), (2, "A100"));
        assert_eq!(model(&read_rocm(AMD)).unwrap(), "MI100+MI210+MI250X");
        assert_eq!(model(&read_rocm(r#"{"card0": {"Card Series": "N/A"}}"#)), None);
    }

    const AMD: &str = r#"WARNING: low power
        {"card0": {"GPU[0]\t\t": "Actual vendor name"}, "card1": {"Card series": "Aldebaran/MI200 [Instinct MI210]"},
         "card10": {"Card Series": "AMD Instinct MI250X/MI250"}, "card2": {"Card Series": "Arcturus GL-XL [Instinct MI100]"},
         "system": {}}"#;

    fn allowed_models(nvidia: &str, amd: &str, variables: &[(&str, &str)]) -> Vec<String> {
        let variable = |name: &str| Some(variables.iter().find(|(known, _)| *known == name)?.1.into());
        let gpus = allowed(read_nvidia(nvidia), read_rocm(amd), variable);
        gpus.chunks(1).map(|gpu| format!("{} {}", gpu[0].id, model(gpu).unwrap())).collect()
    }

    #[test]
    fn amd_devices_are_numbered_among_themselves_and_narrowed_by_both_lists() {
        assert_eq!(allowed_models("", AMD, &[]), ["0 MI210", "1 MI100", "2 MI250X"]);
        let both = |hip| allowed_models("", AMD, &[("ROCR_VISIBLE_DEVICES", "1,2"), ("HIP_VISIBLE_DEVICES", hip)]);
        assert_eq!(both("1"), ["2 MI250X"]);
        assert_eq!(both("1,2"), ["1 MI100", "2 MI250X"]);
    }

    #[test]
    fn a_slurm_job_has_only_the_devices_that_it_was_given() {
        let job = ("SLURM_JOB_ID", "7");
        assert!(allowed_models(THREE, "", &[job]).is_empty());
        assert_eq!(allowed_models(THREE, "", &[job, (WHOLE_NODE, "yes")]).len(), 3);
        assert_eq!(allowed_models(THREE, "", &[job, ("CUDA_VISIBLE_DEVICES", "1")]), ["1 H100"]);
        assert_eq!(allowed_models(THREE, "", &[job, ("SLURM_JOB_GPUS", "4,5,6")]).len(), 3);
    }
}
