//! GPUs, and the variables that say which of them a process may use.

use serde::{Deserialize, Serialize};

pub const VISIBLE_DEVICES: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"];

/// The names by which a list of visible devices may mean one GPU. Each is empty where it is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceNames {
    pub index: String,
    pub uuid: String,
    pub is_amd: bool,
}

impl DeviceNames {
    /// `id` is the name by which its agent hands it out.
    pub fn is_visible(&self, id: &str, variable: impl Fn(&str) -> Option<String>) -> bool {
        // The drivers stop at the first entry that is no device's name, such as -1.
        let is_name =
            |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
        let names_it = |entry: &str| entry == id || entry == self.index || self.uuid.starts_with(entry);
        visible_list(self.is_amd, variable)
            .is_none_or(|list| list.split(',').map(str::trim).take_while(is_name).any(names_it))
    }
}

/// The one list that the vendor's variables amount to. None shows every device.
pub fn visible_list(is_amd: bool, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    match VISIBLE_DEVICES.map(variable) {
        // HIP counts among the devices that ROCR's list has left. Slurm gives both the same list.
        [_, Some(rocr), Some(hip)] if is_amd && hip != rocr => {
            let ids = hip.split(',').map_while(|position| rocr.split(',').nth(position.trim().parse().ok()?));
            Some(ids.collect::<Vec<_>>().join(","))
        }
        [cuda, rocr, hip] if is_amd => rocr.or(hip).or(cuda),
        [cuda, rocr, hip] => cuda.or(rocr).or(hip),
    }
}
