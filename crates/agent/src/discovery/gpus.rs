//! The GPUs that this agent may hand out, from the vendors' tools and the variables that narrow them.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::time::Duration;

/// A tool hangs when its driver does, and the host's CPUs are still of use then.
const TOOL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    /// An index or a UUID, as the variables take it.
    pub id: String,
    uuid: String,
    name: String,
}

pub fn visible() -> Vec<Gpu> {
    let nvidia = ask("nvidia-smi", &["--query-gpu=index,uuid,name", "--format=csv,noheader"]);
    let mut installed = nvidia.as_deref().map(read_nvidia).unwrap_or_default();
    let mut variables = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"];
    if installed.is_empty() {
        installed = ask("rocm-smi", &["--showproductname", "--json"]).as_deref().map(read_rocm).unwrap_or_default();
        variables.rotate_left(usize::from(!installed.is_empty()));
    }
    match variables.into_iter().find_map(|name| std::env::var(name).ok()) {
        Some(list) => narrow(&installed, &list),
        None => installed,
    }
}

fn ask(tool: &'static str, arguments: &'static [&'static str]) -> Option<String> {
    let (sender, answer) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(Command::new(tool).args(arguments).stdin(Stdio::null()).output()));
    match answer.recv_timeout(TOOL_TIMEOUT) {
        Ok(Ok(output)) if output.status.success() => return Some(String::from_utf8_lossy(&output.stdout).into()),
        Ok(Ok(output)) => crate::warn(format_args!("{tool} ended with {}, so it lists no GPU", output.status)),
        Ok(Err(_not_installed)) => {}
        Err(_) => crate::warn(format_args!("{tool} does not answer, so it lists no GPU")),
    }
    None
}

/// Lines such as `0, GPU-5fd4…, NVIDIA A100-SXM4-80GB`.
fn read_nvidia(text: &str) -> Vec<Gpu> {
    let gpu = |line: &str| {
        let mut fields = line.splitn(3, ',').map(|field| field.trim().to_owned());
        let id = fields.next().filter(|index| index.parse::<u32>().is_ok())?;
        Some(Gpu { id, uuid: fields.next()?, name: fields.next()? })
    };
    text.lines().filter_map(gpu).collect()
}

/// `{"card0": {"Card Series": "AMD Instinct MI210", …}, …}`, which warnings may come before.
fn read_rocm(text: &str) -> Vec<Gpu> {
    let json = text.find('{').and_then(|start| serde_json::from_str(&text[start..]).ok());
    let cards: serde_json::Map<_, _> = json.unwrap_or_default();
    let gpu = |(card, fields): (&String, &serde_json::Value)| {
        let series = fields.as_object()?.iter().find(|(field, _)| field.eq_ignore_ascii_case("card series"));
        let name = series.and_then(|(_, name)| name.as_str()).unwrap_or_default().into();
        Some(Gpu { id: card.strip_prefix("card")?.into(), uuid: String::new(), name })
    };
    cards.iter().filter_map(gpu).collect()
}

/// As the drivers read the list: it ends at the first entry that names no device. Where no tool lists the devices,
/// the list is taken at its word.
fn narrow(installed: &[Gpu], list: &str) -> Vec<Gpu> {
    let find = |id: &str| {
        let is_uuid = id.starts_with("GPU-") || id.starts_with("MIG-");
        let known = installed.iter().find(|gpu| gpu.id == id || is_uuid && gpu.uuid.starts_with(id));
        // A MIG instance is not among the listed devices, and rocm-smi is not asked for UUIDs.
        let is_credible = is_uuid || installed.is_empty() && id.parse::<u32>().is_ok();
        let gpu = known.cloned().or_else(|| is_credible.then(Gpu::default))?;
        Some(Gpu { id: id.into(), ..gpu })
    };
    let mut seen = BTreeSet::new();
    let is_new = |gpu: &Gpu| seen.insert(if gpu.uuid.is_empty() { gpu.id.clone() } else { gpu.uuid.clone() });
    list.split(',').map(str::trim).map_while(find).filter(is_new).collect()
}

/// `A100` for `NVIDIA A100-SXM4-80GB`. A host with several models has them all, joined by `+`, so that it passes for
/// none of them.
pub fn model(gpus: &[Gpu]) -> Option<String> {
    let short = |gpu: &Gpu| {
        let words: Vec<_> = gpu.name.split([' ', '-', '/']).filter(|word| !word.is_empty()).collect();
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
        for none in ["", "-1", "NoDevFiles"] {
            assert!(ids(THREE, none).is_empty() && ids("", none).is_empty());
        }
    }

    #[test]
    fn models_have_their_short_names() {
        assert_eq!(model(&read_nvidia(THREE)).unwrap(), "H100+RTX4090+V100");
        let amd = read_rocm(
            "WARNING: low power\n{\"card0\": {\"Card series\": \"AMD Instinct MI250X/MI250\"}, \"system\": {}}",
        );
        assert_eq!((amd.len(), model(&amd).unwrap().as_str()), (1, "MI250X"));
    }
}
