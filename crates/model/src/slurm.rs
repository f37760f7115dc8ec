//! Slurm's options and times, which both the cluster file's reader and the server's provider must understand.

use crate::BackendSpec;

impl BackendSpec {
    /// If `sbatch_args` give one of these options: the last one's value, which may be the next word.
    pub fn sbatch_value(&self, options: &[&str]) -> Option<&str> {
        self.sbatch_args.iter().enumerate().rev().find_map(|(at, argument)| {
            let attached = options.iter().find_map(|option| sbatch_option(argument, option))?;
            Some(self.sbatch_args.get(at + 1).filter(|_| attached.is_empty()).map_or(attached, String::as_str))
        })
    }
}

/// If the argument gives this option of `sbatch`, as `--time`, `--time=5`, `--tim=5` or `-t5`: what follows its name.
pub fn sbatch_option<'a>(argument: &'a str, option: &str) -> Option<&'a str> {
    if !option.starts_with("--") {
        return argument.strip_prefix(option);
    }
    let (name, value) = argument.split_once('=').unwrap_or((argument, ""));
    // `--export` is an option of its own, and no short form of `--export-file`.
    option.strip_prefix(name).is_some_and(|rest| name.len() > 2 && !rest.starts_with('-')).then_some(value)
}

/// Seconds, from Slurm's own forms (`M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`) or `90s`, `30m`, `4h`, `2d`.
pub fn parse_slurm_time(text: &str) -> Option<u64> {
    const UNITS: [(char, u64); 4] = [('d', 86_400), ('h', 3_600), ('m', 60), ('s', 1)];
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    if let Some((count, unit)) = UNITS.iter().find_map(|(letter, unit)| Some((text.strip_suffix(*letter)?, unit))) {
        return Some(number(count.trim_end())? * unit);
    }
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts: Vec<_> = days.into_iter().chain(clock.split(':')).map(number).collect::<Option<_>>()?;
    let first = match (days, parts.len()) {
        (Some(_), ..=4) => 0,
        (None, 3) => 1,
        (None, ..=2) => 2,
        _ => return None,
    };
    Some(parts.iter().zip(&UNITS[first..]).map(|(count, (_, unit))| count * unit).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_found_in_each_form_that_sbatch_reads() {
        let given = |arguments: &str| {
            let spec =
                BackendSpec { sbatch_args: arguments.split(' ').map(Into::into).collect(), ..Default::default() };
            spec.sbatch_value(&["--partition", "-p", "--export-file"]).map(String::from)
        };
        for arguments in ["--partition=big", "--partition big", "--part=big", "-pbig", "-p small -c2 -p big"] {
            assert_eq!(given(arguments).as_deref(), Some("big"), "{arguments}");
        }
        assert_eq!(given("--export=ALL --prefer=big --"), None);
    }

    #[test]
    fn times_are_read_as_sbatch_reads_them() {
        let good = [("5", 300), ("5:07", 307), ("2:05:07", 7_507), ("1-2", 93_600), ("1-2:05", 93_900)];
        for (text, seconds) in good.into_iter().chain([("1-2:05:07", 93_907), ("90s", 90), ("4h", 14_400)]) {
            assert_eq!(parse_slurm_time(text), Some(seconds), "{text}");
        }
        for text in ["", "UNLIMITED", "-5", "1:2:3:4", "1-2:3:4:5", "1.5", "h", "99999999999"] {
            assert_eq!(parse_slurm_time(text), None, "{text}");
        }
    }
}
