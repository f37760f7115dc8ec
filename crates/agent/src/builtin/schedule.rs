//! Schedules in cron's notation.

use jiff::civil::{Date, Time};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};

const MONTHS: &[&str] = &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: &[&str] = &["sun", "mon", "tue", "wed", "thu", "fri", "sat"];
/// Two leap days may be eight years apart.
const DAYS_SEARCHED: usize = 8 * 366;

/// The values that a field allows, as bits.
#[derive(Clone, Copy)]
pub struct Field {
    bits: u64,
    is_star: bool,
}

pub enum Schedule {
    Every(SignedDuration),
    /// Second, minute, hour, day, month and weekday.
    Calendar([Field; 6]),
}

impl Field {
    fn parse(text: &str, least: u8, most: u8, names: &[&str]) -> Result<Self, String> {
        let value = |word: &str| {
            let named = names.iter().position(|name| name.eq_ignore_ascii_case(word)).map(|at| at as u8 + least);
            let number = named.or(word.parse().ok()).filter(|number| (least..=most).contains(number));
            number.ok_or_else(|| format!("`{word}` is not a number from {least} to {most}"))
        };
        let mut bits = 0;
        for item in text.split(',') {
            let (range, step) = item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
            let (first, last) = match range.split_once('-') {
                _ if range == "*" || range == "?" => (least, most),
                Some((first, last)) => (value(first)?, value(last)?),
                None => (value(range)?, if step.is_some() { most } else { value(range)? }),
            };
            let step = step.map_or(Some(1), |step| step.parse().ok()).filter(|&step| step > 0 && first <= last);
            let step = step.ok_or_else(|| format!("`{item}` is not a rising range with a step above 0"))?;
            bits = (first..=last).step_by(step).fold(bits, |bits, value| bits | 1 << value);
        }
        Ok(Self { bits, is_star: text.starts_with(['*', '?']) })
    }

    fn has(self, value: i8) -> bool {
        self.bits >> value & 1 == 1
    }

    fn values(self) -> impl Iterator<Item = i8> {
        (0..60).filter(move |&value| self.has(value))
    }
}

impl Schedule {
    pub fn parse(text: &str) -> Result<Self, String> {
        let fields = match text.trim() {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            other => other,
        };
        if let Some(period) = fields.strip_prefix("@every") {
            let period = period.trim().parse().ok().filter(|period| *period >= SignedDuration::from_millis(1));
            return period.map(Self::Every).ok_or("@every needs a duration, such as 30s or 1h30m".into());
        }
        let mut fields: Vec<_> = fields.split_whitespace().collect();
        if fields.len() == 5 {
            fields.insert(0, "0");
        }
        let [second, minute, hour, day, month, weekday] = fields[..] else {
            return Err("write five cron fields, six with seconds first, or `@every DURATION`".into());
        };
        Ok(Self::Calendar([
            Field::parse(second, 0, 59, &[])?,
            Field::parse(minute, 0, 59, &[])?,
            Field::parse(hour, 0, 23, &[])?,
            Field::parse(day, 1, 31, &[])?,
            Field::parse(month, 1, 12, MONTHS)?,
            Field::parse(weekday, 0, 7, WEEKDAYS)?,
        ]))
    }

    pub fn next_after(&self, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        match *self {
            Self::Every(period) => now.checked_add(period).ok(),
            Self::Calendar(fields @ [_, minute, hour, ..]) if minute.is_star || hour.is_star => {
                Self::next_by_the_clock(fields, now, zone)
            }
            Self::Calendar(fields) => Self::next_on_calendar(fields, now, zone),
        }
    }

    /// As in cron, a schedule with a wildcard follows the clock, and so runs twice in an hour that is repeated.
    fn next_by_the_clock(fields: [Field; 6], now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let with_offset = |after, offset| Self::next_on_calendar(fields, after, &TimeZone::fixed(offset));
        let mut next = with_offset(now, zone.to_offset(now))?;
        for change in zone.following(now) {
            if next < change.timestamp() {
                break;
            }
            next = with_offset(change.timestamp() - SignedDuration::from_nanos(1), change.offset())?;
        }
        Some(next)
    }

    /// Each date and time comes once, whatever daylight saving does.
    fn next_on_calendar(fields: [Field; 6], now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let [second, minute, hour, day, month, weekday] = fields;
        let is_due = |date: &Date| {
            let number = date.weekday().to_sunday_zero_offset();
            let (by_day, by_weekday) = (day.has(date.day()), weekday.has(number) || (number == 0 && weekday.has(7)));
            // As in cron: when both are restricted, either will do.
            month.has(date.month())
                && if day.is_star || weekday.is_star { by_day && by_weekday } else { by_day || by_weekday }
        };
        let times = move || {
            let minutes = hour.values().flat_map(move |hour| minute.values().map(move |minute| (hour, minute)));
            minutes.flat_map(move |(hour, minute)| {
                second.values().map(move |second| Time::constant(hour, minute, second, 0))
            })
        };
        let local = zone.to_datetime(now);
        let dates = std::iter::successors(Some(local.date()), |date| date.tomorrow().ok()).take(DAYS_SEARCHED);
        let later = dates
            .filter(is_due)
            .flat_map(|date| times().map(move |time| date.to_datetime(time)))
            .filter(|time| *time > local);
        later.filter_map(|time| zone.to_timestamp(time).ok()).find(|time| *time > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(schedule: &str) -> Result<Option<String>, String> {
        let friday = "2026-01-02T10:17:30Z".parse().unwrap();
        Ok(Schedule::parse(schedule)?.next_after(friday, &TimeZone::UTC).map(|time| time.to_string()))
    }

    #[test]
    fn the_next_time_is_the_one_that_cron_would_pick() {
        for (schedule, expected) in [
            ("*/15 * * * *", "2026-01-02T10:30:00Z"),
            ("*/10 * * * * *", "2026-01-02T10:17:40Z"),
            ("0 9 * * MON-wed", "2026-01-05T09:00:00Z"),
            ("0 0 20 * 7", "2026-01-04T00:00:00Z"),
            ("0 0 29 feb *", "2028-02-29T00:00:00Z"),
            ("@daily", "2026-01-03T00:00:00Z"),
            ("@every 1m30s", "2026-01-02T10:19:00Z"),
        ] {
            assert_eq!(next(schedule), Ok(Some(expected.into())), "{schedule}");
        }
        assert_eq!(next("0 0 30 2 *"), Ok(None));
    }

    #[test]
    fn only_a_fixed_time_is_not_repeated_when_the_clock_is_set_back() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let runs = |schedule, from: &str| {
            let schedule = Schedule::parse(schedule).unwrap();
            let times = std::iter::successors(from.parse().ok(), |time| schedule.next_after(*time, &zone));
            Vec::from_iter(times.skip(1).take(3).map(|time| time.to_string()[8..16].to_owned())).join(" ")
        };
        // At 01:00 UTC, the clock goes from 03:00 back to 02:00 in October, and from 02:00 on to 03:00 in March.
        assert_eq!(runs("*/30 * * * *", "2026-10-25T00:10:00Z"), "25T00:30 25T01:00 25T01:30");
        assert_eq!(runs("@hourly", "2026-10-24T23:10:00Z"), "25T00:00 25T01:00 25T02:00");
        assert_eq!(runs("30 2 * * *", "2026-10-25T00:10:00Z"), "25T00:30 26T01:30 27T01:30");
        assert_eq!(runs("*/30 * * * *", "2026-03-29T00:10:00Z"), "29T00:30 29T01:00 29T01:30");
        assert_eq!(runs("30 2 * * *", "2026-03-29T00:10:00Z"), "29T01:30 30T00:30 31T00:30");
    }

    #[test]
    fn bad_schedules_are_refused() {
        for schedule in ["* * *", "60 * * * *", "*/0 * * * *", "5-1 * * * *", "@every 0s"] {
            assert!(next(schedule).is_err(), "{schedule}");
        }
    }
}
