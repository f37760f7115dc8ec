//! From the command's words and a job's values to its shell line.

use anyhow::{Result, bail};
use scalebox_model::*;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

/// Stands for `{%}` until the job has a slot. No argument or value can hold it.
const SLOT_TO_COME: &str = "\0";

pub struct Job {
    pub number: u64,
    /// Its rows, one after another.
    pub columns: Columns,
    pub rows: usize,
}

/// How placeholders are read, in the command, a tag or the name of a result.
#[derive(Clone)]
pub struct Notation {
    pub body_mark: Vec<u8>,
    pub names: Vec<String>,
    /// `-X` and `-N` repeat the word around `{}`.
    pub has_context: bool,
    /// `-N 0` takes a line for each job, and inserts none.
    pub hides_values: bool,
}

impl Notation {
    fn parse(&self, text: &[u8]) -> WordTemplate {
        let counts = |subject: &Subject| !matches!(subject, Subject::Name(name) if !self.names.contains(name));
        let mut template = WordTemplate::parse_with_mark(text, &self.body_mark, counts);
        for piece in &mut template.pieces {
            match piece {
                // With `-I`, `{1}` is left for an inner command, as `{}` is.
                Piece::Placeholder(it @ Placeholder { subject: Subject::Column(_), form: Form::Whole })
                    if self.body_mark != b"{}" =>
                {
                    *piece = Piece::Text(it.to_string().into());
                }
                Piece::Placeholder(Placeholder { subject: subject @ Subject::Column(0), .. }) => {
                    *subject = Subject::Body
                }
                _ => {}
            }
        }
        template
    }

    pub fn template(&self, text: &[u8]) -> JobTemplate {
        let template = self.parse(text);
        if self.has_context { JobTemplate::with_context(template) } else { JobTemplate::new(template) }
    }

    fn with_values<T>(&self, job: &Job, slot: &str, use_values: impl FnOnce(JobValues) -> T) -> T {
        let columns = if self.hides_values { &[][..] } else { &job.columns };
        use_values(JobValues { columns, names: &self.names, number: Some(&job.number.to_string()), slot })
    }

    /// The template with nothing quoted.
    pub fn text(&self, template: &JobTemplate, job: &Job, slot: u32) -> Vec<u8> {
        self.with_values(job, &slot.to_string(), |values| template.words(values).join(&b' '))
    }
}

pub fn refuse_perl(text: &[u8]) -> Result<()> {
    let text = String::from_utf8_lossy(text);
    if let Some((code, _)) = text.split_once("{=").and_then(|(_, rest)| rest.split_once("=}")) {
        bail!("Perl expressions such as `{{={code}=}}` are not supported: let the shell work the text out");
    }
    Ok(())
}

pub fn uses_slot(template: &JobTemplate) -> bool {
    template.placeholders().any(|placeholder| placeholder.subject == Subject::SlotNumber)
}

#[derive(Clone, Copy, PartialEq)]
enum Quoted {
    /// The values are the program, or the whole line.
    Nothing,
    Values,
    /// `-q`
    Words,
}

pub struct Command {
    pub notation: Notation,
    quoted: Quoted,
    /// With `-q`, one for each word.
    parts: Vec<JobTemplate>,
    /// The first word, unless it has a placeholder.
    pub program: Option<String>,
    /// What it does, as in `samtools sort`.
    pub name: Option<String>,
    /// The line is only words, in which a shell would find nothing to do but take the quotes off.
    pub is_plain: bool,
}

impl Command {
    pub fn new(words: &[OsString], quotes_words: bool, notation: Notation) -> Result<Self> {
        let mut words: Vec<_> = words.iter().map(|word| word.as_bytes().to_vec()).collect();
        refuse_perl(&words.join(&b' '))?;
        if notation.parse(&words.join(&b' ')).placeholders().next().is_none() {
            words.push(notation.body_mark.clone());
        }
        let line = words.join(&b' ');
        let pieces = notation.parse(&line).pieces;
        let first_word = match &pieces[0] {
            Piece::Text(text) => text.iter().position(|byte| b" \t\n=".contains(byte)).map(|end| text.split_at(end)),
            Piece::Placeholder(_) => None,
        };
        let is_plain_text = |piece: &Piece| match piece {
            Piece::Text(text) => text.iter().all(|byte| byte.is_ascii_alphanumeric() || b" -_.+/,:@%=".contains(byte)),
            Piece::Placeholder(_) => true,
        };
        let (quoted, parts) = match first_word {
            _ if quotes_words => (Quoted::Words, words.iter().map(|word| notation.template(word)).collect()),
            Some(_) => (Quoted::Values, vec![notation.template(&line)]),
            None => (Quoted::Nothing, vec![notation.template(&line)]),
        };
        let program = first_word.filter(|(word, rest)| rest[0] != b'=' && !word.is_empty()).map(|(word, _)| word);
        let has_plain_words = match quoted {
            Quoted::Words => program == Some(&words[0][..]),
            _ => pieces.iter().all(is_plain_text),
        };
        Ok(Self {
            is_plain: program.is_some() && has_plain_words && !parts.iter().any(uses_slot),
            program: program.map(|word| String::from_utf8_lossy(word).into()),
            name: scalebox_appfile::name_of_shell_line(&String::from_utf8_lossy(&line)),
            notation,
            quoted,
            parts,
        })
    }

    pub fn uses_slot(&self) -> bool {
        self.parts.iter().any(uses_slot)
    }

    fn fill(&self, job: &Job, slot: &str) -> Vec<u8> {
        self.notation.with_values(job, slot, |values| match self.quoted {
            Quoted::Nothing => self.parts[0].words(values).join(&b' '),
            Quoted::Values => self.parts[0].fill(values, |value, line| line.extend(shell_quoted(value))).join(&b' '),
            Quoted::Words => {
                let words_of = |part: &JobTemplate| {
                    let has_body = part.placeholders().any(|placeholder| placeholder.subject == Subject::Body);
                    let is_nothing = move |word: &Vec<u8>| word.is_empty() && has_body && values.columns.is_empty();
                    part.words(values).into_iter().filter(move |word| !is_nothing(word))
                };
                shell_line(&self.parts.iter().flat_map(words_of).collect::<Vec<_>>())
            }
        })
    }

    pub fn line(&self, job: &Job, slot: u32) -> Vec<u8> {
        self.fill(job, &slot.to_string())
    }

    /// A job's slot is known only when it starts, so then its shell puts the number into the line.
    pub fn task(&self, job: &Job) -> Result<NewTask> {
        let mut body = self.fill(job, SLOT_TO_COME);
        if self.uses_slot() {
            let parts: Vec<_> = body.split(|&byte| byte == 0).map(shell_quoted).collect();
            body = [b"eval ".to_vec(), parts.join(format!("\"${}\"", JOB_VARIABLES[1]).as_bytes())].concat();
        }
        let (number, length, most) = (job.number, body.len(), limits::BODY_BYTES);
        if length > most {
            bail!("the command of job {number} has {length} bytes, which is past the limit of {most}");
        }
        let headers = [(JOB_NUMBER.into(), number.to_string())].into();
        Ok(NewTask { body: Text(body), headers, ..NewTask::default() })
    }
}
