//! Reads a file that a person wrote.

use std::io::Read;
use std::path::Path;

/// The text with `\n` line ends and no BOM. An error names the file as `name`.
pub(crate) fn read_text(path: &Path, name: &str, most_bytes: usize) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(most_bytes as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {name}: {error}"))?;
    if bytes.len() > most_bytes {
        return Err(format!("{name} is past the limit of {most_bytes} bytes"));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    match text.find(|c| c == '\0' || is_malformed && c == char::REPLACEMENT_CHARACTER) {
        Some(at) => Err(format!("{name}:{}: this is not UTF-8 text", text[..at].matches('\n').count() + 1)),
        None => Ok(text),
    }
}
