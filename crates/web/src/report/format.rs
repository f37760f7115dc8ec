//! Figures as people read them.

pub(super) fn rounded(value: f64) -> String {
    let decimals = if value >= 100.0 { 0 } else { 1 + usize::from(value < 1.0) };
    format!("{value:.decimals$}")
}

pub(super) fn size(bytes: f64, suffix: &str) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
    let power = (bytes.max(1.0).log(1024.0) as usize).min(units.len() - 1);
    if bytes == 0.0 {
        "-".into()
    } else {
        format!("{} {}{suffix}", rounded(bytes / 1024_f64.powi(power as i32)), units[power])
    }
}

/// As in `1.5 MiB`, with `-` for nothing.
pub fn size_text(bytes: u64) -> String {
    size(bytes as f64, "")
}

pub(super) fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{} ms", rounded(seconds * 1e3)),
        ..120.0 => format!("{} s", rounded(seconds)),
        ..7_200.0 => format!("{} min", rounded(seconds / 60.0)),
        _ => format!("{} h", rounded(seconds / 3_600.0)),
    }
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
