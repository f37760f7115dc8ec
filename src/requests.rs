//! `--cpu`, `--mem` and `--gpu`: what each task asks of its host.

use scalebox_model::{Amount, CPU, GPU, MEMORY, RESOURCE_HEADER_PREFIX, Resources, parse_memory, parse_requested};

#[derive(clap::Args, Clone, Default)]
pub struct RequestOptions {
    /// CPUs for each task; a fraction is a share of one
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = |text: &str| parse_requested(CPU, text))]
    cpu: Option<Amount>,
    /// Memory for each task, such as 4G or 500M; a task that takes more is killed
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = parse_memory)]
    mem: Option<Amount>,
    /// GPUs for each task; a fraction is a share of one
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = |text: &str| parse_requested(GPU, text))]
    gpu: Option<Amount>,
}

impl RequestOptions {
    /// As a module's `slot_req`.
    pub fn resources(&self) -> Resources {
        let amounts = [(CPU, self.cpu), (MEMORY, self.mem), (GPU, self.gpu)];
        amounts.into_iter().filter_map(|(name, amount)| Some((name.into(), amount?))).collect()
    }

    /// As a task's headers.
    pub fn headers(&self) -> impl Iterator<Item = (String, String)> {
        let header = |(name, amount): (String, Amount)| ([RESOURCE_HEADER_PREFIX, &name].concat(), amount.to_string());
        self.resources().into_iter().map(header)
    }
}
