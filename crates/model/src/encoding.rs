//! Byte order marks (BOMs), for every file that a person or a script has written.
//!
//! A UTF-8 mark is dropped, and text behind a UTF-16 mark becomes UTF-8. All other bytes pass untouched.

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use std::io::{self, BufRead, Read};

const LONGEST_BOM: usize = 3;
const READ_BYTES: usize = 8 << 10;

/// The encoding that the start of a file declares, and the bytes after its mark.
fn split_bom(start: &[u8]) -> (&'static Encoding, &[u8]) {
    // A line end in UTF-16 holds a NUL, so these are lines of plain bytes, whatever their first two are.
    let is_plain = || start.ends_with(b"\n") && !start.contains(&0);
    let bom = Encoding::for_bom(start).filter(|(encoding, _)| *encoding == UTF_8 || !is_plain());
    bom.map_or((UTF_8, start), |(encoding, length)| (encoding, &start[length..]))
}

pub fn is_utf16(start: &[u8]) -> bool {
    split_bom(start).0 != UTF_8
}

/// For bytes that are no longer UTF-16, if they ever were.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    match split_bom(bytes) {
        (encoding, rest) if encoding == UTF_8 => rest,
        _ => bytes,
    }
}

/// Decodes a whole file.
pub fn decoded(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    TextDecoder::default().push(bytes, true, &mut text).map(|()| text)
}

/// Decodes a stream piece by piece. Unlike a reader, it never waits for more input while it has a whole line.
#[derive(Default)]
pub struct TextDecoder {
    /// The first bytes, while they are too few to show a mark.
    start: Vec<u8>,
    has_begun: bool,
    utf16: Option<Decoder>,
}

impl TextDecoder {
    pub fn push(&mut self, bytes: &[u8], is_last: bool, text: &mut Vec<u8>) -> io::Result<()> {
        if self.has_begun {
            return self.decode(bytes, is_last, text);
        }
        self.start.extend(bytes);
        if self.start.len() < LONGEST_BOM && !self.start.contains(&b'\n') && !is_last {
            return Ok(());
        }
        let start = std::mem::take(&mut self.start);
        let (encoding, rest) = split_bom(&start);
        (self.has_begun, self.utf16) = (true, (encoding != UTF_8).then(|| encoding.new_decoder_without_bom_handling()));
        self.decode(rest, is_last, text)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool, text: &mut Vec<u8>) -> io::Result<()> {
        let Some(decoder) = &mut self.utf16 else {
            text.extend(bytes);
            return Ok(());
        };
        let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len()).expect("a size that fits memory");
        let mut piece = String::with_capacity(room);
        let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut piece, is_last);
        text.extend(piece.as_bytes());
        match result {
            DecoderResult::InputEmpty => Ok(()),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it starts as UTF-16 text, but does not go on so")),
        }
    }
}

/// Decodes a file as it is read.
pub struct TextReader<R> {
    /// None once it has ended.
    source: Option<R>,
    decoder: TextDecoder,
    text: Vec<u8>,
    consumed: usize,
}

impl<R: Read> TextReader<R> {
    pub fn new(source: R) -> Self {
        Self { source: Some(source), decoder: TextDecoder::default(), text: Vec::new(), consumed: 0 }
    }
}

impl<R: Read> BufRead for TextReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while let Some(source) = self.source.as_mut().filter(|_| self.consumed == self.text.len()) {
            let mut bytes = [0; READ_BYTES];
            let count = source.read(&mut bytes)?;
            self.source.take_if(|_| count == 0);
            self.text.clear();
            self.consumed = 0;
            self.decoder.push(&bytes[..count], count == 0, &mut self.text)?;
        }
        Ok(&self.text[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
    }
}

impl<R: Read> Read for TextReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_marked_encoding_gives_the_clean_text_however_it_is_split() {
        let clean = "上海\n𝄞 b\n";
        let marked = format!("\u{feff}{clean}");
        let utf16 = |bytes_of: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes_of).collect::<Vec<_>>();
        for file in [marked.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(io::read_to_string(TextReader::new(&file[..])).unwrap(), clean);
            let (mut decoder, mut text) = (TextDecoder::default(), Vec::new());
            let (first, rest) = file.split_at(6);
            decoder.push(&first[..1], false, &mut text).unwrap();
            decoder.push(&first[1..], false, &mut text).unwrap();
            rest.chunks(1).for_each(|byte| decoder.push(byte, false, &mut text).unwrap());
            assert_eq!(text, clean.as_bytes());
        }
    }

    #[test]
    fn other_bytes_pass_untouched_and_a_short_line_at_once() {
        for bytes in [&b"caf\xE9\n"[..], b"\xFF\xFEab\n", b"\xEF", b""] {
            assert_eq!(decoded(bytes).unwrap(), bytes);
        }
        let mut text = Vec::new();
        TextDecoder::default().push(b"a\n", false, &mut text).unwrap();
        assert_eq!(text, b"a\n");
    }

    #[test]
    fn broken_utf16_is_refused() {
        assert!(decoded(b"\xFF\xFEa\0\n\0b").unwrap_err().to_string().contains("UTF-16"));
    }
}
