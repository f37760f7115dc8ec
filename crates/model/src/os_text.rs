//! Paths and variables, which are bytes to Linux.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// An `OsString` that is stored whole. In JSON it is a string or, if it is not UTF-8, a list of bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct OsText(pub OsString);

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.to_str().filter(|_| serializer.is_human_readable()) {
            Some(text) => serializer.serialize_str(text),
            None => serializer.serialize_bytes(self.as_bytes()),
        }
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize(deserializer).map(|bytes| Self(OsString::from_vec(bytes)))
    }
}

impl std::ops::Deref for OsText {
    type Target = OsStr;

    fn deref(&self) -> &OsStr {
        &self.0
    }
}

impl<T: Into<OsString>> From<T> for OsText {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_any_bytes_and_writes_text_as_a_string() {
        let texts = [OsText::from("caf\u{e9}\n"), OsStr::from_bytes(b"caf\xe9").into(), "".into()];
        let json = serde_json::to_string(&texts).unwrap();
        assert_eq!(json, r#"["café\n",[99,97,102,233],""]"#);
        assert_eq!(serde_json::from_str::<Vec<OsText>>(&json).unwrap(), texts);
    }
}
