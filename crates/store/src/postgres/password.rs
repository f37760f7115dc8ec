//! The password file, `~/.pgpass`: lines of `host:port:database:user:password`, where `*` matches anything.

use super::url::SOCKET_DIRECTORY;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tokio_postgres::Config;
use tokio_postgres::config::Host;

/// With several hosts, the first that has a line gives the password for all.
pub(super) fn look_up(file: &Path, config: &Config) -> Result<Option<String>, String> {
    let unreadable = |error| format!("cannot read {}: {error}", file.display());
    let text = std::fs::read(file).map_err(unreadable)?;
    let text = String::from_utf8_lossy(&text);
    let (user, ports) = (config.get_user().unwrap_or_default(), config.get_ports());
    let password = config.get_hosts().iter().zip(ports.iter().cycle()).find_map(|(host, port)| {
        let host = match host {
            Host::Tcp(name) => name.into(),
            Host::Unix(path) if path == Path::new(SOCKET_DIRECTORY) => "localhost".into(),
            Host::Unix(path) => path.to_string_lossy(),
        };
        find(&text, [&host, &port.to_string(), config.get_dbname().unwrap_or(user), user])
    });
    if password.is_some() && file.metadata().map_err(unreadable)?.permissions().mode() & 0o077 != 0 {
        return Err(format!("{} has group or world access; its permissions should be 0600", file.display()));
    }
    Ok(password)
}

fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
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
        let text = "\u{feff}#db:1:*:me:no\r\n\r\ndb:2:*:me:no\r\ndb:1:*:me:a\\:b\\\\\r\n*:*:*:me:any\r\n";
        assert_eq!(super::find(text, ["db", "1", "state", "me"]).unwrap(), "a:b\\");
        assert_eq!(super::find(text, ["other", "1", "state", "me"]).unwrap(), "any");
        assert_eq!(super::find(text, ["db", "1", "state", "you"]), None);
    }
}
