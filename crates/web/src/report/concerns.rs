//! Hosts that do much worse than the others in one module.

use super::{NOTABLE_SECONDS, format, seconds};
use scalebox_protocol::Totals;

/// A host is compared with the others once each side has this many attempts.
const LEAST_TO_COMPARE: u64 = 3;

/// The sums over a module's hosts.
pub(super) struct Peers {
    all: Totals,
    /// A host that mostly fails is often quick about it, so it is no measure of speed.
    working: Totals,
}

fn mostly_works(host: &Totals) -> bool {
    host.failed * 2 < host.attempts
}

impl Peers {
    pub fn new(hosts: impl Iterator<Item = Totals> + Clone) -> Self {
        Self { all: hosts.clone().sum(), working: hosts.filter(mostly_works).sum() }
    }

    pub fn concern(&self, host: &Totals) -> Option<String> {
        let concerns: Vec<_> = [self.failing(host), self.slow(host)].into_iter().flatten().collect();
        (!concerns.is_empty()).then(|| concerns.join(", and "))
    }

    fn failing(&self, host: &Totals) -> Option<String> {
        let (attempts, others) = (host.attempts as f64, (self.all.attempts - host.attempts) as f64);
        let (here, elsewhere) = (host.failed as f64 / attempts, (self.all.failed - host.failed) as f64 / others);
        let overall = self.all.failed as f64 / self.all.attempts as f64;
        let standard_error = (overall * (1.0 - overall) * (1.0 / attempts + 1.0 / others)).sqrt();
        let is_no_chance = host.failed >= LEAST_TO_COMPARE && here - elsewhere >= 3.0 * standard_error;
        (is_no_chance && here > (3.0 * elsewhere).max(0.1)).then(|| {
            format!("fails {} of its attempts, against {} elsewhere", format::percent(here), format::percent(elsewhere))
        })
    }

    fn slow(&self, host: &Totals) -> Option<String> {
        let own = if mostly_works(host) { *host } else { Totals::default() };
        let others = self.working.attempts - own.attempts;
        let (here, elsewhere) =
            (seconds(host.ran_us) / host.attempts as f64, seconds(self.working.ran_us - own.ran_us) / others as f64);
        let is_slow = here > (2.0 * elsewhere).max(elsewhere + NOTABLE_SECONDS);
        (host.attempts.min(others) >= LEAST_TO_COMPARE && is_slow).then(|| {
            format!("takes {} a task, against {} elsewhere", format::duration(here), format::duration(elsewhere))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_that_differs_from_the_others_is_a_concern() {
        let host = |failed, ran_seconds: u64| Totals {
            attempts: 10,
            failed,
            ran_us: ran_seconds * 1_000_000,
            ..Totals::default()
        };
        let against = |one: Totals, other: Totals| Peers::new([one, other].into_iter()).concern(&one);
        assert_eq!(against(host(9, 10), host(1, 10)).unwrap(), "fails 90% of its attempts, against 10% elsewhere");
        assert_eq!(against(host(0, 50), host(0, 10)).unwrap(), "takes 5.0 s a task, against 1.0 s elsewhere");
        assert_eq!(against(host(9, 12), host(8, 10)), None);
        assert_eq!(against(host(4, 10), host(1, 10)), None, "so few may be chance");
        assert_eq!(against(host(9, 12), Totals::default()), None);
        assert_eq!(against(host(0, 10), host(10, 0)), None, "its neighbour is quick only to fail");
    }
}
