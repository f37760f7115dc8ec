//! Fixed-point resource amounts, so that sums and comparisons are exact.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Ten-thousandths of a unit. In JSON it is the plain number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Amount(pub u64);

/// Amounts by resource name: `cpu`, `mem_gb`, `gpu` or any other.
pub type Resources = BTreeMap<String, Amount>;

impl Amount {
    pub const ONE: Self = Self(10_000);
    const MOST_UNITS: f64 = 1e9;

    pub fn whole(units: u64) -> Self {
        Self(units * Self::ONE.0)
    }

    pub fn from_f64(units: f64) -> Self {
        Self((units * Self::ONE.0 as f64).round() as u64)
    }

    /// As GiB.
    pub fn from_bytes(bytes: u64) -> Self {
        Self::from_f64(bytes as f64 / f64::from(1 << 30))
    }

    pub fn as_bytes(self) -> u64 {
        (self.as_f64() * f64::from(1 << 30)) as u64
    }

    pub fn rounded_up(self) -> u64 {
        self.0.div_ceil(Self::ONE.0)
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / Self::ONE.0 as f64
    }
}

impl std::str::FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<f64>() {
            Ok(units) if units < 0.0 => Err(format!("`{text}` is negative")),
            Ok(units) if units > Self::MOST_UNITS => Err(format!("`{text}` is past the limit of {}", Self::MOST_UNITS)),
            Ok(units) if units > 0.0 && Self::from_f64(units).0 == 0 => {
                Err(format!("`{text}` is below the smallest amount, 0.0001"))
            }
            Ok(units) if !units.is_nan() => Ok(Self::from_f64(units)),
            _ => Err(format!("`{text}` is not a number")),
        }
    }
}

impl std::fmt::Display for Amount {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_f64().fmt(f)
    }
}

impl Serialize for Amount {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() && self.0.is_multiple_of(Self::ONE.0) {
            return serializer.serialize_u64(self.0 / Self::ONE.0);
        }
        serializer.serialize_f64(self.as_f64())
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        f64::deserialize(deserializer).map(Self::from_f64)
    }
}
