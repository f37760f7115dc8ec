//! Wall-clock times. They are for records only: deadlines use monotonic time.

use serde::{Deserialize, Serialize};

/// Microseconds since the Unix epoch. It prints in the local zone, as `2023-10-24T18:00:00.123456+0800`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct WallTime(pub i64);

impl From<std::time::SystemTime> for WallTime {
    fn from(time: std::time::SystemTime) -> Self {
        Self(jiff::Timestamp::try_from(time).unwrap_or_default().as_microsecond())
    }
}

/// An age such as `30d`, in seconds.
pub fn parse_age(text: &str) -> Result<f64, String> {
    const UNITS: [(char, f64); 5] = [('s', 1.0), ('m', 60.0), ('h', 3_600.0), ('d', 86_400.0), ('w', 604_800.0)];
    let with_unit = |(unit, seconds): (char, f64)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds);
    let age = UNITS.into_iter().find_map(with_unit).or((text == "0").then_some(0.0));
    age.filter(|age| age.is_finite() && *age >= 0.0)
        .ok_or_else(|| format!("`{text:.100}` is not an age: write a number and s, m, h, d or w, as in `30d`"))
}

impl std::fmt::Display for WallTime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let time = jiff::Timestamp::from_microsecond(self.0).unwrap_or_default();
        time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%dT%H:%M:%S%.6f%z").fmt(f)
    }
}

/// A wall time in a view: text in JSON, so that users read it, and a number on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, utoipa::ToSchema)]
#[schema(value_type = String)]
#[serde(transparent)]
pub struct ShownTime(pub WallTime);

impl Serialize for ShownTime {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(&self.0) } else { self.0.serialize(serializer) }
    }
}
