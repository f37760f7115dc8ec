//! `--tag`: each line of a job's output starts with a text and a tab.

/// For one stream of one job, which may come in pieces.
#[derive(Clone, Default)]
pub struct Tagger {
    tag: Option<Vec<u8>>,
    is_in_a_line: bool,
}

impl Tagger {
    pub fn new(tag: Option<Vec<u8>>) -> Self {
        Self { tag, is_in_a_line: false }
    }

    /// A CR starts a line too, so that a progress display keeps its tag.
    pub fn append(&mut self, text: &[u8], tagged: &mut Vec<u8>) {
        let Some(tag) = &self.tag else { return tagged.extend(text) };
        let ends_line = |byte: &u8| b"\n\r".contains(byte);
        for line in text.split_inclusive(ends_line) {
            if !self.is_in_a_line {
                tagged.extend(tag.iter().chain(b"\t"));
            }
            tagged.extend(line);
            self.is_in_a_line = !line.last().is_some_and(ends_line);
        }
    }

    pub fn tagged(&mut self, text: &[u8]) -> Vec<u8> {
        let mut tagged = Vec::new();
        self.append(text, &mut tagged);
        tagged
    }
}
