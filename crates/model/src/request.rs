//! What one task asks for in place of its module's settings.

use crate::{Amount, CPU, Fields, GPU, Headers, MEMORY, Resources, check_resource, limits};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A header `slot_req.NAME` replaces the module's amount of that resource.
pub const RESOURCE_HEADER_PREFIX: &str = "slot_req.";
pub const MAX_SECONDS_HEADER: &str = "task_max_seconds";
pub const GANG_HEADER: &str = "gang";

/// No host has this much, so it is a slip: bytes or MiB for GiB, say.
const ABSURD: [(&str, u64); 3] = [(CPU, 1_000_000), (MEMORY, 1_000_000), (GPU, 1_024)];
const MOST_SECONDS: f64 = 1e9;

/// The default asks for nothing of its own. It is cheap to clone and to compare, since every ready queue has one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct TaskRequest(Option<Arc<Parts>>);

#[derive(Clone, Debug, Default)]
struct Parts {
    /// All of the rest, as in `cpu=2,mem_gb=0.5,#4,@60000`. It is the stored form.
    text: String,
    resources: Resources,
    gang: Option<u32>,
    max_ms: Option<u64>,
}

impl TaskRequest {
    fn of(mut parts: Parts) -> Self {
        let amounts = parts.resources.iter().map(|(name, amount)| format!("{name}={amount}"));
        let others = [parts.gang.map(|members| format!("#{members}")), parts.max_ms.map(|time| format!("@{time}"))];
        parts.text = amounts.chain(others.into_iter().flatten()).collect::<Vec<_>>().join(",");
        Self((!parts.text.is_empty()).then(|| Arc::new(parts)))
    }

    /// A header with an empty value is not set.
    pub fn from_headers(headers: &Headers) -> Result<Self, String> {
        Self::of_task(headers, &Fields::new(), &BTreeMap::new())
    }

    /// `resource_fields` are the module's. A header goes before a field, and an empty field asks for nothing.
    pub fn of_task(
        headers: &Headers,
        fields: &Fields,
        resource_fields: &BTreeMap<String, String>,
    ) -> Result<Self, String> {
        if headers.is_empty() && resource_fields.is_empty() {
            return Ok(Self::default());
        }
        let mut parts = Parts::default();
        for (resource, field) in resource_fields {
            let header = [RESOURCE_HEADER_PREFIX, resource].concat();
            match fields.get(field) {
                _ if headers.get(&header).is_some_and(|value| !value.is_empty()) => {}
                None => return Err(format!("it has no field `{field}`, which `{header}` names")),
                Some(value) if value.trim().is_empty() => {}
                Some(value) => parts
                    .set(&header, value)
                    .map_err(|cause| format!("bad field `{field}` for `{header}`: {cause:.300}"))?,
            }
        }
        for (name, value) in headers.iter().filter(|(name, value)| is_request_header(name) && !value.is_empty()) {
            parts.set(name, value).map_err(|cause| format!("bad `{name:.200}`: {cause:.300}"))?;
        }
        let request = Self::of(parts);
        match request.as_str().len() {
            0..=limits::TASK_REQUEST_BYTES => Ok(request),
            size => Err(format!("a request of {size} bytes is past the limit of {}", limits::TASK_REQUEST_BYTES)),
        }
    }

    pub fn with_resource(&self, name: &str, amount: Amount) -> Self {
        let mut parts = self.0.as_deref().cloned().unwrap_or_default();
        parts.resources.insert(name.into(), amount);
        Self::of(parts)
    }

    pub fn is_default(&self) -> bool {
        self.0.is_none()
    }

    /// The amounts that replace the module's.
    pub fn resources(&self) -> &Resources {
        static NONE: Resources = Resources::new();
        self.0.as_ref().map_or(&NONE, |parts| &parts.resources)
    }

    pub fn gang(&self) -> Option<u32> {
        self.0.as_ref()?.gang
    }

    /// Its own `task_max_seconds`, in milliseconds. 0 is no limit.
    pub fn max_ms(&self) -> Option<u64> {
        self.0.as_ref()?.max_ms
    }

    pub fn as_str(&self) -> &str {
        self.0.as_ref().map_or("", |parts| &parts.text)
    }
}

impl Parts {
    fn set(&mut self, header: &str, value: &str) -> Result<(), String> {
        match header.strip_prefix(RESOURCE_HEADER_PREFIX) {
            Some(name) => {
                check_resource(name)?;
                self.resources.insert(name.into(), parse_requested(name, value)?);
            }
            None if header == GANG_HEADER => self.gang = Some(parse_members(value)?),
            None => self.max_ms = Some(parse_milliseconds(value)?),
        }
        Ok(())
    }
}

pub fn is_request_header(name: &str) -> bool {
    name.starts_with(RESOURCE_HEADER_PREFIX) || name == MAX_SECONDS_HEADER || name == GANG_HEADER
}

/// The amount of a resource that a slot asks for.
pub fn parse_requested(resource: &str, text: &str) -> Result<Amount, String> {
    let amount: Amount = text.parse()?;
    match ABSURD.iter().find(|(known, most)| *known == resource && amount > Amount::whole(*most)) {
        Some((_, most)) => Err(format!("`{text}` is past the limit of {most}")),
        None => Ok(amount),
    }
}

/// Reads `4G`, `500M` or `2GiB` as GiB. The units are powers of 1024, and a bare number is GiB.
pub fn parse_memory(text: &str) -> Result<Amount, String> {
    let number = text.trim().trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let power = match text.trim()[number.len()..].to_lowercase().as_str() {
        "k" | "kb" | "kib" => -2,
        "m" | "mb" | "mib" => -1,
        "" | "g" | "gb" | "gib" => 0,
        "t" | "tb" | "tib" => 1,
        _ => return Err(format!("`{text}` is not an amount of memory, such as 4G or 500M")),
    };
    let number: Amount = number.parse()?;
    // Rounding down would give a task less than it has asked for.
    let gib = Amount((number.0 as f64 * 1024f64.powi(power)).ceil() as u64);
    parse_requested(MEMORY, &gib.to_string()).map_err(|cause| format!("`{text}` in GiB: {cause}"))
}

fn parse_members(text: &str) -> Result<u32, String> {
    let members = text.trim().parse().ok().filter(|members| (1..=limits::GANG_MEMBERS).contains(members));
    members.ok_or_else(|| format!("`{text}` is not a whole number from 1 to the limit of {}", limits::GANG_MEMBERS))
}

fn parse_milliseconds(text: &str) -> Result<u64, String> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds < 0.0 => Err(format!("`{text}` is negative")),
        Ok(seconds) if seconds > MOST_SECONDS => Err(format!("`{text}` is past the limit of {MOST_SECONDS}")),
        Ok(seconds) if seconds > 0.0 => Ok(((seconds * 1e3).round() as u64).max(1)),
        Ok(0.0) => Ok(0),
        _ => Err(format!("`{text}` is not a number")),
    }
}

impl std::str::FromStr for TaskRequest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = Parts { text: text.into(), ..Parts::default() };
        for part in text.split_terminator(',') {
            match (part.split_once('='), part.split_at_checked(1)) {
                (Some((name, amount)), _) => _ = parts.resources.insert(name.into(), amount.parse()?),
                (_, Some(("#", members))) => parts.gang = Some(parse_members(members)?),
                (_, Some(("@", time))) if let Ok(time) = time.parse() => parts.max_ms = Some(time),
                _ => return Err(format!("`{text}` is not a task's request")),
            }
        }
        Ok(Self((!text.is_empty()).then(|| Arc::new(parts))))
    }
}

impl TryFrom<String> for TaskRequest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<TaskRequest> for String {
    fn from(request: TaskRequest) -> Self {
        request.as_str().into()
    }
}

impl Ord for TaskRequest {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.as_ref().map(|parts| &parts.text).cmp(&other.0.as_ref().map(|parts| &parts.text))
    }
}

impl PartialOrd for TaskRequest {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for TaskRequest {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for TaskRequest {}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(headers: &[(&str, &str)]) -> Result<TaskRequest, String> {
        TaskRequest::from_headers(&headers.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect())
    }

    #[test]
    fn equal_amounts_are_one_request_however_they_are_written() {
        let first = request(&[("slot_req.cpu", "2.0"), ("task_max_seconds", "1.1"), ("other", "x")]).unwrap();
        assert_eq!(first.as_str(), "cpu=2,@1100");
        let stored: TaskRequest = first.as_str().parse().unwrap();
        assert_eq!((stored.resources(), stored.max_ms()), (first.resources(), Some(1_100)));
        assert!(request(&[("slot_req.cpu", "")]).unwrap().is_default());
    }

    #[test]
    fn a_bad_amount_is_named() {
        for (name, value, cause) in [
            ("slot_req.cpu", "-1", "bad `slot_req.cpu`: `-1` is negative"),
            ("slot_req.mem_gb", "4G", "`4G` is not a number"),
            ("slot_req.gpu", "5000", "past the limit of 1024"),
            ("slot_req.cpus", "1", "did you mean `cpu`?"),
            ("gang", "0", "is not a whole number from 1"),
            ("gang", "2.5", "is not a whole number from 1"),
            ("task_max_seconds", "NaN", "is not a number"),
            ("task_max_seconds", "inf", "past the limit"),
        ] {
            let error = request(&[(name, value)]).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn memory_takes_units() {
        let read = ["4G", "512m", "1.5", "2GiB", "1T", "500M"].map(|text| parse_memory(text).unwrap().as_f64());
        assert_eq!(read, [4.0, 0.5, 1.5, 2.0, 1024.0, 0.4883]);
        assert!(["-1G", "G", "4X", "lots", "2000T", ""].iter().all(|text| parse_memory(text).is_err()));
    }
}
