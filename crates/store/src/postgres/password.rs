//! The password file, `~/.pgpass`: lines of `host:port:database:user:password`, where `*` matches anything.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub(super) fn look_up(file: &Path, wanted: [&str; 4]) -> Result<Option<String>, String> {
    let unreadable = |error| format!("cannot read {}: {error}", file.display());
    let password = match std::fs::read(file).and_then(|bytes| scalebox_model::decoded(&bytes)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
        text => find(&String::from_utf8_lossy(&text.map_err(unreadable)?), wanted),
    };
    if password.is_some() && file.metadata().map_err(unreadable)?.permissions().mode() & 0o077 != 0 {
        return Err(format!("{} has group or world access; its permissions should be 0600", file.display()));
    }
    Ok(password)
}

fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let fits = |fields: &Vec<String>| fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
    lines.map(fields).filter(fits).find_map(|fields| fields.into_iter().nth(4))
}

fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_line_that_fits_gives_the_password() {
        let text = "#db:1:*:me:no\r\n\r\ndb:2:*:me:no\r\ndb:1:*:me:a\\:b\\\\\r\n*:*:*:me:any\r\n";
        assert_eq!(super::find(text, ["db", "1", "state", "me"]).unwrap(), "a:b\\");
        assert_eq!(super::find(text, ["other", "1", "state", "me"]).unwrap(), "any");
        assert_eq!(super::find(text, ["db", "1", "state", "you"]), None);
    }
}
