//! A line of `timestamps.txt`.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use scalebox_model::WallTime;

/// `TIME[,label]`. A comma may also be the time's decimal mark, so the longer reading is tried first.
pub fn parse_timestamp_line(line: &str) -> Result<(WallTime, String), String> {
    let line = line.trim();
    let mut ends: Vec<usize> = line.match_indices(',').map(|(at, _)| at).chain([line.len()]).take(2).collect();
    ends.reverse();
    let reading = |end: usize| Some((parse_time(line[..end].trim())?, line.get(end + 1..).unwrap_or("").trim().into()));
    ends.into_iter().find_map(reading).ok_or_else(|| format!("`{line}` does not start with an RFC 3339 time"))
}

fn parse_time(text: &str) -> Option<WallTime> {
    let local = || Some(text.parse::<DateTime>().ok()?.to_zoned_datetime(TimeZone::system()).ok()?.timestamp());
    text.parse::<Timestamp>().ok().or_else(local).map(|time| WallTime(time.as_microsecond()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_time_is_read() {
        const TIME: WallTime = WallTime(1_698_141_600_123_456);
        for (line, label) in [
            ("2023-10-24T18:00:00.123456+08:00", ""),
            ("2023-10-24T18:00:00.123456+0800,read", "read"),
            ("2023-10-24T18:00:00,123456000+08:00", ""),
            ("2023-10-24 10:00:00,123456Z, a, b", "a, b"),
            ("2023-10-24T10:00:00.123456Z,7", "7"),
        ] {
            assert_eq!(parse_timestamp_line(line), Ok((TIME, label.into())), "{line}");
        }
        assert_eq!(parse_timestamp_line("2023-10-24T18:00:00.5,local").unwrap().1, "local");
        assert!(parse_timestamp_line("yesterday,label").is_err());
    }
}
